//! Evaluation during a run, which also chooses the score thresholds that are saved with the weights.

use super::Trainer;
use crate::eval::Evaluator;
use crate::eval::scores::Scores;
use crate::eval::thresholds::choose_panoptic_threshold;
use crate::report::EvaluationReport;
use crate::report::metrics::MatchingMetrics;
use crate::train::checkpoint::EvaluationState;
use crate::train::matching_diagnostics::MatchedQueries;
use anyhow::Result;
use detr::{Predictor, Thresholds};
use detr_data::Task;
use detr_data::score::ErrorAnalysis;
use serde::Serialize;
use std::time::Instant;

/// An evaluation's row in the metrics log.
#[derive(Serialize)]
struct EvaluationRow {
    #[serde(flatten)]
    scores: Scores,
    #[serde(skip_serializing_if = "Option::is_none")]
    matching: Option<MatchingMetrics>,
}

impl Trainer<'_> {
    /// Evaluates the current weights, writes the metrics and the report, and saves a checkpoint.
    pub(super) fn evaluate(&mut self) -> Result<()> {
        let step = self.finish_queued_step()?;
        self.evaluation_state.scores = None;
        let (scores, error_analysis) =
            self.compute_scores().map_err(|error| self.save_after_error(error))?;
        let (matching, matched_queries) =
            self.measure_matching().map_err(|error| self.save_after_error(error))?.unzip();
        let (epoch, loss) =
            (step.div_ceil(self.sampler.steps_per_epoch), self.running_means.format_loss());
        self.console
            .log_message(format!("epoch {epoch}, step {step}: {loss}{}", scores.format_summary()));
        self.log_metrics(
            step,
            EvaluationRow { scores: scores.clone().without_class_metrics(), matching },
        )?;
        if let Some(writer) = &self.writer {
            let directory = &writer.directory;
            let title =
                format!("{}, after epoch {epoch} (step {step})", self.recipe.format_title());
            let split = &self.data.validation;
            EvaluationReport {
                title,
                split,
                scores: &scores,
                error_analysis: error_analysis.as_ref(),
                run_directory: Some(directory),
            }
            .write(directory)?;
        }
        // A tie goes to the later weights, which have trained longer.
        let is_best = scores.get_primary_metric() >= self.evaluation_state.best_metric;
        self.evaluation_state = EvaluationState {
            best_metric: if is_best {
                scores.get_primary_metric()
            } else {
                self.evaluation_state.best_metric
            },
            thresholds: Thresholds {
                detection: scores.threshold,
                panoptic: scores.panoptic_threshold,
            },
            scores: Some(scores),
            matched_queries: matched_queries.unwrap_or_default(),
        };
        self.save_checkpoint(is_best)
    }

    pub(super) fn build_predictor(&self) -> Result<Predictor> {
        Ok(Predictor::new(
            self.learner.get_weights(),
            &self.lab.parts,
            self.learner.params.device(),
        )?)
    }

    fn measure_matching(&self) -> Result<Option<(MatchingMetrics, MatchedQueries)>> {
        let (dataset, previous) =
            (&self.data.training.dataset, &self.evaluation_state.matched_queries);
        let diagnostics = self.matching_diagnostics.as_ref();
        diagnostics
            .map(|diagnostics| diagnostics.measure(&self.learner, &**dataset, previous))
            .transpose()
    }

    fn compute_scores(&mut self) -> Result<(Scores, Option<ErrorAnalysis>)> {
        let (mut predictor, process_group) = (self.build_predictor()?, &self.learner.process_group);
        if let Some(cache) = &self.feature_cache {
            predictor = predictor.map_backbone(|backbone| cache.wrap_backbone(backbone));
        }
        if self.recipe.task == Task::Panoptic && self.recipe.model.masks.is_some() {
            predictor.panoptic_threshold = choose_panoptic_threshold(
                &predictor,
                &*self.data.training.dataset,
                process_group,
                &self.cancellation,
                self.console,
            )?;
        }
        let dataset = &*self.data.validation.dataset;
        let evaluator = Evaluator {
            analyses_errors: true,
            process_group,
            cancellation: &self.cancellation,
            ..Evaluator::new(dataset, self.recipe.task, self.max_detections, self.console)
        };
        let start_time = Instant::now();
        let result = evaluator.evaluate_model(&mut predictor)?;
        if let Some(writer) = &mut self.writer {
            writer.timing.scoring_seconds =
                start_time.elapsed().as_secs_f64() / evaluator.dataset.len() as f64;
        }
        Ok(result)
    }
}

//! The training loop.

mod evaluation;
mod running_means;
mod saving;
mod setup;
#[cfg(test)]
mod tests;

pub use setup::TrainerBuilder;

use super::batch::{Batch, BatchLoader};
use super::checkpoint::EvaluationState;
use super::data::RunData;
use super::feature_cache::FeatureCache;
use super::lab::Lab;
use super::learner::{DivergenceError, Learner, StepMetrics};
use super::matching_diagnostics::MatchingDiagnostics;
use super::memory::explain_out_of_memory;
use super::run_writer::RunWriter;
use super::sampler::Sampler;
use crate::eval::scores::Scores;
use crate::process::CancellationToken;
use crate::process::console::{Console, format_count};
use crate::recipe::Recipe;
use crate::report::REPORT_FILE;
use anyhow::{Error, Result, anyhow};
use detr_core::format_truncated_list;
use rayon::prelude::*;
use running_means::RunningMeans;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The longest time between checkpoints. Each evaluation saves one too.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);

/// One training run: its steps, evaluations and checkpoints. Steps are numbered from 1.
pub struct Trainer<'a> {
    lab: &'a Lab,
    recipe: Recipe,
    data: RunData,
    max_detections: usize,
    sampler: Sampler,
    loader: BatchLoader,
    learner: Learner,
    /// The cache that the learner's backbone reads, if any.
    feature_cache: Option<FeatureCache>,
    /// `None` if the recipe disables them.
    matching_diagnostics: Option<MatchingDiagnostics>,
    /// `None` on all ranks but the main one.
    writer: Option<RunWriter>,
    /// Whether this process created the run, as opposed to resuming it.
    is_new: bool,
    evaluation_state: EvaluationState,
    running_means: RunningMeans,
    console: Console,
    cancellation: CancellationToken,
}

impl Trainer<'_> {
    /// Trains to the last step, and returns the scores of the final weights.
    pub fn run(mut self) -> Result<Scores> {
        if let (Some(cache), Some(writer)) = (&self.feature_cache, &self.writer) {
            cache.allow_overflow_to(&writer.directory);
        }
        let result = self.run_steps();
        if let Some(writer) = self.writer.take().filter(|_| result.is_err() && self.is_new) {
            writer.discard_if_unstarted();
        }
        result.map_err(|error| explain_out_of_memory(error, &self.recipe))
    }

    fn run_steps(&mut self) -> Result<Scores> {
        let step_count = self.recipe.count_steps(self.data.training.dataset.len());
        self.log_run_summary(step_count);
        let evaluation_interval =
            self.sampler.steps_per_epoch.saturating_mul(self.recipe.eval.epoch_interval);
        let is_evaluation_step = |step: usize| {
            step == step_count || (step > 0 && step.is_multiple_of(evaluation_interval))
        };
        let completed_count = self.learner.optimizer.step_count;
        if is_evaluation_step(completed_count) && self.evaluation_state.scores.is_none() {
            // The run was interrupted during this evaluation.
            self.evaluate()?;
        }
        let mut progress = self.console.start_progress("step", completed_count, step_count);
        let (mut prefetched, mut last_save_time) = (None, Instant::now());
        for step in completed_count + 1..=step_count {
            let start_time = Instant::now();
            let Self { sampler, loader, data, recipe, learner, .. } = &mut *self;
            let mut load_micro_batches = |step: usize| -> Result<Vec<Batch>> {
                let (epoch, indices) = sampler.sample_indices(step - 1);
                let chunks = indices.par_chunks(sampler.micro_batch_size);
                chunks.map(|indices| loader.load(&*data.training.dataset, indices, epoch)).collect()
            };
            let micro_batches = match prefetched.take().unwrap_or_else(|| load_micro_batches(step))
            {
                Ok(micro_batches) => micro_batches,
                Err(error) => return Err(self.save_after_error(error)),
            };
            let schedule_factor = recipe.schedule.compute_factor(step - 1, step_count);
            let result;
            (result, prefetched) = rayon::join(
                || learner.queue_step(&micro_batches, schedule_factor),
                || (step < step_count).then(|| load_micro_batches(step + 1)),
            );
            // Metrics arrive one step late, and so does the detection of a divergence.
            let previous_metrics = result.map_err(|error| {
                self.add_step_context(
                    if error.is::<DivergenceError>() { step - 1 } else { step },
                    error,
                )
            })?;
            self.log_step_metrics(step - 1, previous_metrics)?;
            let duration = start_time.elapsed();
            if let Some(writer) = &mut self.writer {
                writer.timing.training_seconds += duration.as_secs_f64();
            }
            self.running_means.add_duration(duration);
            progress.advance(1, self.running_means.format(self.sampler.global_batch_size));

            if is_evaluation_step(step) {
                progress.suspend(|| self.evaluate())?;
                last_save_time = Instant::now();
            } else if last_save_time.elapsed() > CHECKPOINT_INTERVAL {
                self.save_between_evaluations()?;
                last_save_time = Instant::now();
            }
            if step < step_count && self.is_cancelled_on_any_rank() {
                let error = self.save_after_error(anyhow!("interrupted"));
                // No rank may abort the job while the main rank is saving.
                self.learner.process_group.wait_for_all_ranks();
                return Err(error);
            }
        }

        let scores = self.evaluation_state.scores.take().unwrap_or_default();
        if let Some(writer) = &self.writer {
            writer.write_final_scores(&scores)?;
            let report_path = writer.directory.join(REPORT_FILE);
            self.console.log_message(format!("the report is {}", report_path.display()));
        }
        Ok(scores)
    }

    fn is_cancelled_on_any_rank(&self) -> bool {
        self.learner.process_group.all_reduce_count(self.cancellation.is_cancelled().into()) > 0
    }

    fn log_run_summary(&self, step_count: usize) {
        let Some(writer) = &self.writer else { return };
        let parameters = self.learner.params.trainable();
        let parameter_count = parameters.iter().map(|(_, weight)| weight.elem_count()).sum();
        let scope = match self.recipe.train.freeze_detector {
            Some(true) => " of the mask head, over a frozen detector,",
            _ => "",
        };
        let Sampler { global_batch_size, micro_batch_size, .. } = self.sampler;
        let sharding = if micro_batch_size < global_batch_size {
            let world_size = self.learner.process_group.world_size;
            format!(" ({micro_batch_size} per forward pass, on {world_size} ranks)")
        } else {
            String::new()
        };
        self.console.log_message(format!(
            "training {} parameters{scope} for {} steps of {global_batch_size} images{sharding} at a short side of {}, into {}",
            format_count(parameter_count),
            format_count(step_count),
            self.recipe.image_size.short_side,
            writer.directory.display()
        ));
    }

    /// Adds the number and the image names of the failed `step` to `error`.
    fn add_step_context(&mut self, step: usize, error: Error) -> Error {
        let (_, indices) = self.sampler.sample_indices(step - 1);
        let dataset = &self.data.training.dataset;
        let names = indices.into_iter().map(|index| dataset.record(index).name.clone());
        error.context(format!("step {step} failed, on {}", format_truncated_list(names, 64)))
    }

    /// Appends a row with `step`, its epoch and the fields of `metrics` to the metrics log.
    fn log_metrics(&mut self, step: usize, metrics: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Row<T> {
            step: usize,
            epoch: usize,
            #[serde(flatten)]
            metrics: T,
        }
        let row = Row { step, epoch: step.div_ceil(self.sampler.steps_per_epoch), metrics };
        self.writer.iter_mut().try_for_each(|writer| writer.log_metrics(step, &row))
    }

    fn log_step_metrics(&mut self, step: usize, metrics: Option<StepMetrics>) -> Result<()> {
        #[derive(Serialize)]
        struct StepRow {
            #[serde(flatten)]
            metrics: StepMetrics,
            learning_rate: f64,
        }
        let Some(metrics) = metrics else { return Ok(()) };
        self.running_means.add_loss(metrics.loss);
        let step_count = self.recipe.count_steps(self.data.training.dataset.len());
        let schedule_factor = self.recipe.schedule.compute_factor(step - 1, step_count);
        let learning_rate = self.recipe.optimizer.learning_rate * schedule_factor;
        self.log_metrics(step, StepRow { metrics, learning_rate })
    }

    /// Waits for the queued step, logs its metrics, and returns its number.
    fn finish_queued_step(&mut self) -> Result<usize> {
        let step = self.learner.optimizer.step_count;
        let metrics =
            self.learner.wait_for_metrics().map_err(|error| self.add_step_context(step, error))?;
        self.log_step_metrics(step, metrics).map(|()| step)
    }
}

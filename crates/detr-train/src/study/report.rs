//! The metrics of a study, aggregated over the seeds of each variant.

use super::curves::Curves;
use super::error_types::{ErrorSummary, summarize_errors};
use super::metric::{ComparisonMetric, Metric};
use super::outcome::{Outcome, collect_metric, read_outcomes};
use super::plan::{BASELINE_INDEX, Plan, PlannedRow, PlannedTable, Run};
use super::statistics::{Difference, Test, compute_mean};
use crate::recipe::Catalog;
use crate::train::lab::Lab;
use crate::train::run_directory::{TIMING_FILE, Timing};
use anyhow::Result;
use detr_data::files;
use detr_data::score::ApScores;
use serde::{Deserialize, Serialize};

/// The results of one `ablate` command. `--json` prints these fields.
#[derive(Serialize)]
pub struct StudyReport {
    /// The title of the baseline's recipe.
    pub recipe: String,
    /// The planned number of runs for each row.
    #[serde(rename = "seeds")]
    pub seed_count: usize,
    pub studies: Vec<StudyTable>,
    /// The baseline's resolved recipe.
    #[serde(skip)]
    pub recipe_toml: String,
}

/// The results of one study. The first row is the baseline.
#[derive(Clone, Serialize, Deserialize)]
pub struct StudyTable {
    pub name: String,
    pub description: String,
    pub compare: ComparisonMetric,
    /// `compare`, resolved for the baseline's task.
    pub metric: Metric,
    /// Whether the table has columns for the training and evaluation times.
    pub timed: bool,
    pub rows: Vec<ReportRow>,
}

/// The results of one variant. Metrics are fractions, averaged over the finished runs. A diverged
/// run scores 0.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReportRow {
    pub name: String,
    /// The number of trainable parameters.
    pub parameters: usize,
    /// Billions of multiply-adds for one image.
    pub gflops: f64,
    /// Whether `gflops` may omit the ops of a plug-in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_gflops_partial: bool,
    /// The value of the table's metric.
    pub score: Option<f64>,
    /// The standard deviation of `score_by_seed`.
    pub score_deviation: Option<f64>,
    /// Box AP. The next four fields are also for boxes.
    pub ap: Option<f64>,
    pub ap50: Option<f64>,
    pub ap_small: Option<f64>,
    pub ap_medium: Option<f64>,
    pub ap_large: Option<f64>,
    /// The total duration of the training steps.
    pub training_seconds: Option<f64>,
    /// The duration of inference and evaluation, per image.
    pub scoring_seconds: Option<f64>,
    /// `score` minus the baseline's.
    pub change: Option<f64>,
    /// The half-width of the 95% confidence interval of `change`.
    pub margin: Option<f64>,
    /// The test that gave `margin`.
    pub test: Option<Test>,
    /// Whether the confidence interval of `change` excludes zero.
    pub is_resolved: Option<bool>,
    /// The largest magnitude in the confidence interval of `change`, if it is not resolved.
    pub bound: Option<f64>,
    /// `ap` minus the baseline's.
    pub ap_change: Option<f64>,
    /// The half-width of the 95% confidence interval of `ap_change`.
    pub ap_margin: Option<f64>,
    /// The change in box AP on COCO that the paper reports for this ablation.
    pub paper_change: Option<f64>,
    pub score_by_seed: Vec<f64>,
    pub ap_by_seed: Vec<f64>,
    #[serde(default)]
    pub diverged_seeds: Vec<u64>,
    /// The gain of `score` over the last tenth of the steps.
    pub final_gain: Option<f64>,
    /// Whether `final_gain` is too large for the runs to have converged.
    pub is_rising: Option<bool>,
    /// Empty if no run has stored its error types.
    #[serde(default)]
    pub errors: Vec<ErrorSummary>,
    #[serde(skip)]
    pub curves: Curves,
}

impl ReportRow {
    /// Stores the `difference` of `score` from the baseline's, and the fields that follow from it.
    pub(super) fn set_difference(&mut self, difference: Difference) {
        Difference { change: self.change, margin: self.margin, test: self.test } = difference;
        let interval = self.change.map(f64::abs).zip(self.margin);
        self.is_resolved = interval.map(|(magnitude, margin)| magnitude > margin);
        let unresolved_interval = interval.filter(|_| self.is_resolved == Some(false));
        self.bound = unresolved_interval.map(|(magnitude, margin)| magnitude + margin);
    }

    /// Stores `curves`, and the fields that follow from them.
    pub(super) fn set_curves(&mut self, curves: Curves) {
        (self.final_gain, self.is_rising) = (curves.compute_final_gain(), curves.is_rising());
        self.curves = curves;
    }
}

impl StudyReport {
    /// Reads and aggregates the results of those of `runs` that have finished.
    pub fn new(plan: &Plan, runs: &[Run], lab: &Lab) -> Result<Self> {
        let baseline = &plan.variants[BASELINE_INDEX].recipe;
        let outcomes = (0..plan.variants.len()).map(|index| read_outcomes(runs, index));
        let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
        let build_table = |table: &PlannedTable| {
            let metric = Metric::resolve(table.study.compare, baseline);
            let rows = table.rows.iter().map(|row| build_row(plan, &outcomes, lab, row, metric));
            Ok(StudyTable {
                name: table.name.clone(),
                description: table.study.description.clone(),
                compare: table.study.compare,
                metric,
                timed: table.study.timed,
                rows: rows.collect::<Result<_>>()?,
            })
        };
        Ok(Self {
            recipe: baseline.format_title(),
            seed_count: runs.len() / plan.variants.len(),
            studies: plan.tables.iter().map(build_table).collect::<Result<_>>()?,
            recipe_toml: baseline.to_toml()?,
        })
    }

    /// Returns the largest half-width of any row's confidence interval, as a fraction.
    pub fn get_max_margin(&self) -> Option<f64> {
        let rows = self.studies.iter().flat_map(|study| &study.rows);
        rows.filter_map(|row| row.margin).reduce(f64::max)
    }
}

/// `outcomes_by_variant` has an entry for each variant of `plan`.
fn build_row(
    plan: &Plan,
    outcomes_by_variant: &[Vec<Outcome>],
    lab: &Lab,
    row: &PlannedRow,
    metric: Metric,
) -> Result<ReportRow> {
    let outcomes = &outcomes_by_variant[row.variant_index][..];
    // A row with the baseline's recipe is compared with nothing.
    let baseline = match row.variant_index {
        BASELINE_INDEX => &[][..],
        _ => &outcomes_by_variant[BASELINE_INDEX],
    };
    let [(score, difference), (ap, ap_difference)] = [metric, Metric::Ap].map(|metric| {
        let [sample, baseline_sample] = [outcomes, baseline]
            .map(|outcomes| collect_metric(outcomes, |scores| metric.get_value(scores)));
        let difference = sample.compare_with(&baseline_sample);
        (sample, difference)
    });
    let average_box_metric = |get_metric: fn(&ApScores) -> Option<f64>| {
        compute_mean(&collect_metric(outcomes, |scores| get_metric(scores.bbox.as_ref()?)).values)
    };
    let (diverged, completed): (Vec<_>, Vec<_>) =
        outcomes.iter().partition(|outcome| outcome.scores.is_none());
    let (training_seconds, scoring_seconds): (Vec<_>, Vec<_>) = completed
        .iter()
        .filter_map(|outcome| files::read_json(&outcome.run.directory.join(TIMING_FILE)).ok())
        .map(|timing: Timing| (timing.training_seconds, timing.scoring_seconds))
        .unzip();
    let paper_change =
        row.ablation.as_ref().and_then(|name| lab.find_ablation(name).ok()?.paper_change);
    let size = &plan.variants[row.variant_index].size;
    let mut report_row = ReportRow {
        name: row.name.clone(),
        parameters: size.parameter_count,
        gflops: size.gflops,
        is_gflops_partial: size.is_partial,
        score: compute_mean(&score.values),
        score_deviation: score.compute_standard_deviation(),
        ap: compute_mean(&ap.values),
        ap50: average_box_metric(|boxes| boxes.ap50),
        ap_small: average_box_metric(|boxes| boxes.ap_small),
        ap_medium: average_box_metric(|boxes| boxes.ap_medium),
        ap_large: average_box_metric(|boxes| boxes.ap_large),
        training_seconds: compute_mean(&training_seconds),
        scoring_seconds: compute_mean(&scoring_seconds),
        ap_change: ap_difference.change,
        ap_margin: ap_difference.margin,
        paper_change: paper_change.map(|percent| percent / 100.0),
        score_by_seed: score.values,
        ap_by_seed: ap.values,
        diverged_seeds: diverged.iter().map(|outcome| outcome.run.seed).collect(),
        errors: summarize_errors(outcomes, baseline, metric),
        ..ReportRow::default()
    };
    report_row.set_difference(difference);
    report_row.set_curves(Curves::read(outcomes, metric)?);
    Ok(report_row)
}

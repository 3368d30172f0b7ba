//! A variant's error types, and their differences from the baseline's.

use super::metric::Metric;
use super::outcome::{Outcome, collect_values};
use super::statistics::{Difference, Sample, compute_mean};
use crate::eval::scores::Scores;
use detr_data::score::{ErrorMetrics, ErrorType};
use serde::{Deserialize, Serialize};

/// One error type of a variant, over the runs whose scores have error types.
#[derive(Clone, Serialize, Deserialize)]
pub struct ErrorSummary {
    pub name: String,
    #[serde(rename = "runs")]
    pub run_count: usize,
    /// The number of such errors on the validation split.
    pub count: ComparedMean,
    /// The AP50 that fixing them would gain, as a fraction.
    pub ap50_gain: ComparedMean,
}

/// A mean over seeds, with its difference from the baseline's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ComparedMean {
    pub mean: f64,
    #[serde(flatten)]
    pub difference: Difference,
}

impl ComparedMean {
    /// Returns `None` if `sample` is empty.
    fn compute([sample, baseline]: &[Sample; 2]) -> Option<Self> {
        Some(Self {
            mean: compute_mean(&sample.values)?,
            difference: sample.compare_with(baseline),
        })
    }
}

/// Returns a summary of each error type of the boxes or masks that `metric` refers to, or none if
/// no run of `outcomes` has stored them.
pub fn summarize_errors(
    outcomes: &[Outcome],
    baseline: &[Outcome],
    metric: Metric,
) -> Vec<ErrorSummary> {
    let get_errors = |scores: &Scores| {
        let ap_scores = if metric.is_for_masks() { &scores.segm } else { &scores.bbox };
        ap_scores.as_ref()?.errors
    };
    let summarize_type = |error_type: ErrorType| {
        let collect_samples = |get_value: fn(ErrorMetrics) -> f64| {
            let get_value = |scores: &Scores| Some(get_value(get_errors(scores)?.get(error_type)));
            [outcomes, baseline].map(|outcomes| collect_values(outcomes, get_value))
        };
        let counts = collect_samples(|metrics| metrics.count as f64);
        Some(ErrorSummary {
            name: error_type.as_str().into(),
            run_count: counts[0].values.len(),
            count: ComparedMean::compute(&counts)?,
            ap50_gain: ComparedMean::compute(&collect_samples(|metrics| metrics.ap50_gain))?,
        })
    };
    ErrorType::ALL.into_iter().filter_map(summarize_type).collect()
}

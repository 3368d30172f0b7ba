//! How well the scores of detections predict their precision.

use hotcoco::metrics::calibration::{
    calibration_curve, calibration_error, scores_in_unit_interval,
};
use serde::{Deserialize, Serialize};

/// The number of equal intervals into which the scores from 0 to 1 are divided.
const BIN_COUNT: usize = 10;

/// The calibration of the scores, at an IoU threshold of 0.5.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// The expected calibration error: the mean of `|precision - mean_score|` over the bins,
    /// weighted by their counts.
    pub ece: f64,
    /// The bins that have detections, by ascending score. They make the reliability diagram.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bins: Vec<CalibrationBin>,
}

/// The detections whose scores are in one interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalibrationBin {
    /// The lower end of the interval, inclusive.
    pub min_score: f64,
    /// The upper end of the interval, exclusive unless it is 1.
    pub max_score: f64,
    /// The number of detections.
    pub count: usize,
    /// Their mean score.
    pub mean_score: f64,
    /// The fraction of them that are true positives.
    pub precision: f64,
}

impl Calibration {
    /// Bins the detections, of which `scores` and `is_true_positive` have one entry each. Returns
    /// `None` if there are none, or if a score is outside `[0, 1]`.
    pub(super) fn compute(scores: &[f64], is_true_positive: &[bool]) -> Option<Self> {
        if scores.is_empty() || scores_in_unit_interval(scores).is_err() {
            return None;
        }
        let bins = calibration_curve(scores, is_true_positive, BIN_COUNT);
        let (ece, _max_error) = calibration_error(&bins);
        let bins = bins.iter().filter(|bin| bin.count > 0).map(|bin| CalibrationBin {
            min_score: bin.bin_lower,
            max_score: bin.bin_upper,
            count: bin.count,
            mean_score: bin.avg_confidence,
            precision: bin.avg_accuracy,
        });
        Some(Self { ece, bins: bins.collect() })
    }
}

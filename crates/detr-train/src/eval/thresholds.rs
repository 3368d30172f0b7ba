//! Calibration of a trained model's score thresholds.

use super::parallel::map_images_across_ranks;
use crate::process::console::Console;
use crate::process::{CancellationToken, ProcessGroup};
use anyhow::Result;
use detr::Predictor;
use detr_data::Dataset;
use detr_data::score::{ErrorAnalysis, PqAccumulator};

/// The maximum number of training images on which the panoptic threshold is chosen.
const MAX_CALIBRATION_IMAGES: usize = 128;
/// The candidate panoptic thresholds are the multiples of `1 / PANOPTIC_STEP_COUNT` in `(0, 1)`.
const PANOPTIC_STEP_COUNT: u8 = 20;

/// Returns a score threshold that gives the best F1, or `None` if there is no true positive.
///
/// It is the midpoint of the lowest accepted and the highest rejected score, rounded to the fewest
/// decimals (at least three) that still separate the two.
pub fn choose_detection_threshold(error_analysis: &ErrorAnalysis) -> Option<f32> {
    let min_accepted = error_analysis.best_point?.threshold;
    let mut scores = error_analysis.curve.iter().map(|point| point.threshold);
    let max_rejected = scores.find(|&score| score < min_accepted).unwrap_or(0.0);
    let round_midpoint =
        |scale: f64| ((min_accepted.midpoint(max_rejected) * scale).round() / scale) as f32;
    let mut candidates = (3..8).map(|digit_count| round_midpoint(10f64.powi(digit_count)));
    let separates_scores =
        |&threshold: &f32| max_rejected < threshold.into() && min_accepted >= threshold.into();
    Some(candidates.find(separates_scores).unwrap_or(min_accepted as f32))
}

/// Returns the panoptic threshold with the best PQ on evenly spaced images of `training_set`, which
/// must have the model's classes. If several thresholds tie, returns their median.
pub fn choose_panoptic_threshold(
    predictor: &Predictor,
    training_set: &dyn Dataset,
    process_group: &ProcessGroup,
    cancellation: &CancellationToken,
    console: Console,
) -> Result<f32> {
    let thresholds: Vec<_> = (1..PANOPTIC_STEP_COUNT)
        .map(|step| f32::from(step) / f32::from(PANOPTIC_STEP_COUNT))
        .collect();
    let image_count = training_set.len().min(MAX_CALIBRATION_IMAGES);
    let sweep_image = |sample_index: usize| {
        let index = sample_index * training_set.len() / image_count;
        let (record, target) = (training_set.record(index), training_set.load_segment_map(index)?);
        let match_segments =
            |segments| Ok(PqAccumulator::from_image(&record.name, &target, &segments)?);
        let image = training_set.load_image(index)?;
        Ok(predictor.sweep_panoptic_thresholds(&image, &thresholds, match_segments)?)
    };
    // Indexed by image, then by threshold.
    let accumulators = map_images_across_ranks(
        image_count,
        predictor,
        process_group,
        cancellation,
        console,
        sweep_image,
    )?;
    let compute_pq = |threshold_index: usize| {
        let mut total = PqAccumulator::default();
        accumulators.iter().for_each(|by_threshold| total.merge(&by_threshold[threshold_index]));
        total.compute_scores(training_set.categories()).all.pq.unwrap_or(0.0)
    };
    let pq_values: Vec<_> = (0..thresholds.len()).map(compute_pq).collect();
    let max_pq = pq_values.iter().copied().fold(0.0, f64::max);
    let best_indices: Vec<_> =
        (0..thresholds.len()).filter(|&index| pq_values[index] == max_pq).collect();
    Ok(thresholds[best_indices[best_indices.len() / 2]])
}

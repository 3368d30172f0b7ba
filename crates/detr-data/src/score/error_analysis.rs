//! The false positives and false negatives of a detector, at the score threshold with the best F1.

use super::Found;
use crate::dataset::{Dataset, Object};
use detr_core::Corners;
use rayon::prelude::*;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The minimum IoU at which a detection matches an object.
const IOU_THRESHOLD: f32 = 0.5;
/// The score threshold if no detection is a true positive.
const DEFAULT_SCORE_THRESHOLD: f64 = 0.5;

/// A class index and a box in pixels.
type LabelledBox = (usize, Corners);

/// The errors of the detections in a split, at an IoU threshold of 0.5.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ErrorAnalysis {
    /// The point of `curve` with the highest F1, or `None` if there is no true positive.
    pub best_point: Option<ThresholdMetrics>,
    /// The metrics at each distinct score, from the highest to the lowest.
    pub curve: Vec<ThresholdMetrics>,
    /// The count of each (target class, predicted class) at the best threshold. `None` is
    /// background.
    pub confusion_matrix: BTreeMap<(Option<usize>, Option<usize>), usize>,
    /// The images with errors at the best threshold, by descending error count.
    pub worst_images: Vec<ImageErrors>,
}

/// The metrics at one score threshold, over all classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThresholdMetrics {
    /// The minimum score of the accepted detections.
    pub threshold: f64,
    /// The fraction of accepted detections that are true positives.
    pub precision: f64,
    /// The fraction of objects that are detected.
    pub recall: f64,
    /// The harmonic mean of `precision` and `recall`.
    pub f1: f64,
}

/// The result of matching in one image. Each entry is a class index and a box in pixels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageErrors {
    /// The index of the image in the split.
    pub image_index: usize,
    /// The detections that match an object.
    pub true_positives: Vec<(usize, Corners)>,
    /// The detections that match no object.
    pub false_positives: Vec<(usize, Corners)>,
    /// The objects that no detection matches.
    pub false_negatives: Vec<(usize, Corners)>,
}

impl ImageErrors {
    fn count_errors(&self) -> usize {
        self.false_positives.len() + self.false_negatives.len()
    }
}

/// A detection that is not ignored, and the index of the target that it matches.
struct DetectionMatch {
    class: usize,
    score: f64,
    bbox: Corners,
    target_index: Option<usize>,
}

impl ErrorAnalysis {
    /// Analyses the boxes of `detections`, which has one list for each image of `dataset`.
    pub fn compute(dataset: &dyn Dataset, detections: &[Vec<Found>]) -> Self {
        let images = detections.par_iter().take(dataset.len()).enumerate();
        let images: Vec<_> = images
            .map(|(index, detections)| match_detections(&dataset.record(index).objects, detections))
            .collect();
        let target_count: usize = images.iter().map(|(targets, _)| targets.len()).sum();
        let matches = images.iter().flat_map(|(_, matches)| matches);
        let mut ranked: Vec<_> =
            matches.map(|detection| (detection.score, detection.target_index.is_some())).collect();
        ranked.par_sort_unstable_by(|a, b| b.0.total_cmp(&a.0));

        let (mut analysis, mut matched_count, mut accepted_count) = (Self::default(), 0.0, 0.0);
        for tied in ranked.chunk_by(|a, b| a.0 == b.0) {
            matched_count += tied.iter().filter(|(_, is_matched)| *is_matched).count() as f64;
            accepted_count += tied.len() as f64;
            let point = ThresholdMetrics {
                threshold: tied[0].0,
                precision: matched_count / accepted_count,
                recall: matched_count / target_count.max(1) as f64,
                f1: 2.0 * matched_count / (accepted_count + target_count as f64),
            };
            analysis.curve.push(point);
            if point.f1 > analysis.best_point.map_or(0.0, |best| best.f1) {
                analysis.best_point = Some(point);
            }
        }
        let threshold = analysis.best_point.map_or(DEFAULT_SCORE_THRESHOLD, |best| best.threshold);
        for (image_index, (targets, mut matches)) in images.into_iter().enumerate() {
            matches.retain(|detection| detection.score >= threshold);
            analysis.add_image(image_index, targets, &matches);
        }
        analysis.worst_images.sort_by_key(|errors| Reverse(errors.count_errors()));
        analysis
    }

    /// Adds one image to the confusion matrix, and to the worst images if it has errors.
    fn add_image(
        &mut self,
        image_index: usize,
        targets: Vec<LabelledBox>,
        matches: &[DetectionMatch],
    ) {
        let mut unmatched: Vec<_> = targets.into_iter().map(Some).collect();
        let mut errors = ImageErrors { image_index, ..ImageErrors::default() };
        let mut increment =
            |target, predicted| *self.confusion_matrix.entry((target, predicted)).or_default() += 1;
        for &DetectionMatch { class, bbox, target_index, .. } in matches {
            match target_index {
                Some(index) => {
                    unmatched[index] = None;
                    increment(Some(class), Some(class));
                    errors.true_positives.push((class, bbox));
                }
                None => errors.false_positives.push((class, bbox)),
            }
        }
        errors.false_negatives = unmatched.iter().flatten().copied().collect();
        for &(class, bbox) in &errors.false_positives {
            let misclassified = take_best_match(&mut unmatched, bbox, |other| other != class);
            increment(misclassified.map(|(_, target_class)| target_class), Some(class));
        }
        unmatched.iter().flatten().for_each(|&(class, _)| increment(Some(class), None));
        self.worst_images.extend((errors.count_errors() > 0).then_some(errors));
    }
}

/// Matches `detections` to `objects` greedily, by descending score. Returns the targets, and the
/// detections in that order, without those that a crowd or a difficult object ignores.
fn match_detections(
    objects: &[Object],
    detections: &[Found],
) -> (Vec<LabelledBox>, Vec<DetectionMatch>) {
    let (ignored, targets): (Vec<_>, Vec<_>) = objects
        .iter()
        .filter(|object| !object.is_placeholder())
        .partition(|object| object.is_crowd);
    let targets: Vec<_> =
        targets.iter().map(|object| (object.class, object.to_corners())).collect();
    let mut ranked: Vec<_> = detections.iter().collect();
    ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
    let mut unmatched: Vec<_> = targets.iter().copied().map(Some).collect();
    let match_detection = |detection: &Found| {
        let (class, score, bbox) = (detection.class, detection.score, detection.get_corners()?);
        let target_index =
            take_best_match(&mut unmatched, bbox, |other| other == class).map(|(index, _)| index);
        let ignores_detection = |region: &&Object| {
            let overlap =
                if region.is_difficult() { Corners::iou } else { Corners::intersection_over_area };
            region.class == class && overlap(&bbox, &region.to_corners()) >= IOU_THRESHOLD
        };
        let is_scored = target_index.is_some() || !ignored.iter().any(ignores_detection);
        is_scored.then_some(DetectionMatch { class, score, bbox, target_index })
    };
    let matches = ranked.into_iter().filter_map(match_detection).collect();
    (targets, matches)
}

/// Removes from `unmatched` the target with the highest IoU with `bbox`, among those that reach
/// [`IOU_THRESHOLD`] and whose class satisfies `accepts_class`. Returns its index and its class.
fn take_best_match(
    unmatched: &mut [Option<LabelledBox>],
    bbox: Corners,
    accepts_class: impl Fn(usize) -> bool,
) -> Option<(usize, usize)> {
    let candidates = unmatched.iter().enumerate().filter_map(|(index, target)| {
        let (class, target_box) = target.filter(|&(class, _)| accepts_class(class))?;
        Some((index, class, target_box.iou(&bbox))).filter(|&(.., iou)| iou >= IOU_THRESHOLD)
    });
    let (index, class, _) = candidates.max_by(|a, b| a.2.total_cmp(&b.2))?;
    unmatched[index] = None;
    Some((index, class))
}

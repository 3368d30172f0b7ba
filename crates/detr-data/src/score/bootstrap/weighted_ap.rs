//! COCO's metrics on images that each count a given number of times.
//!
//! Matching is local to an image, and a detection's rank does not depend on the weights, so both are
//! computed once. `hotcoco`'s own bootstrap is not used, because it counts a repeated image once.

use super::Metrics;
use crate::dataset::Dataset;
use crate::error::Result;
use crate::score::annotations::{Annotations, to_index};
use crate::score::ap::{ALL_AREAS, ALL_IOUS, IOU_50, IOU_75, LARGE, MEDIUM, SMALL, TOP_1, TOP_10, TOP_MAX};
use crate::score::{Found, compute_mean};
use hotcoco::{COCOeval, EvalImg, IouType};
use std::collections::HashSet;

/// The number of metrics that are means over classes: COCO's twelve.
pub const SUMMARY_METRIC_COUNT: usize = 12;
/// The number of metrics of each class: AP and AP50.
pub const CLASS_METRIC_COUNT: usize = 2;

const IOU_COUNT: usize = ALL_IOUS.end;
const AREA_COUNT: usize = 4;
/// The number of recall thresholds, which are 0 to 1 in steps of 0.01.
const RECALL_COUNT: usize = 101;
/// A bit for each IoU threshold.
const EVERY_IOU: u16 = (1 << IOU_COUNT) - 1;

/// The area range of each summary metric, and its value for one class.
type MetricDefinition = (usize, fn(&CurveSummary) -> f64);
const SUMMARY_METRICS: [MetricDefinition; SUMMARY_METRIC_COUNT] = [
    (ALL_AREAS, CurveSummary::compute_ap),
    (ALL_AREAS, |curve| curve.precisions[IOU_50.start]),
    (ALL_AREAS, |curve| curve.precisions[IOU_75.start]),
    (SMALL, CurveSummary::compute_ap),
    (MEDIUM, CurveSummary::compute_ap),
    (LARGE, CurveSummary::compute_ap),
    (ALL_AREAS, |curve| curve.recalls[TOP_1]),
    (ALL_AREAS, |curve| curve.recalls[TOP_10]),
    (ALL_AREAS, |curve| curve.recalls[TOP_MAX]),
    (SMALL, |curve| curve.recalls[TOP_MAX]),
    (MEDIUM, |curve| curve.recalls[TOP_MAX]),
    (LARGE, |curve| curve.recalls[TOP_MAX]),
];

/// Detections that are matched with the objects of a data set, and ranked by score.
pub struct MatchedDetections {
    /// Indexed by thing class, then by area range.
    classes: Vec<[Ranking; AREA_COUNT]>,
    recall_thresholds: Vec<f64>,
}

/// The objects and the detections of one class in one area range.
#[derive(Default)]
struct Ranking {
    /// The index and the number of objects of each image that has any.
    object_counts: Vec<(usize, u64)>,
    /// By descending score, then by image, up to the last true positive.
    detections: Vec<RankedDetection>,
}

/// A detection's outcome, as one bit for each IoU threshold. With neither bit, it is ignored there.
struct RankedDetection {
    image_index: u32,
    true_positive_bits: u16,
    false_positive_bits: u16,
    /// The index of the first of the limits 1, 10 and `max_detections` that it is within.
    limit_index: u8,
    /// Whether the next detection has the same image and score.
    is_tied_with_next: bool,
}

/// The metrics of one class in one area range.
struct CurveSummary {
    /// The average precision at each IoU threshold.
    precisions: [f64; IOU_COUNT],
    /// The recall at each limit on detections, averaged over the IoU thresholds.
    recalls: [f64; 3],
}

impl CurveSummary {
    fn compute_ap(&self) -> f64 {
        self.precisions.iter().sum::<f64>() / IOU_COUNT as f64
    }
}

impl MatchedDetections {
    /// Matches `detections`, which has one list for each image of `dataset`.
    pub fn new(
        dataset: &dyn Dataset,
        detections: &[Vec<Found>],
        max_detections: usize,
        iou_type: IouType,
    ) -> Result<Self> {
        let rank_class = |evaluation: COCOeval| {
            std::array::from_fn(|area| {
                let range = evaluation.params.area_ranges[area].range;
                let images = evaluation.eval_imgs().iter().flatten();
                Ranking::new(images.filter(|image| image.area_rng == range))
            })
        };
        let classes = Annotations::collect(dataset, detections, max_detections, iou_type)?.map_class_evaluations(rank_class)?;
        let things = classes.into_iter().zip(dataset.categories()).filter(|(_, class)| class.is_thing);
        Ok(Self {
            classes: things.map(|(rankings, _)| rankings.unwrap_or_default()).collect(),
            recall_thresholds: hotcoco::params::default_rec_thrs(),
        })
    }

    /// Returns the summary metrics, then those of each class, as if image `i` were listed
    /// `weights[i]` times in a row.
    pub fn compute_metrics(&self, weights: &[u32]) -> Metrics {
        let summarize = |ranking: &Ranking| ranking.summarize_curves(weights, &self.recall_thresholds);
        let classes: Vec<_> =
            self.classes.iter().map(|rankings| rankings.each_ref().map(summarize)).collect();
        let summary = SUMMARY_METRICS.iter().map(|&(area, get_metric)| {
            compute_mean(classes.iter().filter_map(|curves| curves[area].as_ref()).map(get_metric))
        });
        let class_metrics = classes.iter().flat_map(|curves| {
            let definitions = SUMMARY_METRICS[..CLASS_METRIC_COUNT].iter();
            definitions.map(|&(area, get_metric)| curves[area].as_ref().map(get_metric))
        });
        summary.chain(class_metrics).collect()
    }

    /// Returns the number of images with an object that counts, for each metric of
    /// [`MatchedDetections::compute_metrics`].
    pub fn count_images(&self) -> Vec<usize> {
        let area_counts: [_; AREA_COUNT] = std::array::from_fn(|area| {
            let objects = self.classes.iter().flat_map(|rankings| &rankings[area].object_counts);
            objects.map(|(image_index, _)| image_index).collect::<HashSet<_>>().len()
        });
        let class_counts = (self.classes.iter())
            .flat_map(|rankings| [rankings[ALL_AREAS].object_counts.len(); CLASS_METRIC_COUNT]);
        SUMMARY_METRICS.iter().map(|&(area, _)| area_counts[area]).chain(class_counts).collect()
    }
}

impl Ranking {
    fn new<'a>(images: impl Iterator<Item = &'a EvalImg>) -> Self {
        let (mut object_counts, mut scored) = (Vec::new(), Vec::new());
        for image in images {
            let image_index = to_index(image.image_id);
            if let object_count @ 1.. = image.num_gt_in_denominator() {
                object_counts.push((image_index, object_count as u64));
            }
            for (rank, &score) in image.dt_scores.iter().enumerate() {
                let collect_bits = |is_matched: bool| {
                    let has_outcome = |&iou: &usize| {
                        image.dt_matched[(iou, rank)] == is_matched && !image.dt_ignore[(iou, rank)]
                    };
                    ALL_IOUS.filter(has_outcome).fold(0, |bits, iou| bits | 1 << iou)
                };
                let detection = RankedDetection {
                    image_index: image_index as u32,
                    true_positive_bits: collect_bits(true),
                    false_positive_bits: collect_bits(false),
                    limit_index: u8::from(rank >= 1) + u8::from(rank >= 10),
                    is_tied_with_next: false,
                };
                if detection.true_positive_bits | detection.false_positive_bits != 0 {
                    // Adding 0 turns -0 into 0, which ties with it.
                    scored.push((score + 0.0, detection));
                }
            }
        }
        scored.sort_by(|(left_score, left), (right_score, right)| {
            right_score.total_cmp(left_score).then(left.image_index.cmp(&right.image_index))
        });
        for index in 1..scored.len() {
            let get_key = |index: usize| (scored[index].0, scored[index].1.image_index);
            scored[index - 1].1.is_tied_with_next = get_key(index - 1) == get_key(index);
        }
        // Later false positives change no precision, unless a tie repeats them before a true positive.
        let is_needed = |(_, detection): &(f64, RankedDetection)| detection.true_positive_bits != 0;
        let mut length = scored.iter().rposition(is_needed).map_or(0, |index| index + 1);
        while length > 0 && scored[length - 1].1.is_tied_with_next {
            length += 1;
        }
        let detections = scored.into_iter().take(length).map(|(_, detection)| detection).collect();
        Self { object_counts, detections }
    }

    /// Returns `None` if no image with a non-zero weight has an object.
    fn summarize_curves(&self, weights: &[u32], recall_thresholds: &[f64]) -> Option<CurveSummary> {
        let object_counts = self.object_counts.iter();
        let object_count = object_counts.map(|&(index, count)| u64::from(weights[index]) * count).sum();
        if object_count == 0 {
            return None;
        }
        let mut curves = CurveAccumulator::new(object_count, recall_thresholds);
        for tied in self.detections.chunk_by(|detection, _| detection.is_tied_with_next) {
            let weight = weights[tied[0].image_index as usize];
            match tied {
                [detection] => curves.add_detection(detection, weight.into()),
                // Ties are ordered by image, so the copies of these detections alternate.
                _ => (0..weight).flat_map(|_| tied).for_each(|detection| curves.add_detection(detection, 1)),
            }
        }
        Some(curves.summarize())
    }
}

/// The precision-recall curves at all IoU thresholds, built from detections in rank order.
struct CurveAccumulator<'a> {
    object_count: f64,
    recall_thresholds: &'a [f64],
    /// The number of detections that are false positives at every threshold, as most are.
    common_false_positive_count: u64,
    curves: [Curve; IOU_COUNT],
    /// The true positives of all thresholds, by [`RankedDetection::limit_index`].
    limit_counts: [u64; 3],
}

#[derive(Clone, Copy)]
struct Curve {
    true_positive_count: u64,
    /// Excludes [`CurveAccumulator::common_false_positive_count`].
    false_positive_count: u64,
    /// The index of the highest recall threshold that is reached.
    recall_index: usize,
    /// The maximum precision that was seen at each `recall_index`.
    max_precisions: [f64; RECALL_COUNT],
}

impl<'a> CurveAccumulator<'a> {
    fn new(object_count: u64, recall_thresholds: &'a [f64]) -> Self {
        let curve = Curve {
            true_positive_count: 0,
            false_positive_count: 0,
            recall_index: 0,
            max_precisions: [0.0; RECALL_COUNT],
        };
        Self {
            object_count: object_count as f64,
            recall_thresholds,
            common_false_positive_count: 0,
            curves: [curve; IOU_COUNT],
            limit_counts: [0; 3],
        }
    }

    /// Adds `weight` consecutive copies of `detection`. Precision rises over the copies of a true
    /// positive, so only the last affects the interpolated curve.
    #[inline]
    fn add_detection(&mut self, detection: &RankedDetection, weight: u64) {
        if detection.false_positive_bits == EVERY_IOU {
            self.common_false_positive_count += weight;
            return;
        } else if weight == 0 {
            return;
        }
        self.limit_counts[usize::from(detection.limit_index)] +=
            weight * u64::from(detection.true_positive_bits.count_ones());
        for (iou, curve) in self.curves.iter_mut().enumerate() {
            if detection.true_positive_bits >> iou & 1 == 0 {
                curve.false_positive_count += weight * u64::from(detection.false_positive_bits >> iou & 1);
                continue;
            }
            curve.true_positive_count += weight;
            let recall = curve.true_positive_count as f64 / self.object_count;
            while curve.recall_index + 1 < RECALL_COUNT
                && self.recall_thresholds[curve.recall_index + 1] <= recall
            {
                curve.recall_index += 1;
            }
            let false_positive_count = curve.false_positive_count + self.common_false_positive_count;
            let precision = curve.true_positive_count as f64
                / (curve.true_positive_count + false_positive_count) as f64;
            let max_precision = &mut curve.max_precisions[curve.recall_index];
            *max_precision = max_precision.max(precision);
        }
    }

    fn summarize(&self) -> CurveSummary {
        let precisions = self.curves.each_ref().map(|curve| {
            // The interpolated precision at a recall is the maximum at that recall or a higher one.
            let (mut envelope, mut sum) = (0.0_f64, 0.0);
            for &precision in curve.max_precisions[..=curve.recall_index].iter().rev() {
                envelope = envelope.max(precision);
                sum += envelope;
            }
            sum / RECALL_COUNT as f64
        });
        let recalls = std::array::from_fn(|limit_index| {
            let count: u64 = self.limit_counts[..=limit_index].iter().sum();
            count as f64 / (self.object_count * IOU_COUNT as f64)
        });
        CurveSummary { precisions, recalls }
    }
}

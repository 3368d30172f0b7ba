//! The comparison of average precision and average recall.

use super::weighted_ap::{CLASS_METRIC_COUNT, MatchedDetections, SUMMARY_METRIC_COUNT};
use super::{Bootstrap, Difference, Metrics};
use crate::dataset::Dataset;
use crate::error::Result;
use crate::score::{ApScores, ErrorTypes, Found, box_ap, mask_ap};
use detr_core::Id;
use hotcoco::IouType;
use serde::Serialize;

/// The difference in each metric of [`ApScores`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ApComparison {
    /// The average precision (AP), averaged over IoU thresholds from 0.5 to 0.95.
    pub ap: Difference,
    /// The AP at an IoU threshold of 0.5.
    pub ap50: Difference,
    /// The AP at an IoU threshold of 0.75.
    pub ap75: Difference,
    /// The AP of small objects.
    pub ap_small: Difference,
    /// The AP of medium objects.
    pub ap_medium: Difference,
    /// The AP of large objects.
    pub ap_large: Difference,
    /// The average recall (AR) with 1 detection per class and image.
    pub ar1: Difference,
    /// The AR with 10 detections per class and image.
    pub ar10: Difference,
    /// The AR with `max_detections` per class and image.
    pub ar100: Difference,
    /// The AR of small objects.
    pub ar_small: Difference,
    /// The AR of medium objects.
    pub ar_medium: Difference,
    /// The AR of large objects.
    pub ar_large: Difference,
    /// The error types of A and of B.
    pub errors: ErrorComparison,
    /// The differences for each thing class.
    pub classes: Vec<ClassApComparison>,
}

impl ApComparison {
    /// Returns the twelve metrics over all classes, in the order of the fields.
    pub fn list_summary_metrics(&self) -> [Difference; SUMMARY_METRIC_COUNT] {
        [self.ap, self.ap50, self.ap75, self.ap_small, self.ap_medium, self.ap_large, self.ar1, self.ar10, self.ar100, self.ar_small, self.ar_medium, self.ar_large]
    }
}

/// The error types of both predictions on all images. They have no intervals.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ErrorComparison {
    /// The error types of A.
    pub a: ErrorTypes,
    /// The error types of B.
    pub b: ErrorTypes,
}

/// The difference in the average precision of one class.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ClassApComparison {
    /// The category id in the annotation files.
    pub category_id: Id,
    /// The class name.
    pub label: String,
    /// The number of images with an object of the class.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The AP, averaged over IoU thresholds from 0.5 to 0.95.
    pub ap: Difference,
    /// The AP at an IoU threshold of 0.5.
    pub ap50: Difference,
}

impl Bootstrap {
    /// Compares the box AP of `detections`: those of A, then those of B, each with one list for each
    /// image of `dataset`. [`Difference::a`] and [`Difference::b`] are the values of [`box_ap`].
    pub fn compare_boxes(
        &self,
        dataset: &dyn Dataset,
        detections: [&[Vec<Found>]; 2],
        max_detections: usize,
    ) -> Result<ApComparison> {
        self.compare_ap(dataset, detections, max_detections, IouType::Bbox)
    }

    /// Like [`Bootstrap::compare_boxes`], but compares the mask AP.
    pub fn compare_masks(
        &self,
        dataset: &dyn Dataset,
        detections: [&[Vec<Found>]; 2],
        max_detections: usize,
    ) -> Result<ApComparison> {
        self.compare_ap(dataset, detections, max_detections, IouType::Segm)
    }

    fn compare_ap(
        &self,
        dataset: &dyn Dataset,
        [a, b]: [&[Vec<Found>]; 2],
        max_detections: usize,
        iou_type: IouType,
    ) -> Result<ApComparison> {
        self.check_settings()?;
        let compute_ap = if iou_type == IouType::Segm { mask_ap } else { box_ap };
        let [scores_a, scores_b] =
            [compute_ap(dataset, a, max_detections)?, compute_ap(dataset, b, max_detections)?];
        let match_detections =
            |detections| MatchedDetections::new(dataset, detections, max_detections, iou_type);
        let matches = [match_detections(a)?, match_detections(b)?];
        let differences = self.compute_differences(
            dataset.len(),
            [&scores_a, &scores_b].map(list_metrics),
            &matches[0].count_images(),
            |weights| matches.each_ref().map(|matches| matches.compute_metrics(weights)),
        );
        let (summary, classes) = differences.split_at(SUMMARY_METRIC_COUNT);
        let (classes, _) = classes.as_chunks::<CLASS_METRIC_COUNT>();
        let [a, b] = [scores_a.errors, scores_b.errors].map(Option::unwrap_or_default);
        let classes = scores_a.classes.into_iter().zip(classes).map(|(class, &[ap, ap50])| {
            let (category_id, label) = (class.category_id, class.label);
            ClassApComparison { category_id, label, image_count: ap.image_count, ap, ap50 }
        });
        Ok(ApComparison {
            ap: summary[0],
            ap50: summary[1],
            ap75: summary[2],
            ap_small: summary[3],
            ap_medium: summary[4],
            ap_large: summary[5],
            ar1: summary[6],
            ar10: summary[7],
            ar100: summary[8],
            ar_small: summary[9],
            ar_medium: summary[10],
            ar_large: summary[11],
            errors: ErrorComparison { a, b },
            classes: classes.collect(),
        })
    }
}

/// Returns the metrics of `scores` in the order of [`MatchedDetections::compute_metrics`].
pub(super) fn list_metrics(scores: &ApScores) -> Metrics {
    let &ApScores { ap, ap50, ap75, ap_small, ap_medium, ap_large, .. } = scores;
    let &ApScores { ar1, ar10, ar100, ar_small, ar_medium, ar_large, .. } = scores;
    let precisions = [ap, ap50, ap75, ap_small, ap_medium, ap_large];
    let recalls = [ar1, ar10, ar100, ar_small, ar_medium, ar_large];
    let classes = scores.classes.iter().flat_map(|class| [class.ap, class.ap50]);
    precisions.into_iter().chain(recalls).chain(classes).collect()
}

//! COCO's average precision and average recall.

use super::annotations::Annotations;
use super::calibration::Calibration;
use super::diagnosis::diagnose_detections;
use super::error_examples::ErrorExample;
use super::error_types::ErrorTypes;
use super::object_counts::{ObjectCountAp, ObjectCountGroups};
use super::{Found, compute_mean};
use crate::dataset::Dataset;
use crate::error::Result;
use detr_core::{Category, Id};
use hotcoco::{COCOeval, IouType};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Indices into COCO's IoU thresholds, which are 0.5 to 0.95 in steps of 0.05.
pub(super) const ALL_IOUS: Range<usize> = 0..10;
pub(super) const IOU_50: Range<usize> = 0..1;
pub(super) const IOU_75: Range<usize> = 5..6;

/// Indices into COCO's area ranges.
pub(super) const ALL_AREAS: usize = 0;
pub(super) const SMALL: usize = 1;
pub(super) const MEDIUM: usize = 2;
pub(super) const LARGE: usize = 3;

/// Indices into the limits on detections, which are 1, 10 and `max_detections`.
pub(super) const TOP_1: usize = 0;
pub(super) const TOP_10: usize = 1;
pub(super) const TOP_MAX: usize = 2;

/// COCO's twelve metrics and their breakdowns, as fractions. A metric is `None` if the data has no
/// object in its range.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ApScores {
    /// The average precision (AP), averaged over IoU thresholds from 0.5 to 0.95.
    pub ap: Option<f64>,
    /// The AP at an IoU threshold of 0.5.
    pub ap50: Option<f64>,
    /// The AP at an IoU threshold of 0.75.
    pub ap75: Option<f64>,
    /// The AP of small objects.
    pub ap_small: Option<f64>,
    /// The AP of medium objects.
    pub ap_medium: Option<f64>,
    /// The AP of large objects.
    pub ap_large: Option<f64>,
    /// The average recall (AR) with 1 detection per class and image.
    pub ar1: Option<f64>,
    /// The AR with 10 detections per class and image.
    pub ar10: Option<f64>,
    /// The AR with `max_detections`, usually 100, per class and image.
    pub ar100: Option<f64>,
    /// The AR of small objects.
    pub ar_small: Option<f64>,
    /// The AR of medium objects.
    pub ar_medium: Option<f64>,
    /// The AR of large objects.
    pub ar_large: Option<f64>,
    /// TIDE's error types. `None` in scores that were stored without them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<ErrorTypes>,
    /// A few errors of each type, the most severe first. They are not serialised.
    #[serde(skip)]
    pub error_examples: Vec<ErrorExample>,
    /// `None` if there is no detection, or if a score is outside `[0, 1]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    /// The AP of images grouped by their number of objects, in ascending order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_object_count: Vec<ObjectCountAp>,
    /// The AP of each thing class.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassAp>,
}

/// The average precision of one class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassAp {
    /// The category id in the annotation files.
    pub category_id: Id,
    /// The class name.
    pub label: String,
    /// The AP, averaged over IoU thresholds from 0.5 to 0.95.
    pub ap: Option<f64>,
    /// The AP at an IoU threshold of 0.5.
    pub ap50: Option<f64>,
    /// The precision at an IoU threshold of 0.5, for each recall from 0 to 1 in steps of 0.01. It
    /// is not serialised.
    #[serde(skip)]
    pub precisions: Vec<f64>,
}

/// Computes the box AP of `detections`, which has one list for each image of `dataset`. Only the
/// top `max_detections` by score count, per class and image.
#[doc(alias = "compute_box_ap")]
pub fn box_ap(
    dataset: &dyn Dataset,
    detections: &[Vec<Found>],
    max_detections: usize,
) -> Result<ApScores> {
    compute_ap(dataset, detections, max_detections, IouType::Bbox)
}

/// Like [`box_ap`], but computes the mask AP.
#[doc(alias = "compute_mask_ap")]
pub fn mask_ap(
    dataset: &dyn Dataset,
    detections: &[Vec<Found>],
    max_detections: usize,
) -> Result<ApScores> {
    compute_ap(dataset, detections, max_detections, IouType::Segm)
}

fn compute_ap(
    dataset: &dyn Dataset,
    detections: &[Vec<Found>],
    max_detections: usize,
    iou_type: IouType,
) -> Result<ApScores> {
    let annotations = Annotations::collect(dataset, detections, max_detections, iou_type)?;
    let groups = ObjectCountGroups::new(&annotations);
    let things: Vec<_> =
        dataset.categories().iter().enumerate().filter(|(_, category)| category.is_thing).collect();
    let class_results = annotations.map_class_evaluations(|mut evaluation: COCOeval| {
        evaluation.accumulate();
        (evaluation.accumulated().cloned(), groups.compute_class_aps(evaluation))
    })?;
    let (class_curves, group_aps): (Vec<_>, Vec<_>) =
        class_results.into_iter().map(Option::unzip).unzip();
    let group_aps = group_aps.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    let diagnosis = diagnose_detections(&annotations)?;
    let thing_curves: Vec<_> =
        things.iter().map(|&(class, _)| class_curves[class].as_ref()?.as_ref()).collect();

    let iter_curves = |ious: Range<usize>, classes: Range<usize>| {
        let classes = &thing_curves[classes];
        ious.flat_map(move |iou| classes.iter().flatten().map(move |curves| (iou, curves)))
    };
    // `hotcoco` stores -1 where an area range has no objects.
    let is_defined = |value: &f64| *value >= 0.0;
    let iter_precisions = |ious, classes, area| {
        let precisions = iter_curves(ious, classes).flat_map(move |(iou, curves)| {
            (0..curves.shape.r).map(move |recall| {
                curves.precision[curves.precision_idx(iou, recall, 0, area, TOP_MAX)]
            })
        });
        precisions.filter(is_defined)
    };
    let average_precision = |ious, area| compute_mean(iter_precisions(ious, 0..things.len(), area));
    let average_recall = |area, limit| {
        let recalls = iter_curves(ALL_IOUS, 0..things.len())
            .map(|(iou, curves)| curves.recall[curves.recall_idx(iou, 0, area, limit)]);
        compute_mean(recalls.filter(is_defined))
    };
    let compute_class_ap = |(index, (_, category)): (usize, &(usize, &Category))| {
        let iter_class_precisions = |ious| iter_precisions(ious, index..index + 1, ALL_AREAS);
        ClassAp {
            category_id: category.id.clone(),
            label: category.name.clone(),
            ap: compute_mean(iter_class_precisions(ALL_IOUS)),
            ap50: compute_mean(iter_class_precisions(IOU_50)),
            precisions: iter_class_precisions(IOU_50).collect(),
        }
    };
    Ok(ApScores {
        ap: average_precision(ALL_IOUS, ALL_AREAS),
        ap50: average_precision(IOU_50, ALL_AREAS),
        ap75: average_precision(IOU_75, ALL_AREAS),
        ap_small: average_precision(ALL_IOUS, SMALL),
        ap_medium: average_precision(ALL_IOUS, MEDIUM),
        ap_large: average_precision(ALL_IOUS, LARGE),
        ar1: average_recall(ALL_AREAS, TOP_1),
        ar10: average_recall(ALL_AREAS, TOP_10),
        ar100: average_recall(ALL_AREAS, TOP_MAX),
        ar_small: average_recall(SMALL, TOP_MAX),
        ar_medium: average_recall(MEDIUM, TOP_MAX),
        ar_large: average_recall(LARGE, TOP_MAX),
        errors: Some(diagnosis.errors),
        error_examples: diagnosis.examples,
        calibration: diagnosis.calibration,
        by_object_count: groups.average_classes(&group_aps),
        classes: things.iter().enumerate().map(compute_class_ap).collect(),
    })
}

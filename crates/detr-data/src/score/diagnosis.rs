//! Computes the error types and the calibration with `hotcoco`, at an IoU threshold of 0.5.
//!
//! TIDE compares a detection with the objects of every class, so it cannot use the per-class
//! evaluations of AP. Its own has 1 of their 40 combinations of IoU threshold and area range.
//!
//! A detection in an ignored region, such as a crowd, does not affect AP, but `tidecv` gives it an
//! error type, and `hotcoco` does not. To get `tidecv`'s results, the regions are removed, and those
//! detections are ranked last, where a false positive does not affect AP either.

use super::annotations::{Annotations, is_ignored_region, to_index};
use super::calibration::Calibration;
use super::error_examples::{ErrorExample, list_errors, select_examples};
use super::error_types::{BACKGROUND_IOU, ErrorMetrics, ErrorType, ErrorTypes, MATCH_IOU};
use crate::error::{Error, Result};
use hotcoco::{Annotation, AnnotationIndex, COCOeval, DtStatus, TideErrors};
use rayon::prelude::*;
use std::collections::HashSet;

/// The results of [`diagnose_detections`].
pub struct Diagnosis {
    pub errors: ErrorTypes,
    pub examples: Vec<ErrorExample>,
    pub calibration: Option<Calibration>,
}

/// Returns the error types, examples of them, and the calibration.
pub fn diagnose_detections(annotations: &Annotations) -> Result<Diagnosis> {
    let mut is_ignored = find_ignored_detections(annotations)?;
    let evaluation = evaluate_without_regions(annotations, &is_ignored)?;
    let (tide, matches) = (compute_tide(&evaluation)?, read_matches(&evaluation)?);
    let error_list = list_errors(&evaluation, &matches);
    drop(evaluation);

    let get_metrics = |key: &str| ErrorMetrics {
        count: tide.counts[key],
        ap50_gain: tide.delta_ap[key].max(0.0),
    };
    let mut errors = ErrorTypes {
        classification: get_metrics("Cls"),
        localization: get_metrics("Loc"),
        both: get_metrics("Both"),
        duplicate: get_metrics("Dupe"),
        background: get_metrics("Bkg"),
        missed: get_metrics("Miss"),
    };
    let outcomes = (1..).zip(&annotations.detections).filter(|&(id, _)| !is_ignored[to_index(id)]);
    let outcomes = outcomes.filter_map(|(id, (_, detection))| {
        Some((detection.score, *matches.dt_status.get(&id)? == DtStatus::Tp))
    });
    let (scores, is_true_positive): (Vec<_>, Vec<_>) = outcomes.unzip();
    let calibration = Calibration::compute(&scores, &is_true_positive);
    let examples = select_examples(annotations, &error_list, &is_ignored);

    // A fixed localization error is a true positive at its own score, even in an ignored region.
    // The fix leaves none as a false positive, so they can get their scores back for this gain.
    let mut has_restored_scores = false;
    for error in error_list.iter().filter(|error| error.error_type == ErrorType::Localization) {
        if let Some(index) = error.detection_index {
            has_restored_scores |= std::mem::take(&mut is_ignored[index]);
        }
    }
    if has_restored_scores {
        let restored = compute_tide(&evaluate_without_regions(annotations, &is_ignored)?)?;
        let fixed_ap50 = restored.ap_base + restored.delta_ap["Loc"];
        errors.localization.ap50_gain = (fixed_ap50 - tide.ap_base).max(0.0);
    }
    Ok(Diagnosis { errors, examples, calibration })
}

/// Returns, for each detection, whether AP50 ignores it in an image that has an ignored region.
fn find_ignored_detections(annotations: &Annotations) -> Result<Vec<bool>> {
    let regions = annotations.objects.iter().filter(|object| is_ignored_region(object));
    let image_indices: HashSet<_> = regions.map(|region| to_index(region.image_id)).collect();
    let mut is_ignored = vec![false; annotations.detections.len()];
    if image_indices.is_empty() {
        return Ok(is_ignored);
    }
    let objects = annotations.objects.iter();
    let objects = objects.filter(|object| image_indices.contains(&to_index(object.image_id)));
    let detection_indices = (0..annotations.detections.len())
        .filter(|&index| image_indices.contains(&annotations.detections[index].0));
    let detections = detection_indices.clone().map(|index| annotations.convert_detection(index));
    let evaluation = evaluate(annotations, objects.cloned().collect(), detections.collect())?;
    let statuses = read_matches(&evaluation)?.dt_status;
    for index in detection_indices {
        is_ignored[index] = !statuses.contains_key(&(index as u64 + 1));
    }
    Ok(is_ignored)
}

/// Matches all detections to the objects that are not ignored regions. Each detection whose entry
/// in `is_ranked_last` is true gets the lowest possible score.
fn evaluate_without_regions(
    annotations: &Annotations,
    is_ranked_last: &[bool],
) -> Result<COCOeval> {
    let objects = annotations.objects.iter().filter(|object| !is_ignored_region(object));
    let detections = is_ranked_last.par_iter().enumerate().map(|(index, &is_ranked_last)| {
        let detection = annotations.convert_detection(index);
        if is_ranked_last { Annotation { score: Some(f64::MIN), ..detection } } else { detection }
    });
    evaluate(annotations, objects.cloned().collect(), detections.collect())
}

/// Matches `detections` to `objects` of any area, at [`MATCH_IOU`] only.
fn evaluate(
    annotations: &Annotations,
    objects: Vec<Annotation>,
    detections: Vec<Annotation>,
) -> Result<COCOeval> {
    let mut evaluation = annotations.create_evaluation(objects, detections);
    evaluation.params.iou_thrs = vec![MATCH_IOU];
    evaluation.params.area_ranges.truncate(1);
    evaluation.evaluate().map_err(Error::invalid)?;
    Ok(evaluation)
}

fn compute_tide(evaluation: &COCOeval) -> Result<TideErrors> {
    evaluation.tide_errors(MATCH_IOU, BACKGROUND_IOU).map_err(Error::invalid)
}

/// Returns the status of each annotation. A detection that is ignored, or beyond the limit on
/// detections, has none.
fn read_matches(evaluation: &COCOeval) -> Result<AnnotationIndex> {
    // An infinite minimum score skips the search for annotation errors.
    let diagnostics = evaluation.image_diagnostics(MATCH_IOU, f64::INFINITY);
    Ok(diagnostics.map_err(Error::invalid)?.annotations)
}

//! Examples of each error type. `hotcoco` returns only totals, so its rules for the types are
//! applied here to its matches. A test checks that the two agree.

use super::annotations::{Annotations, to_index};
use super::error_types::{BACKGROUND_IOU, ErrorType, MATCH_IOU};
use detr_core::{Corners, Rle};
use hotcoco::primitives::sim::{bbox_iou_flat, mask_iou_flat};
use hotcoco::{
    Annotation, AnnotationIndex, COCO, COCOeval, DtStatus, GtStatus, IouType, Segmentation,
};
use rayon::prelude::*;

/// The maximum number of examples of each type. Each is from a different image.
const EXAMPLES_PER_TYPE: usize = 4;

/// One error: a false positive with a high score, or a missed object with a large area.
#[derive(Clone, Debug, PartialEq)]
pub struct ErrorExample {
    /// The type of the error.
    pub error_type: ErrorType,
    /// The index of the image in the split.
    pub image_index: usize,
    /// The detection and its score, or `None` for a missed object.
    pub detection: Option<(Region, f64)>,
    /// The object that determines the type, or `None` for a detection on the background.
    pub object: Option<Region>,
    /// The IoU of the detection and the object, or 0 if one of them is `None`.
    pub iou: f64,
}

/// The class and the extent of a detection or an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    /// The class index.
    pub class: usize,
    /// The box in pixels. With a mask, it is the mask's bounding box.
    pub bbox: Corners,
    /// The mask, if masks were evaluated.
    pub mask: Option<Rle>,
}

/// An error, with indices into the detections and the objects of [`Annotations`].
pub(super) struct IndexedError {
    pub error_type: ErrorType,
    pub detection_index: Option<usize>,
    object_index: Option<usize>,
    image_index: usize,
    iou: f64,
}

/// Returns every error in `evaluation`, which must have no ignored regions, in image order.
pub(super) fn list_errors(evaluation: &COCOeval, matches: &AnnotationIndex) -> Vec<IndexedError> {
    let list_image_errors = |&image_id: &u64| {
        let image_index = to_index(image_id);
        let objects = list_annotations(evaluation.coco_gt(), image_id);
        let mut false_positives = list_annotations(evaluation.coco_dt(), image_id);
        false_positives
            .retain(|detection| matches.dt_status.get(&detection.id) == Some(&DtStatus::Fp));
        let ious = compute_ious(evaluation, &false_positives, &objects);
        let mut missed: Vec<_> = objects.iter().map(|object| object.id).collect();
        missed.retain(|id| matches.gt_status.get(id) == Some(&GtStatus::Fn));

        let mut errors = Vec::new();
        for (row, detection) in false_positives.iter().enumerate() {
            let ious = &ious[row * objects.len()..][..objects.len()];
            let (error_type, (object_id, iou)) = classify_false_positive(detection, &objects, ious);
            if matches!(error_type, ErrorType::Classification | ErrorType::Localization) {
                missed.retain(|&id| Some(id) != object_id);
            }
            let (detection_index, object_index) =
                (Some(to_index(detection.id)), object_id.map(to_index));
            errors.push(IndexedError {
                error_type,
                detection_index,
                object_index,
                image_index,
                iou,
            });
        }
        errors.extend(missed.into_iter().map(|id| IndexedError {
            error_type: ErrorType::Missed,
            detection_index: None,
            object_index: Some(to_index(id)),
            image_index,
            iou: 0.0,
        }));
        errors
    };
    evaluation.params.img_ids.par_iter().flat_map_iter(list_image_errors).collect()
}

fn list_annotations(coco: &COCO, image_id: u64) -> Vec<&Annotation> {
    coco.get_ann_ids_for_img(image_id).iter().filter_map(|&id| coco.get_ann(id)).collect()
}

/// Returns the IoUs of the boxes or the masks, `[detections, objects]` in row-major order.
fn compute_ious(
    evaluation: &COCOeval,
    detections: &[&Annotation],
    objects: &[&Annotation],
) -> Vec<f64> {
    let is_crowd = vec![false; objects.len()];
    if evaluation.params.iou_type == IouType::Segm {
        let [detections, objects]: [Vec<_>; 2] = [detections, objects].map(|annotations| {
            let coco = evaluation.coco_gt();
            annotations.iter().filter_map(|annotation| coco.ann_to_rle(annotation)).collect()
        });
        mask_iou_flat(&detections, &objects, &is_crowd)
    } else {
        let [detections, objects]: [Vec<_>; 2] = [detections, objects].map(|annotations| {
            annotations.iter().filter_map(|annotation| annotation.bbox).collect()
        });
        bbox_iou_flat(&detections, &objects, &is_crowd)
    }
}

/// Returns the type of the false positive `detection`, and the id and the IoU of the object that
/// determines it. `ious` has the detection's IoU with each of `objects`.
fn classify_false_positive(
    detection: &Annotation,
    objects: &[&Annotation],
    ious: &[f64],
) -> (ErrorType, (Option<u64>, f64)) {
    let (mut same_class, mut other_class) = ((None, 0.0), (None, 0.0));
    for (object, &iou) in objects.iter().zip(ious) {
        let is_same_class = object.category_id == detection.category_id;
        let best = if is_same_class { &mut same_class } else { &mut other_class };
        if iou > best.1 {
            *best = (Some(object.id), iou);
        }
    }
    if (BACKGROUND_IOU..=MATCH_IOU).contains(&same_class.1) {
        (ErrorType::Localization, same_class)
    } else if other_class.1 >= MATCH_IOU {
        (ErrorType::Classification, other_class)
    } else if same_class.1 > MATCH_IOU {
        (ErrorType::Duplicate, same_class)
    } else if other_class.1 <= BACKGROUND_IOU {
        (ErrorType::Background, (None, 0.0))
    } else {
        (ErrorType::Both, other_class)
    }
}

/// Returns the most severe `errors` of each type, which must be in image order. It omits each
/// detection whose entry in `is_ignored` is true.
pub(super) fn select_examples(
    annotations: &Annotations,
    errors: &[IndexedError],
    is_ignored: &[bool],
) -> Vec<ErrorExample> {
    let get_severity = |error: &IndexedError| {
        let score = error.detection_index.map(|index| annotations.detections[index].1.score);
        score.or_else(|| annotations.objects[error.object_index?].area).unwrap_or(0.0)
    };
    let most_severe_first =
        |a: &&IndexedError, b: &&IndexedError| get_severity(b).total_cmp(&get_severity(a));
    let select_type = |error_type| {
        let is_candidate = |error: &&IndexedError| {
            error.error_type == error_type
                && error.detection_index.is_none_or(|index| !is_ignored[index])
        };
        let mut candidates: Vec<_> = errors
            .chunk_by(|a, b| a.image_index == b.image_index)
            .filter_map(|errors| errors.iter().filter(is_candidate).min_by(most_severe_first))
            .collect();
        candidates.sort_by(most_severe_first);
        candidates.into_iter().take(EXAMPLES_PER_TYPE)
    };
    let create_example = |error: &IndexedError| ErrorExample {
        error_type: error.error_type,
        image_index: error.image_index,
        detection: error.detection_index.map(|index| {
            let region = create_region(annotations, &annotations.convert_detection(index));
            (region, annotations.detections[index].1.score)
        }),
        object: error
            .object_index
            .map(|index| create_region(annotations, &annotations.objects[index])),
        iou: error.iou,
    };
    ErrorType::ALL.into_iter().flat_map(select_type).map(create_example).collect()
}

fn create_region(annotations: &Annotations, annotation: &Annotation) -> Region {
    let size = annotations.image_sizes[to_index(annotation.image_id)];
    let mask = match &annotation.segmentation {
        Some(Segmentation::UncompressedRle { counts, .. }) => {
            Some(Rle { size, runs: counts.clone() })
        }
        _ => None,
    };
    let bbox = Corners::from_xywh(annotation.bbox.unwrap_or_default().map(|value| value as f32));
    let bbox = mask.as_ref().map_or(bbox, Rle::compute_bounding_box);
    Region { class: to_index(annotation.category_id), bbox, mask }
}

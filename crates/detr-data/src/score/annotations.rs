//! A split's objects and detections as `hotcoco`'s annotations, and their evaluation.

use super::Found;
use crate::dataset::{Dataset, Object, Record};
use crate::error::{Error, Result};
use detr_core::{Category, Rle, Size};
use hotcoco::{Annotation, COCO, COCOeval, IouType, Segmentation};
use rayon::prelude::*;
use std::collections::BTreeSet;

/// The upper end of COCO's area ranges, in pixels.
const MAX_AREA: f64 = 1e10;

/// The objects and the detections of the thing classes. Each id of an image, a category, an object
/// or a detection is its index plus 1, because the data's own ids may be strings or negative.
pub struct Annotations<'a> {
    /// The ground truth, in image order.
    pub objects: Vec<Annotation>,
    /// The detections in image order, each with its image index.
    pub detections: Vec<(usize, &'a Found)>,
    pub iou_type: IouType,
    pub image_sizes: Vec<Size>,
    class_count: usize,
    area_thresholds: [f64; 2],
    max_detections: usize,
}

impl<'a> Annotations<'a> {
    /// Validates and converts `detections`, which has one list for each image of `dataset`. Only the
    /// top `max_detections` by score are evaluated, per class and image.
    pub fn collect(
        dataset: &dyn Dataset,
        detections: &'a [Vec<Found>],
        max_detections: usize,
        iou_type: IouType,
    ) -> Result<Self> {
        if detections.len() != dataset.len() {
            return Err(Error::Invalid(format!(
                "`detections` must have one list for each of {} images, got {}",
                dataset.len(),
                detections.len()
            )));
        } else if max_detections <= 10 {
            return Err(Error::Invalid(format!(
                "`max_detections` must be above 10, got {max_detections}"
            )));
        }
        let (categories, use_masks) = (dataset.categories(), iou_type == IouType::Segm);
        let is_thing = |class| categories.get(class).is_some_and(|class: &Category| class.is_thing);
        let images = detections.par_iter().enumerate().map(|(index, detections)| {
            let record = dataset.record(index);
            for detection in detections.iter().filter(|detection| is_thing(detection.class)) {
                check_detection(detection, &record, use_masks)?;
            }
            Ok((record.size, convert_objects(dataset, index, &record, detections, use_masks)?))
        });
        let (image_sizes, objects): (Vec<_>, Vec<_>) = images.collect::<Result<_>>()?;
        let objects = objects.into_iter().flatten();
        let objects = objects.filter(|object| is_thing(to_index(object.category_id)));
        let is_scored = |detection: &Found| {
            is_thing(detection.class)
                && if use_masks { detection.mask.is_some() } else { detection.bbox.is_some() }
        };
        let detections = detections.iter().enumerate().flat_map(|(index, detections)| {
            detections.iter().map(move |detection| (index, detection))
        });
        Ok(Self {
            objects: (1..).zip(objects).map(|(id, object)| Annotation { id, ..object }).collect(),
            detections: detections.filter(|(_, detection)| is_scored(detection)).collect(),
            iou_type,
            image_sizes,
            class_count: categories.len(),
            area_thresholds: dataset.area_thresholds(),
            max_detections,
        })
    }

    /// Matches each class at all IoU thresholds and area ranges, and calls `extract` with its
    /// evaluation. The result is `None` for stuff, and for a class without objects.
    ///
    /// Evaluating the classes separately bounds the memory of `hotcoco`'s match records.
    pub fn map_class_evaluations<T: Send>(
        &self,
        extract: impl Fn(COCOeval) -> T + Sync,
    ) -> Result<Vec<Option<T>>> {
        let mut classes = vec![(Vec::new(), Vec::new()); self.class_count];
        for object in &self.objects {
            classes[to_index(object.category_id)].0.push(object);
        }
        for (index, (_, detection)) in self.detections.iter().enumerate() {
            classes[detection.class].1.push(index);
        }
        let evaluate_class = |(objects, detection_indices): (Vec<&Annotation>, Vec<usize>)| {
            if objects.is_empty() {
                return Ok(None);
            }
            let mut evaluation = self.create_evaluation(
                objects.into_iter().cloned().collect(),
                detection_indices.into_iter().map(|index| self.convert_detection(index)).collect(),
            );
            evaluation.evaluate().map_err(Error::invalid)?;
            Ok(Some(extract(evaluation)))
        };
        classes.into_par_iter().with_max_len(1).map(evaluate_class).collect()
    }

    /// Returns an evaluation of a subset of the annotations, with COCO's parameters. It has not run.
    pub fn create_evaluation(
        &self,
        objects: Vec<Annotation>,
        detections: Vec<Annotation>,
    ) -> COCOeval {
        let collect_ids = |get_id: fn(&Annotation) -> u64| -> BTreeSet<_> {
            objects.iter().chain(&detections).map(get_id).collect()
        };
        let image_ids = collect_ids(|annotation| annotation.image_id);
        let category_ids = collect_ids(|annotation| annotation.category_id);
        let create_image = |&id: &u64| {
            let Size { width, height } = self.image_sizes[to_index(id)];
            hotcoco::Image { id, width: width as u32, height: height as u32, ..Default::default() }
        };
        let create_category =
            |&id: &u64| hotcoco::Category { id, name: id.to_string(), ..Default::default() };
        let create_coco = |annotations| {
            COCO::from_dataset(hotcoco::Dataset {
                images: image_ids.iter().map(create_image).collect(),
                categories: category_ids.iter().map(create_category).collect(),
                annotations,
                ..Default::default()
            })
        };
        let mut evaluation =
            COCOeval::new(create_coco(objects), create_coco(detections), self.iou_type);
        let [min_medium, min_large] = self.area_thresholds;
        let area_ranges =
            [[0.0, MAX_AREA], [0.0, min_medium], [min_medium, min_large], [min_large, MAX_AREA]];
        for (area, range) in evaluation.params.area_ranges.iter_mut().zip(area_ranges) {
            area.range = range;
        }
        evaluation.params.max_dets = vec![1, 10, self.max_detections];
        evaluation
    }

    /// Returns the annotation of `self.detections[index]`.
    pub fn convert_detection(&self, index: usize) -> Annotation {
        let (image_index, Found { class, score, bbox, mask }) = self.detections[index];
        let use_masks = self.iou_type == IouType::Segm;
        let mask = mask.as_ref().filter(|_| use_masks);
        // pycocotools takes the area of a detection from its box, if it has one.
        let box_area = bbox.map(|[_, _, width, height]| width * height);
        Annotation {
            id: index as u64 + 1,
            bbox: bbox.filter(|_| !use_masks),
            area: box_area.or(mask.map(|mask| mask.area() as f64)),
            score: Some(*score),
            segmentation: mask.map(convert_rle),
            ..create_annotation(image_index, *class)
        }
    }
}

/// Returns the index of the image, class, object or detection with this `id`.
pub fn to_index(id: u64) -> usize {
    id as usize - 1
}

/// Whether `object` is an ignored region, such as a crowd or a difficult object.
pub fn is_ignored_region(object: &Annotation) -> bool {
    object.iscrowd || object.area.is_some_and(|area| !(0.0..=MAX_AREA).contains(&area))
}

/// Checks that the score is finite and, with `use_masks`, that the mask has the size of the image.
fn check_detection(detection: &Found, record: &Record, use_masks: bool) -> Result<()> {
    let (name, score) = (&record.name, detection.score);
    if !score.is_finite() {
        return Err(Error::Invalid(format!(
            "{name}: the `score` of a detection must be finite, got {score}"
        )));
    }
    match &detection.mask {
        Some(mask) if use_masks && mask.size != record.size => Err(Error::Invalid(format!(
            "{name}: size mismatch: the mask of a detection is {}, but the image is {}",
            mask.size, record.size
        ))),
        _ => Ok(()),
    }
}

fn create_annotation(image_index: usize, class: usize) -> Annotation {
    let (image_id, category_id) = (image_index as u64 + 1, class as u64 + 1);
    Annotation { image_id, category_id, ..Default::default() }
}

fn convert_rle(rle: &Rle) -> Segmentation {
    let size = [rle.size.height as u32, rle.size.width as u32];
    Segmentation::UncompressedRle { size, counts: rle.runs.clone() }
}

/// Returns the ground truth of image `index`.
fn convert_objects(
    dataset: &dyn Dataset,
    index: usize,
    record: &Record,
    detections: &[Found],
    use_masks: bool,
) -> Result<Vec<Annotation>> {
    let masks =
        if use_masks { dataset.load_masks(index)? } else { vec![None; record.objects.len()] };
    let objects = record.objects.iter().zip(masks).filter(|(object, _)| !object.is_placeholder());
    let objects = objects.flat_map(|(object, mask)| {
        let annotation = Annotation {
            bbox: Some(object.bbox),
            area: Some(object.area),
            // In mask AP, the box of an object without a segmentation is an ignored region.
            iscrowd: (object.is_crowd && !object.is_difficult()) || (use_masks && mask.is_none()),
            segmentation: mask
                .as_ref()
                .map(convert_rle)
                .or(use_masks.then_some(Segmentation::Rect(object.bbox))),
            ..create_annotation(index, object.class)
        };
        std::iter::repeat_n(annotation, count_copies(object, detections))
    });
    Ok(objects.collect())
}

/// Returns how often `object` is listed. `hotcoco` matches an annotation at most once, but Pascal
/// VOC ignores every detection that matches a difficult object, so each candidate gets a copy.
fn count_copies(object: &Object, detections: &[Found]) -> usize {
    /// Below the lowest IoU threshold by more than the rounding error of `f32`.
    const MIN_IOU: f32 = 0.49;
    if !object.is_difficult() {
        return 1;
    }
    let boxes = detections.iter().filter(|detection| detection.class == object.class);
    let boxes = boxes.filter_map(Found::get_corners);
    boxes.filter(|bbox| bbox.iou(&object.to_corners()) >= MIN_IOU).count()
}

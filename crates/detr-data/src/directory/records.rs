//! Validating a [`RawSplit`] and converting it to records. Omitted boxes and areas are derived.

use super::classes::Classes;
use super::locator::ImageLocator;
use crate::coco::{SegmentJson, panoptic};
use crate::dataset::{Object, Record, Segmentation, Task};
use crate::error::{Error, Result};
use crate::geometry::{self, are_normalized, describe_normalized};
use crate::image_io::{MAX_PIXEL_COUNT, read_image_size};
use crate::raw::{AnnotationKind, RawAnnotation, RawDataset, RawImage, RawSplit};
use detr_core::{Id, Segment, Size};
use rayon::prelude::*;
use std::collections::HashMap;
use std::path::Path;

/// Returns the records of `raw_split` sorted by id, and the name of each one's panoptic PNG.
/// Warnings are added to `raw_dataset`.
pub fn build_records(
    raw_split: RawSplit,
    classes: &Classes,
    locator: &ImageLocator,
    task: Task,
    raw_dataset: &mut RawDataset,
) -> Result<(Vec<Record>, Vec<Option<String>>)> {
    let RawSplit {
        path,
        mut images,
        annotations,
        map_names: map_names_by_id,
        rle_annotation_names,
        ..
    } = raw_split;
    let create_error = |reason: String| Error::file(&path, reason);
    if !annotations.is_empty() && !annotations.iter().any(RawAnnotation::has_geometry) {
        return Err(create_error("no annotation has a `bbox` or a `segmentation`".into()));
    }
    images.sort_by_cached_key(|image| image.id.to_canonical());
    let records = images.into_par_iter().map(|image| create_record(image, locator));
    let mut records = records.collect::<Result<Vec<_>, _>>().map_err(create_error)?;

    let mut record_index_by_id = HashMap::new();
    for (index, record) in records.iter().enumerate() {
        if record_index_by_id.insert(record.id.to_canonical(), index).is_some() {
            return Err(create_error(format!("two images have the id {}", record.id)));
        }
    }
    let find_index = |id: &Id| {
        let error =
            || create_error(format!("an annotation is for image {id}, which is not listed"));
        record_index_by_id.get(&id.to_canonical()).copied().ok_or_else(error)
    };
    let mut map_names = vec![None; records.len()];
    for (image_id, name) in map_names_by_id {
        if map_names[find_index(&image_id)?].replace(name).is_some() {
            return Err(create_error(format!("image {image_id} has two panoptic annotations")));
        }
    }
    if task == Task::Panoptic && map_names.iter().any(Option::is_some) {
        let unannotated = records.iter().zip(&map_names).filter(|(_, name)| name.is_none());
        let names = unannotated.map(|(record, _)| &record.name);
        raw_dataset.add_warning("images without a panoptic annotation are void", names);
    }

    // Lookups in a large table miss the cache, so they are batched and run in parallel.
    let indices: Vec<_> = annotations
        .par_iter()
        .map(|annotation| record_index_by_id.get(&annotation.image_id.to_canonical()).copied())
        .collect();
    let mut object_counts = vec![0; records.len()];
    indices.iter().flatten().for_each(|&index| object_counts[index] += 1);
    records
        .iter_mut()
        .zip(object_counts)
        .for_each(|(record, count)| record.objects.reserve_exact(count));
    let mut unclassified = Vec::new();
    for (annotation_index, (annotation, index)) in annotations.into_iter().zip(indices).enumerate()
    {
        let record = &mut records[index.map_or_else(|| find_index(&annotation.image_id), Ok)?];
        let (image_id, category_id) = (&record.id, &annotation.category_id);
        let Some(&class) = classes.index_by_id.get(&category_id.to_canonical()) else {
            if annotation.has_geometry() {
                return Err(create_error(format!(
                    "an object of image {image_id} has category {category_id}, which is not listed"
                )));
            }
            unclassified.push(record.name.clone());
            continue;
        };
        let RawAnnotation { bbox, area, kind, mut segmentation, .. } = annotation;
        if let Segmentation::Rle(rle) = &segmentation
            && rle.size != record.size
            && record.size.area() > 0
        {
            if task != Task::Boxes || bbox.is_none() {
                let (annotation_name, name) =
                    (&rle_annotation_names[&annotation_index], &record.name);
                return Err(create_error(format!(
                    "{annotation_name}: the RLE mask is {}, but image {image_id} ({name}) is {}",
                    rle.size, record.size
                )));
            }
            segmentation = Segmentation::None;
        }
        // Zeros mark an omitted box or area until `complete_objects` has derived it.
        let (bbox, area) = (bbox.unwrap_or_default(), area.unwrap_or_default());
        let mut object =
            Object { class, bbox, area, is_crowd: kind == AnnotationKind::Crowd, segmentation };
        if kind == AnnotationKind::Difficult {
            object.mark_difficult();
        }
        record.objects.push(object);
    }
    raw_dataset
        .add_warning("annotations without a box, a mask or a category are dropped", unclassified);

    let errors = records.par_iter_mut().zip(&map_names).map(|(record, map_name)| {
        check_units(record, task).map_err(create_error)?;
        if let Some(map_name) = map_name {
            complete_segments(record, &path, map_name, classes)?;
        }
        complete_objects(record).map_err(create_error)
    });
    errors.find_map_first(Result::err).map_or(Ok((records, map_names)), Err)
}

fn create_record(image: RawImage, locator: &ImageLocator) -> Result<Record, String> {
    let [width, height] =
        [image.width, image.height].map(|side| side.unwrap_or(0.0) as u32 as usize);
    let mut size = Size::new(width, height);
    if size.area() > MAX_PIXEL_COUNT {
        return Err(format!(
            "{} has {size} pixels; the limit is {MAX_PIXEL_COUNT}",
            image.file_name
        ));
    } else if size.area() == 0 {
        // A missing image is reported when the images are needed.
        let path = locator.find_image(&image.file_name);
        size = path.and_then(|path| read_image_size(&path).ok()).unwrap_or_default();
    }
    Ok(Record { id: image.id, name: image.file_name, size, objects: Vec::new() })
}

/// Rejects boxes and polygons in fractions of the image size. Such polygons are only discarded if
/// `task` does not need them and their objects have boxes.
fn check_units(record: &mut Record, task: Task) -> Result<(), String> {
    let Record { id, name, objects, .. } = record;
    let describe = |shapes: &str| describe_normalized(&format!("{shapes} of image {id} ({name})"));
    if are_normalized(objects.iter().flat_map(|object| object.bbox)) {
        return Err(describe("boxes"));
    }
    let polygons = objects.iter().flat_map(|object| match &object.segmentation {
        Segmentation::Polygons(polygons) => &polygons[..],
        _ => &[],
    });
    if are_normalized(polygons.flatten().copied()) {
        if task != Task::Boxes || objects.iter().any(|object| object.bbox == [0.0; 4]) {
            return Err(describe("polygons"));
        }
        objects.iter_mut().for_each(|object| object.segmentation = Segmentation::None);
    }
    Ok(())
}

/// Returns the panoptic segments among the objects of `record`.
pub fn list_segments(record: &Record) -> Vec<Segment> {
    let to_segment = |object: &Object| match object.segmentation {
        Segmentation::Segment(id) => {
            Some(Segment { id, class: object.class, is_crowd: object.is_crowd })
        }
        _ => None,
    };
    record.objects.iter().filter_map(to_segment).collect()
}

/// Checks the segment ids of `record`, and derives any omitted box or area from its PNG.
fn complete_segments(
    record: &mut Record,
    json_path: &Path,
    map_name: &str,
    classes: &Classes,
) -> Result<()> {
    let segments = list_segments(record);
    if record.objects.iter().all(|object| object.bbox != [0.0; 4] && object.area > 0.0) {
        return panoptic::check_segment_ids(json_path, record, &segments);
    }
    let map = panoptic::read_map(json_path, map_name, record, segments)?;
    let objects = record.objects.iter_mut();
    let objects = objects.filter(|object| matches!(object.segmentation, Segmentation::Segment(_)));
    for (object, measured) in objects.zip(SegmentJson::from_map(&map, &classes.categories)) {
        if object.bbox == [0.0; 4] {
            object.bbox = measured.bbox.map(|value| value as f64);
        }
        if object.area == 0.0 {
            object.area = measured.area as f64;
        }
    }
    Ok(())
}

/// Derives each omitted box from the object's mask, and each omitted area from the mask or the box.
fn complete_objects(record: &mut Record) -> Result<(), String> {
    for object in &mut record.objects {
        if object.bbox == [0.0; 4] {
            object.bbox = match &object.segmentation {
                Segmentation::Polygons(polygons) => geometry::enclose_polygons(polygons),
                Segmentation::Rle(rle) => rle.compute_bounding_box().to_xywh().map(f64::from),
                _ => object.bbox,
            };
        }
        if object.bbox == [0.0; 4] && !matches!(object.segmentation, Segmentation::Segment(_)) {
            object.segmentation = Segmentation::None;
        }
        if object.area == 0.0 {
            let pixel_count = match &object.segmentation {
                Segmentation::Polygons(polygons) if record.size.area() > 0 => {
                    geometry::rasterize_polygons(polygons, record.size)?.area()
                }
                Segmentation::Rle(rle) => rle.area(),
                _ => 0,
            };
            let [.., width, height] = object.bbox;
            object.area = if pixel_count > 0 { pixel_count as f64 } else { width * height };
        }
    }
    Ok(())
}

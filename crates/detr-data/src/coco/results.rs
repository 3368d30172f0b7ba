//! COCO's result files: a list of detections, or panoptic annotations with their PNGs.

use super::image_ids::{IdIndex, get_file_stem};
use super::json::{SegmentInfo, deserialize_optional_box};
use super::panoptic;
use super::segmentation::{ParsedSegmentation, RleJson, SegmentationField};
use crate::dataset::{Dataset, Object, Record, Segmentation, Task};
use crate::error::{Error, Result};
use crate::files::{self, is_json_array, read_json};
use crate::geometry;
use crate::number::Number;
use crate::score::Found;
use detr_core::{Id, Segment, SegmentMap, format_truncated_list};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// A parsed result file, whose ids are not yet resolved against a data set.
pub struct Results {
    path: PathBuf,
    entries: Vec<DetectionEntry>,
    /// The panoptic predictions, and the index of each by its image id.
    maps: Option<(Vec<PanopticEntry>, IdIndex)>,
}

#[derive(Deserialize)]
struct DetectionEntry {
    image_id: Id,
    category_id: Id,
    score: Number,
    #[serde(default, deserialize_with = "deserialize_optional_box")]
    bbox: Option<[f64; 4]>,
    segmentation: Option<ParsedSegmentation>,
}

#[derive(Deserialize)]
struct PanopticEntry {
    image_id: Id,
    file_name: String,
    segments_info: Vec<SegmentInfo>,
}

/// Reads a list of detections, or a panoptic result file.
pub fn read_results(path: &Path) -> Result<Results> {
    #[derive(Deserialize)]
    #[serde(expecting = "a list of detections, or panoptic `annotations`")]
    struct PanopticFile {
        annotations: Vec<PanopticEntry>,
    }
    if is_json_array(path)? {
        return Ok(Results { path: path.into(), entries: read_json(path)?, maps: None });
    }
    let maps = read_json::<PanopticFile>(path)?.annotations;
    let indices = IdIndex::new(maps.iter().map(|map| map.image_id.clone()));
    Ok(Results { path: path.into(), entries: Vec::new(), maps: Some((maps, indices)) })
}

impl Results {
    /// Returns the task whose annotations are needed to score these results.
    pub fn get_task(&self) -> Task {
        let has_mask =
            |entry: &DetectionEntry| matches!(entry.segmentation, Some(ParsedSegmentation::Rle(_)));
        match self.maps {
            Some(_) => Task::Panoptic,
            None if self.entries.iter().any(has_mask) => Task::Instances,
            None => Task::Boxes,
        }
    }

    /// Returns a warning that counts the detections whose category `dataset` lacks, if there are
    /// any.
    pub fn describe_unknown_categories(&self, dataset: &dyn Dataset) -> Option<String> {
        let classes = index_classes_by_id(dataset);
        let ids = self.entries.iter().map(|entry| entry.category_id.to_canonical());
        let unknown: Vec<_> = ids.filter(|id| !classes.contains_key(id)).collect();
        let known = dataset
            .categories()
            .iter()
            .map(|category| format!("{} ({})", category.id, category.name));
        (!unknown.is_empty()).then(|| {
            format!(
                "{} of {} detections cannot be scored: their `category_id` is {}, but the data has {}",
                unknown.len(),
                self.entries.len(),
                format_truncated_list(BTreeSet::from_iter(&unknown), 10),
                format_truncated_list(known, 10)
            )
        })
    }

    /// Returns the detections of each image of `dataset`. Those of an unknown category are skipped,
    /// as in pycocotools, and counted by [`Results::describe_unknown_categories`]. Fails if all
    /// detections have an unknown category.
    pub fn into_detections(self, dataset: &dyn Dataset) -> Result<Vec<Vec<Found>>> {
        let classes = index_classes_by_id(dataset);
        if self.entries.iter().all(|entry| !classes.contains_key(&entry.category_id.to_canonical()))
            && let Some(reason) = self.describe_unknown_categories(dataset)
        {
            return Err(Error::file(&self.path, reason));
        }
        if geometry::are_normalized(self.entries.iter().filter_map(|entry| entry.bbox).flatten()) {
            return Err(Error::file(&self.path, geometry::describe_normalized("`bbox` values")));
        }
        let iter_records = || (0..dataset.len()).map(|index| dataset.record(index));
        // YOLO's boxes are scaled to zero if the image size cannot be read; `verify` reports the
        // cause.
        let lacks_boxes = |record: &Record| {
            record.size.area() == 0 && record.objects.iter().any(Object::is_placeholder)
        };
        if iter_records().any(|record| lacks_boxes(&record)) {
            dataset.verify()?;
        }
        let (by_id, by_name) =
            (IdIndex::new(iter_records().map(|record| record.id.clone())), OnceLock::new());
        let find_image = |id: &Id| {
            by_id.find_index(id).or_else(|| {
                let iter_names = || iter_records().map(|record| get_file_stem(&record.name));
                let name =
                    Some(id).filter(|id| matches!(id.to_canonical(), Id::Text(_)))?.to_string();
                let by_name = by_name.get_or_init(|| IdIndex::new(iter_names()));
                by_name.find_index(&get_file_stem(&name))
            })
        };
        let mut detections = vec![Vec::new(); dataset.len()];
        for (
            detection_index,
            DetectionEntry { image_id, category_id, score: Number(score), bbox, segmentation },
        ) in self.entries.into_iter().enumerate()
        {
            let create_error = |reason: String| {
                Error::file(&self.path, format!("detection {detection_index}: {reason}"))
            };
            let Some(image_index) = find_image(&image_id) else {
                return Err(create_error(format!(
                    "image {image_id} is not in the split that is scored; select another with `--split`"
                )));
            };
            let rle = segmentation
                .filter(|segmentation| matches!(segmentation, ParsedSegmentation::Rle(_)));
            let mask = match rle
                .map(|rle| rle.into_segmentation(bbox))
                .transpose()
                .map_err(create_error)?
            {
                Some(Segmentation::Rle(rle)) => Some(rle),
                _ if bbox.is_none() => {
                    return Err(create_error(
                        "has no `bbox` and no run-length `segmentation`".into(),
                    ));
                }
                _ => None,
            };
            if let Some(&class) = classes.get(&category_id.to_canonical()) {
                detections[image_index].push(Found { class, score, bbox, mask });
            }
        }
        Ok(detections)
    }

    /// Reads the predicted panoptic map of image `index` of `dataset`.
    pub fn read_segment_map(&self, dataset: &dyn Dataset, index: usize) -> Result<SegmentMap> {
        let (record, classes) = (dataset.record(index), index_classes_by_id(dataset));
        let id = &record.id;
        let create_error = |reason: String| Error::file(&self.path, format!("image {id} {reason}"));
        let entry = self
            .maps
            .as_ref()
            .and_then(|(maps, indices)| maps.get(indices.find_index(id)?))
            .ok_or_else(|| create_error("must have exactly one prediction".into()))?;
        let to_segment = |info: &SegmentInfo| match classes.get(&info.category_id.to_canonical()) {
            Some(&class) => Ok(Segment { id: info.id, class, is_crowd: false }),
            None => Err(create_error(format!(
                "has a segment of the unknown category {}",
                info.category_id
            ))),
        };
        panoptic::read_map(
            &self.path,
            &entry.file_name,
            &record,
            entry.segments_info.iter().map(to_segment).collect::<Result<_>>()?,
        )
    }
}

fn index_classes_by_id(dataset: &dyn Dataset) -> HashMap<Id, usize> {
    dataset
        .categories()
        .iter()
        .enumerate()
        .map(|(class, category)| (category.id.to_canonical(), class))
        .collect()
}

/// Writes a result file. `detections` has one list for each image of `dataset`.
pub fn write_results(path: &Path, dataset: &dyn Dataset, detections: &[Vec<Found>]) -> Result<()> {
    #[derive(Serialize)]
    struct OutputEntry<'a> {
        image_id: Id,
        category_id: &'a Id,
        score: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        bbox: Option<[f64; 4]>,
        #[serde(skip_serializing_if = "Option::is_none")]
        segmentation: Option<RleJson>,
    }
    let mut entries = Vec::new();
    for (index, detections) in detections.iter().enumerate() {
        let record = dataset.record(index);
        entries.extend(detections.iter().map(|detection| OutputEntry {
            image_id: record.id.clone(),
            category_id: &dataset.categories()[detection.class].id,
            score: detection.score,
            bbox: detection.bbox,
            segmentation: detection.mask.as_ref().map(RleJson::from),
        }));
    }
    files::write(path, serde_json::to_vec(&entries).map_err(Error::invalid)?)
}

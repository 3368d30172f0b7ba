//! Parsing annotation files, with the deviations from the format that labelling tools make.

use super::segmentation::{ParsedSegmentation, SegmentationField, SkippedSegmentation};
use crate::dataset::{Segmentation, Task};
use crate::error::{Error, Result};
use crate::files::{is_json_array, read_json};
use crate::geometry;
use crate::number::{Flag, Number, deserialize_index, deserialize_optional_number};
use crate::raw::{AnnotationKind, RawAnnotation, RawCategory, RawImage, RawSplit};
use detr_core::Id;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::marker::PhantomData;
use std::path::Path;

#[derive(Deserialize)]
#[serde(bound = "S: SegmentationField")]
struct AnnotationFile<S> {
    images: Option<Vec<RawImage>>,
    categories: Option<Vec<RawCategory>>,
    annotations: Option<Annotations<S>>,
}

/// The `annotations` array. Each element is converted as it is parsed, so that millions are never
/// in memory in both forms.
#[derive(Default)]
struct Annotations<S> {
    raw_split: RawSplit,
    /// The first error. It is reported once the rest of the file has proved to be in COCO's format.
    error: Option<String>,
    /// Whether the box or the area of some object depends on its `segmentation`.
    needs_segmentation: bool,
    segmentation_type: PhantomData<S>,
}

impl<'de, S: SegmentationField> Deserialize<'de> for Annotations<S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, S: SegmentationField> Visitor<'de> for Annotations<S> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list of `annotations`")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        for index in 0usize.. {
            let Some(mut annotation) = list.next_element::<AnnotationJson<S>>()? else { break };
            let id = annotation.id.take();
            let describe = || match &id {
                Some(id) => format!("annotations[{index}] (id {id})"),
                None => format!("annotations[{index}]"),
            };
            if self.error.is_none() {
                let result = self.add_annotation(annotation, describe);
                self.error = result.err().map(|reason| format!("{}: {reason}", describe()));
            }
        }
        Ok(self)
    }
}

/// An object, or all panoptic segments of an image. `S` parses or skips the `segmentation`.
#[derive(Deserialize)]
struct AnnotationJson<S> {
    /// Used only in messages.
    id: Option<Value>,
    image_id: Id,
    category_id: Option<Id>,
    #[serde(default, deserialize_with = "deserialize_optional_box")]
    bbox: Option<[f64; 4]>,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    area: Option<f64>,
    iscrowd: Option<Flag>,
    segmentation: Option<S>,
    /// CVAT stores a rectangle unrotated, with its `rotation` in degrees here.
    attributes: Option<Value>,
    file_name: Option<String>,
    segments_info: Option<Vec<SegmentInfo>>,
}

#[derive(Deserialize)]
pub struct SegmentInfo {
    #[serde(deserialize_with = "deserialize_index")]
    pub id: u32,
    pub category_id: Id,
    #[serde(default, deserialize_with = "deserialize_optional_box")]
    bbox: Option<[f64; 4]>,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    area: Option<f64>,
    iscrowd: Option<Flag>,
}

/// Deserialises four numbers, where `[]` and `null` mean that there is no box.
pub fn deserialize_optional_box<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<[f64; 4]>, D::Error> {
    match Option::<Vec<Number>>::deserialize(deserializer)?.as_deref() {
        None | Some([]) => Ok(None),
        Some(&[x, y, width, height]) => {
            Ok(Some(geometry::normalize_box([x.0, y.0, width.0, height.0])))
        }
        Some(other) => Err(serde::de::Error::invalid_length(other.len(), &"a `bbox` of 4 numbers")),
    }
}

/// Reads an annotation file, or returns `None` if it is JSON of another format.
pub fn read_annotations(path: &Path, task: Task) -> Result<Option<RawSplit>> {
    if is_json_array(path)? {
        return Ok(None);
    }
    // Segmentations are most of a file, so `Task::Boxes` parses them only to derive a box or an
    // area.
    if task == Task::Boxes {
        let file = parse_file::<SkippedSegmentation>(path)?;
        if file.as_ref().is_none_or(|file| !file.needs_segmentation) {
            return Ok(file.map(|file| file.raw_split));
        }
    }
    let file = parse_file::<ParsedSegmentation>(path)?.map(|file| file.raw_split);
    if task == Task::Panoptic
        && file
            .as_ref()
            .is_some_and(|file| file.map_names.is_empty() && !file.annotations.is_empty())
    {
        return Err(Error::file(
            path,
            "has no `segments_info`, which the panoptic task needs; for object masks use the recipe `instance`",
        ));
    }
    Ok(file)
}

fn parse_file<S: SegmentationField>(path: &Path) -> Result<Option<Annotations<S>>> {
    let AnnotationFile::<S> { images, categories, annotations } = read_json(path)?;
    let (images, categories) = match (images, categories) {
        (Some(images), Some(categories)) => (images, categories),
        (Some(_), None) if annotations.is_some() => {
            return Err(Error::file(path, "has no `categories`"));
        }
        (None, Some(_)) if annotations.is_some() => {
            return Err(Error::file(path, "has no `images`"));
        }
        _ => return Ok(None),
    };
    let mut file = annotations.unwrap_or_default();
    if let Some(error) = file.error {
        return Err(Error::file(path, error));
    }
    file.raw_split = RawSplit { path: path.into(), images, categories, ..file.raw_split };
    Ok(Some(file))
}

impl<S: SegmentationField> Annotations<S> {
    /// Adds the objects of `annotation`. `describe` returns its name for messages.
    fn add_annotation(
        &mut self,
        annotation: AnnotationJson<S>,
        describe: impl Fn() -> String,
    ) -> Result<(), String> {
        let AnnotationJson { image_id, bbox, area, iscrowd, attributes, .. } = annotation;
        let raw_split = &mut self.raw_split;
        let create_object =
            |image_id, category_id, bbox: Option<_>, area: Option<f64>, iscrowd| RawAnnotation {
                image_id,
                category_id,
                bbox: bbox.filter(|&bbox| bbox != [0.0; 4]),
                area: area.filter(|&area| area > 0.0),
                kind: if let Some(Flag(true)) = iscrowd {
                    AnnotationKind::Crowd
                } else {
                    AnnotationKind::Object
                },
                segmentation: Segmentation::None,
            };
        if let Some(segments) = annotation.segments_info {
            raw_split
                .map_names
                .push((image_id.clone(), annotation.file_name.ok_or("`file_name` is missing")?));
            for SegmentInfo { id, category_id, bbox, area, iscrowd } in segments {
                let object = create_object(image_id.clone(), category_id, bbox, area, iscrowd);
                raw_split
                    .annotations
                    .push(RawAnnotation { segmentation: Segmentation::Segment(id), ..object });
            }
            return Ok(());
        }
        let segmentation = annotation.segmentation.filter(|field| !field.is_empty());
        let category_id = match annotation.category_id {
            Some(id) => id,
            None if bbox.is_none() && segmentation.is_none() => Id::Text(String::new()),
            None => return Err("`category_id` is missing".into()),
        };
        let mut object = create_object(image_id, category_id, bbox, area, iscrowd);
        let rotation =
            attributes.and_then(|fields| Number::deserialize(fields.get("rotation")?).ok());
        let rotation = rotation.filter(|degrees| degrees.0 != 0.0);
        if let Some(segmentation) = segmentation {
            self.needs_segmentation |=
                object.bbox.is_none() || object.area.is_none() || rotation.is_some();
            object.segmentation = segmentation.into_segmentation(object.bbox)?;
        } else if let Some(Number(degrees)) = rotation {
            object.bbox = object.bbox.map(|bbox| geometry::enclose_rotated_box(bbox, degrees));
        }
        if matches!(object.segmentation, Segmentation::Rle(_)) {
            raw_split.rle_annotation_names.insert(raw_split.annotations.len(), describe());
        }
        raw_split.annotations.push(object);
        Ok(())
    }
}

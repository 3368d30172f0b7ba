//! The common output of the readers of all annotation formats, before validation.

use crate::dataset::Segmentation;
use crate::names::normalize_name;
use crate::number::{Flag, deserialize_optional_number};
use detr_core::{Id, format_truncated_list};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;

/// The splits of a data set as a reader returns them.
#[derive(Default)]
pub struct RawDataset {
    /// Each split, with its name.
    pub splits: Vec<(String, RawSplit)>,
    /// Warnings on skipped or suspect data.
    pub warnings: Vec<String>,
}

impl RawDataset {
    /// Adds `message` with the count and the first few of `items`, unless there are none.
    pub fn add_warning<T: Display>(&mut self, message: &str, items: impl IntoIterator<Item = T>) {
        let items: Vec<_> = items.into_iter().collect();
        if !items.is_empty() {
            self.warnings.push(format!(
                "{message} ({}): {}",
                items.len(),
                format_truncated_list(items, 5)
            ));
        }
    }
}

/// The annotations of one split, in the structure of a COCO file.
#[derive(Default)]
pub struct RawSplit {
    /// The annotation file, or the directory of label files, for messages.
    pub path: PathBuf,
    /// The directory that file names are relative to, if the reader has already resolved them.
    pub image_root: Option<PathBuf>,
    pub images: Vec<RawImage>,
    pub categories: Vec<RawCategory>,
    pub annotations: Vec<RawAnnotation>,
    /// For a panoptic file, each image id with the file name of its PNG.
    pub map_names: Vec<(Id, String)>,
    /// The name in messages of each annotation that has an RLE mask, by its index in `annotations`.
    pub rle_annotation_names: HashMap<usize, String>,
}

/// An entry of COCO's `images`.
#[derive(Deserialize)]
pub struct RawImage {
    pub id: Id,
    pub file_name: String,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    pub width: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    pub height: Option<f64>,
}

/// An entry of COCO's `categories`.
#[derive(Clone, Deserialize)]
pub struct RawCategory {
    pub id: Id,
    #[serde(deserialize_with = "deserialize_name")]
    pub name: String,
    pub supercategory: Option<String>,
    pub isthing: Option<Flag>,
}

impl RawCategory {
    pub fn new(id: usize, name: &str) -> Self {
        Self { id: id.into(), name: normalize_name(name), supercategory: None, isthing: None }
    }
}

/// The annotation of one object.
pub struct RawAnnotation {
    pub image_id: Id,
    pub category_id: Id,
    /// `[left, top, width, height]`, in pixels.
    pub bbox: Option<[f64; 4]>,
    pub area: Option<f64>,
    pub kind: AnnotationKind,
    pub segmentation: Segmentation,
}

/// How scoring treats an annotation.
#[derive(Clone, Copy, PartialEq)]
pub enum AnnotationKind {
    Object,
    Crowd,
    Difficult,
}

impl RawAnnotation {
    /// Whether it has a box or a mask, and so is not a placeholder.
    pub fn has_geometry(&self) -> bool {
        self.bbox.is_some() || self.segmentation != Segmentation::None
    }
}

/// Deserialises a class name, which may be written as a number.
pub fn deserialize_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(name) => Ok(normalize_name(&name)),
        Value::Number(number) => Ok(number.to_string()),
        other => Err(serde::de::Error::custom(format!("expected a class name, got {other}"))),
    }
}

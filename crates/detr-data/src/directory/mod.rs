//! Data sets on disk. Each format is read into a [`RawDataset`], which common code then validates.

mod classes;
mod file_tree;
mod labelme;
mod locator;
mod overlap;
mod records;
mod sidecar;
mod split;
mod unsupported;
mod voc;
mod yolo;

use crate::coco;
use crate::config::DatasetConfig;
use crate::dataset::Task;
use crate::error::{Error, Result};
use crate::files::has_extension;
use crate::raw::RawDataset;
use crate::splits::{Split, Splits};
use file_tree::FileTree;
use serde::{Deserialize, Serialize};
use split::DirectorySplit;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A data set on disk, in COCO's, Pascal VOC's, YOLO's or LabelMe's format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirectoryConfig {
    /// The root directory, a directory of annotation files, a COCO file, or YOLO's `data.yaml` or
    /// `obj.data`.
    #[serde(default)]
    pub path: PathBuf,
    /// The image directory, if it cannot be inferred from `path`.
    pub images: Option<PathBuf>,
}

impl DatasetConfig for DirectoryConfig {
    fn open(&self, task: Task) -> Result<Splits> {
        if self.path.as_os_str().is_empty() {
            return Err(Error::invalid(
                "this recipe needs a data set, but `data.path` is empty; pass its directory with `--data`",
            ));
        }
        let mut raw_dataset = self.read_annotations(task)?;
        let mut raw_splits = std::mem::take(&mut raw_dataset.splits);
        raw_splits.sort_by_key(|(name, _)| (name != "train", name != "val"));
        let classes = classes::merge_categories(raw_splits.iter().map(|(_, raw_split)| raw_split))?;
        raw_dataset
            .warnings
            .extend(classes.first().and_then(classes::Classes::describe_duplicate_names));
        let mut splits = Vec::new();
        for ((name, raw_split), classes) in raw_splits.into_iter().zip(classes) {
            let images = self.images.as_deref();
            splits.push((
                name,
                DirectorySplit::new(raw_split, classes, images, task, &mut raw_dataset)?,
            ));
        }
        overlap::separate_splits(&mut splits, &mut raw_dataset);
        let finish_split = |(name, mut dataset): (_, DirectorySplit)| {
            dataset.warnings = raw_dataset.warnings.clone();
            Split { name, dataset: Arc::new(dataset) }
        };
        Ok(Splits(splits.into_iter().map(finish_split).collect()))
    }

    fn list_path_keys(&self) -> &'static [&'static str] {
        &["path", "images"]
    }

    fn get_root_path(&self) -> Option<&Path> {
        Some(&self.path)
    }
}

impl DirectoryConfig {
    /// Whether `path` is YOLO's description of a whole data set (a YAML file, or Darknet's
    /// `obj.data`), and not the annotation file of one split.
    pub fn is_yolo_description(&self) -> bool {
        has_extension(&self.path, &["yaml", "yml", "data"]) && self.path.is_file()
    }

    /// Detects the format, and reads the annotations that `task` needs.
    fn read_annotations(&self, task: Task) -> Result<RawDataset> {
        if has_extension(&self.path, &["xml", "txt"]) && self.path.is_file() {
            return Err(unsupported::explain_file(&self.path));
        } else if !self.is_yolo_description() {
            let splits = coco::read_splits(&self.path, task).map_err(unsupported::explain_error)?;
            if !splits.is_empty() {
                return Ok(RawDataset { splits, warnings: Vec::new() });
            } else if !self.path.is_dir() {
                return Err(unsupported::explain_file(&self.path));
            }
        }
        let raw_dataset = self.read_label_files()?;
        if task == Task::Panoptic {
            return Err(Error::file(
                &self.path,
                "has no panoptic annotations, which need COCO's format",
            ));
        }
        Ok(raw_dataset)
    }

    /// Reads one of the formats that have a label file for each image.
    fn read_label_files(&self) -> Result<RawDataset> {
        let path =
            std::path::absolute(&self.path).map_err(|error| Error::file(&self.path, error))?;
        let description = self.is_yolo_description().then_some(&*path);
        let directory = description.and_then(|file| file.parent()).unwrap_or(&path);
        let labels = FileTree::read(file_tree::find_data_root(directory))?;
        let separate_images = self.images.as_deref().map(FileTree::read).transpose()?;
        let images = separate_images.as_ref().unwrap_or(&labels);
        // VOC comes first: its directories often have a class list too, which would be taken for
        // YOLO's.
        if description.is_none()
            && let Some(raw_dataset) = voc::read_dataset(&labels, images)?
        {
            return Ok(raw_dataset);
        }
        let yolo = yolo::read_dataset(&labels, separate_images.as_ref(), description)?;
        let has_labels = |yolo: &RawDataset| {
            yolo.splits.iter().any(|(_, raw_split)| !raw_split.annotations.is_empty())
        };
        // A list of classes without YOLO labels may belong to any other format.
        if description.is_none() && !yolo.as_ref().is_some_and(has_labels) {
            if let Some(raw_dataset) = labelme::read_dataset(&labels, images)? {
                return Ok(raw_dataset);
            }
            unsupported::check_tree(&labels, images)?;
        }
        yolo.ok_or_else(|| unsupported::create_unknown_error(&self.path))
    }
}

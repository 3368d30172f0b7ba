//! The [`Dataset`] of one split on disk.

use super::classes::Classes;
use super::locator::ImageLocator;
use super::records::{self, list_segments};
use crate::coco::panoptic;
use crate::dataset::{Dataset, Record, Task};
use crate::error::{Error, Result};
use crate::image_io::{get_image_size, read_image_size, read_picture};
use crate::raw::{RawDataset, RawSplit};
use detr_core::{Category, SegmentMap, Size, format_truncated_list};
use image::RgbImage;
use rayon::prelude::*;
use std::borrow::Cow;
use std::path::{Path, PathBuf};

pub struct DirectorySplit {
    path: PathBuf,
    task: Task,
    categories: Vec<Category>,
    /// Sorted by id.
    pub records: Vec<Record>,
    /// The name of each image's panoptic PNG, if it has one.
    map_names: Vec<Option<String>>,
    pub locator: ImageLocator,
    pub warnings: Vec<String>,
}

impl DirectorySplit {
    /// Validates `raw_split`, and adds its warnings to `raw_dataset`. `images` is the user's image
    /// directory.
    pub fn new(
        raw_split: RawSplit,
        classes: Classes,
        images: Option<&Path>,
        task: Task,
        raw_dataset: &mut RawDataset,
    ) -> Result<Self> {
        let path = raw_split.path.clone();
        let names = raw_split.images.iter().map(|image| &*image.file_name);
        let locator = match &raw_split.image_root {
            Some(root) => ImageLocator::new_exact(root),
            None => ImageLocator::new(&path, images, names),
        };
        let (records, map_names) =
            records::build_records(raw_split, &classes, &locator, task, raw_dataset)?;
        let (categories, warnings) = (classes.categories, Vec::new());
        Ok(Self { path, task, categories, records, map_names, locator, warnings })
    }

    /// Keeps the images whose index satisfies `predicate`.
    pub fn retain_images(&mut self, predicate: impl Fn(usize) -> bool) {
        let images = self.records.drain(..).zip(self.map_names.drain(..)).enumerate();
        (self.records, self.map_names) =
            images.filter(|&(index, _)| predicate(index)).map(|(_, image)| image).unzip();
    }

    fn find_image_path(&self, record: &Record) -> Result<PathBuf> {
        self.locator.find_image(&record.name).ok_or_else(|| self.create_missing_error([record]))
    }

    fn create_missing_error<'a>(&self, records: impl IntoIterator<Item = &'a Record>) -> Error {
        let (root, names) = (
            self.locator.root.display(),
            format_truncated_list(records.into_iter().map(|record| &record.name), 100),
        );
        Error::file(
            &self.path,
            format!(
                "images are missing or ambiguous under {root} (`--images` sets another directory): {names}"
            ),
        )
    }
}

impl Dataset for DirectorySplit {
    fn categories(&self) -> &[Category] {
        &self.categories
    }

    fn len(&self) -> usize {
        self.records.len()
    }

    fn record(&self, index: usize) -> Cow<'_, Record> {
        Cow::Borrowed(&self.records[index])
    }

    fn load_image(&self, index: usize) -> Result<RgbImage> {
        let path = self.find_image_path(&self.records[index])?;
        let image = read_picture(&path)?;
        check_size(&path, get_image_size(&image), &self.records[index])?;
        Ok(image)
    }

    fn load_segment_map(&self, index: usize) -> Result<SegmentMap> {
        let record = &self.records[index];
        let Some(name) = &self.map_names[index] else {
            if self.map_names.iter().all(Option::is_none) {
                return Err(Error::file(
                    &self.path,
                    format!("{} has no panoptic annotation", record.name),
                ));
            }
            // As in panopticapi, an image without an annotation is void and is not scored.
            let ids = vec![0; record.size.area()];
            return Ok(SegmentMap { size: record.size, ids, segments: Vec::new() });
        };
        let map = panoptic::read_map(&self.path, name, record, list_segments(record))?;
        check_size(name.as_ref(), map.size, record)?;
        Ok(map)
    }

    fn find_image_file(&self, index: usize) -> Option<PathBuf> {
        self.find_image_path(&self.records[index]).ok()
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn verify(&self) -> Result<()> {
        let paths: Vec<_> =
            self.records.par_iter().map(|record| self.locator.find_image(&record.name)).collect();
        if paths.contains(&None) {
            return Err(self.create_missing_error(
                self.records
                    .iter()
                    .zip(&paths)
                    .filter(|(_, path)| path.is_none())
                    .map(|(record, _)| record),
            ));
        }
        let check_image = |(index, path): (usize, &Option<PathBuf>)| {
            let path = path.as_ref()?;
            let has_map = self.task != Task::Boxes && self.map_names[index].is_some();
            let error = read_image_size(path)
                .and_then(|size| check_size(path, size, &self.records[index]))
                .err();
            error.or_else(|| has_map.then(|| self.load_segment_map(index))?.err())
        };
        let errors: Vec<_> = paths.par_iter().enumerate().filter_map(check_image).collect();
        if errors.is_empty() {
            Ok(())
        } else {
            Err(Error::Invalid(format_truncated_list(errors, 10)))
        }
    }
}

fn check_size(path: &Path, size: Size, record: &Record) -> Result<()> {
    if size == record.size {
        return Ok(());
    }
    let is_transposed = size == Size::new(record.size.height, record.size.width);
    let hint = if is_transposed {
        "; the labelling tool probably ignored its orientation tag"
    } else {
        ""
    };
    Err(Error::file(
        path,
        format!("is {size} after EXIF orientation, but is annotated as {}{hint}", record.size),
    ))
}

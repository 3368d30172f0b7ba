//! Pairing images with their label files.

use super::class_lists::is_class_list;
use crate::directory::file_tree::{self, FileTree};
use crate::error::{Error, Result};
use crate::image_io::{has_image_extension, has_supported_extension};
use crate::raw::RawDataset;
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// Rejects a split without labels if `unpaired` label files have the names of its `images`.
pub fn check_misplaced_labels(
    labels: &FileTree,
    images: &[&Path],
    unpaired: &[&Path],
) -> Result<()> {
    let by_stem: HashMap<_, _> =
        images.iter().map(|image| (file_tree::get_stem(image), image)).collect();
    let misplaced =
        unpaired.iter().find_map(|file| Some((file, by_stem.get(&file_tree::get_stem(file))?)));
    let Some((file, image)) = misplaced else { return Ok(()) };
    let reason = format!(
        "appears to be the label file of {}, whose split has no labels; put each label file beside its image, or at the same path under `labels` instead of `images`",
        image.display()
    );
    Err(Error::file(&labels.root.join(file), reason))
}

/// The images of a data set, each with its [`file_tree::get_pairing_key`] and its label file.
pub struct FilePairs<'a> {
    pub files: Vec<&'a Path>,
    pub keys: Vec<PathBuf>,
    pub label_files: Vec<Option<&'a Path>>,
    /// The text files that belong to no image.
    pub unpaired: Vec<&'a Path>,
}

impl<'a> FilePairs<'a> {
    /// Pairs the files, and adds warnings on skipped files to `raw_dataset`.
    pub fn new(labels: &'a FileTree, images: &'a FileTree, raw_dataset: &mut RawDataset) -> Self {
        let attach_key = |file: &&'a PathBuf| (file_tree::get_pairing_key(file), file.as_path());
        let text_files: Vec<_> = labels.filter_by_extension(&["txt"]).collect();
        let text_files: Vec<_> = text_files.par_iter().map(attach_key).collect();
        let mut keyed_images: Vec<_> =
            Vec::from_iter(images.iter_images()).par_iter().map(attach_key).collect();
        let by_key: HashMap<_, _> = text_files.iter().map(|(key, file)| (key, *file)).collect();

        // A labelled image in an unsupported format is kept, so that verification reports it.
        let supported = keyed_images.iter().filter(|(_, file)| has_supported_extension(file));
        let supported: HashSet<_> = supported.map(|(key, _)| key.clone()).collect();
        let skipped = keyed_images.extract_if(.., |(key, file)| {
            !has_supported_extension(file) && (supported.contains(key) || !by_key.contains_key(key))
        });
        let skipped = skipped.map(|(_, file)| file.display());
        raw_dataset.add_warning("images in unsupported formats are skipped", skipped);

        // Windows and macOS ignore letter case, and some scripts name a label file `a.jpg.txt`.
        let get_loose_key = |key: &Path| {
            let key = if has_image_extension(key) { key.with_extension("") } else { key.into() };
            key.to_string_lossy().to_lowercase()
        };
        let inexact = text_files.iter().filter(|(key, _)| !supported.contains(key));
        let by_loose_key: HashMap<_, _> =
            inexact.map(|(key, file)| (get_loose_key(key), *file)).collect();
        let find_label_file = |(key, _): &(PathBuf, _)| {
            by_key.get(key).or_else(|| by_loose_key.get(&get_loose_key(key))).copied()
        };
        let label_files: Vec<_> = keyed_images.iter().map(find_label_file).collect();

        let paired: HashSet<_> =
            label_files.iter().flatten().map(|file| file.as_os_str()).collect();
        let unpaired = text_files.iter().map(|&(_, file)| file);
        let unpaired: Vec<_> = unpaired
            .filter(|file| !paired.contains(file.as_os_str()) && !is_class_list(file))
            .collect();
        let orphans = unpaired
            .iter()
            .filter(|file| file_tree::split_lowercase(file).any(|part| part == "labels"));
        raw_dataset.add_warning(
            "label files without an image are skipped",
            orphans.map(|file| file.display()),
        );
        let (keys, files) = keyed_images.into_iter().unzip();
        Self { files, keys, label_files, unpaired }
    }
}

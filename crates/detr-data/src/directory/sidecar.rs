//! Sidecar files, as in Pascal VOC and LabelMe: one label file for each image, with classes by
//! name.

use super::file_tree::{self, FileTree, SplitIndices};
use super::locator::ImageLocator;
use crate::dataset::Segmentation;
use crate::error::Result;
use crate::files::has_extension;
use crate::image_io::has_supported_extension;
use crate::raw::{AnnotationKind, RawAnnotation, RawCategory, RawDataset, RawImage, RawSplit};
use rayon::prelude::*;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

/// The contents of one label file.
pub struct Sidecar {
    /// The image's path as stored in the file; it may be empty or out of date.
    pub image_name: String,
    pub width: Option<f64>,
    pub height: Option<f64>,
    pub shapes: Vec<Shape>,
}

/// One object of a [`Sidecar`].
pub struct Shape {
    pub name: String,
    pub bbox: [f64; 4],
    pub kind: AnnotationKind,
    pub segmentation: Segmentation,
}

/// Parses the files of `labels` that have `extension`, and returns those that `parse` accepts.
pub fn parse_files<'a, T: Send>(
    labels: &'a FileTree,
    extension: &str,
    parse: impl Fn(&Path) -> Result<Option<T>> + Sync,
) -> Result<(Vec<&'a Path>, Vec<T>)> {
    let files = labels.files.iter().filter(|file| has_extension(file, &[extension]));
    let files: Vec<_> = files.map(PathBuf::as_path).collect();
    let parsed = files.par_iter().map(|file| parse(&labels.root.join(file)));
    let parsed = parsed.collect::<Result<Vec<_>>>()?;
    Ok(files.into_iter().zip(parsed).filter_map(|(file, parsed)| Some((file, parsed?))).unzip())
}

/// Adds a [`RawSplit`] for each of `splits` to `raw_dataset`. `sidecars` are the contents of
/// `files`.
pub fn build_splits(
    labels: &FileTree,
    images: &FileTree,
    files: &[&Path],
    sidecars: Vec<Sidecar>,
    splits: SplitIndices,
    mut raw_dataset: RawDataset,
) -> RawDataset {
    let paths = find_images(labels, images, files, &sidecars);
    let used: HashSet<_> = paths.iter().map(|path| file_tree::get_pairing_key(path)).collect();
    let is_unlabelled = |file: &&PathBuf| {
        let is_mask = file_tree::split_lowercase(file).any(|part| part.starts_with("segmentation"));
        !is_mask && !used.contains(&file_tree::get_pairing_key(file))
    };
    let unlabelled = images.iter_images().filter(is_unlabelled).map(|file| file.display());
    raw_dataset.add_warning("images without a label file are skipped", unlabelled);

    let shapes = sidecars.iter().flat_map(|sidecar| &sidecar.shapes);
    let names = Vec::from_iter(shapes.map(|shape| &*shape.name).collect::<BTreeSet<_>>());
    for (name, file_indices) in splits {
        let mut raw_split = RawSplit {
            path: labels.root.clone(),
            image_root: Some(images.root.clone()),
            categories: (1..).zip(&names).map(|(id, name)| RawCategory::new(id, name)).collect(),
            ..RawSplit::default()
        };
        let ids = file_tree::assign_image_ids(
            &file_indices.iter().map(|&index| files[index]).collect::<Vec<_>>(),
        );
        for (index, id) in file_indices.into_iter().zip(ids) {
            let Sidecar { width, height, ref shapes, .. } = sidecars[index];
            raw_split.annotations.extend(shapes.iter().map(|shape| RawAnnotation {
                image_id: id.clone(),
                category_id: (names.partition_point(|&name| name < &*shape.name) + 1).into(),
                bbox: Some(shape.bbox),
                area: None,
                kind: shape.kind,
                segmentation: shape.segmentation.clone(),
            }));
            let file_name = paths[index].to_string_lossy().into();
            raw_split.images.push(RawImage { id, file_name, width, height });
        }
        raw_dataset.splits.push((name, raw_split));
    }
    raw_dataset
}

/// Returns the image of each label file, relative to the root of `images`. For a missing image it
/// is the path that the image should have.
fn find_images(
    labels: &FileTree,
    images: &FileTree,
    files: &[&Path],
    sidecars: &[Sidecar],
) -> Vec<PathBuf> {
    let mut by_key = HashMap::<_, Vec<_>>::new();
    images
        .iter_images()
        .for_each(|file| by_key.entry(file_tree::get_pairing_key(file)).or_default().push(file));
    let keys: Vec<_> = files.iter().map(|file| file_tree::get_pairing_key(file)).collect();
    let label_keys: HashSet<_> = keys.iter().collect();
    // The leading slash tells the locator that a label file's directories need not contain images.
    let anchored: Vec<_> = keys.iter().map(|key| Path::new("/").join(key)).collect();
    let names = anchored.iter().filter_map(|path| path.to_str());
    let locator = ImageLocator::new(Path::new("/"), Some(&images.root), names);
    let root = std::path::absolute(&images.root).map(|root| file_tree::normalize_path(&root));
    let root = root.unwrap_or_default();

    let find_image = |index: usize| {
        let annotated = file_tree::parse_path(&sidecars[index].image_name);
        // `image_name` is stale after files are renamed, so the name of the label file takes
        // precedence.
        let get_rank = |file: &&&PathBuf| {
            (!has_supported_extension(file), file.file_name() != annotated.file_name())
        };
        if let Some(&file) =
            by_key.get(&keys[index]).and_then(|files| files.iter().min_by_key(get_rank))
        {
            return file.clone();
        }
        let extension = annotated.extension().unwrap_or("jpg".as_ref());
        let search = |name: &Path| {
            Some(locator.find_image(name.to_str()?)?.strip_prefix(&images.root).ok()?.to_path_buf())
        };
        let sibling_path =
            file_tree::normalize_path(&labels.root.join(files[index]).with_file_name(&annotated));
        let is_unclaimed = |file: &PathBuf| !label_keys.contains(&file_tree::get_pairing_key(file));
        let relative = sibling_path.strip_prefix(&root).unwrap_or(&sibling_path).to_path_buf();
        sibling_path
            .is_file()
            .then_some(relative)
            .filter(is_unclaimed)
            .or_else(|| {
                search(&anchored[index].with_added_extension(extension)).filter(is_unclaimed)
            })
            .or_else(|| search(&anchored[index].with_file_name(&annotated)).filter(is_unclaimed))
            .unwrap_or_else(|| {
                file_tree::remove_layout_directories(files[index]).with_extension(extension)
            })
    };
    (0..files.len()).into_par_iter().map(find_image).collect()
}

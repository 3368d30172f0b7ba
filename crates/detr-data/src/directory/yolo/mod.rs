//! YOLO: a text file for each image, and the classes in `data.yaml` or in a list of names.

mod class_lists;
mod description;
mod pairs;
mod rows;
mod sources;

use super::file_tree::{self, FileTree, SplitIndices};
use crate::error::{Error, Result};
use crate::files::{read_prefix, split_lines};
use crate::image_io::{has_image_extension, read_image_size};
use crate::raw::{RawDataset, RawImage, RawSplit};
use crate::splits::{find_split_name, normalize_split_name};
use class_lists::{merge_class_lists, read_class_lists};
use description::Description;
use pairs::{FilePairs, check_misplaced_labels};
use rayon::prelude::*;
use rows::{LabelFile, RowFormat};
use sources::Sources;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// Reads the label files under `labels`, or returns `None` if no file there lists class names.
/// `images` and `description_path` are set if the user chose them.
pub fn read_dataset(
    labels: &FileTree,
    images: Option<&FileTree>,
    description_path: Option<&Path>,
) -> Result<Option<RawDataset>> {
    let description = Description::find(labels, description_path)?;
    let class_lists = read_class_lists(labels, description.as_ref())?;
    let Some(first_list) = class_lists.first() else { return Ok(None) };
    let description = description.unwrap_or_else(|| infer_description(labels, &first_list.file));
    let sources = Sources::resolve(&description)?;
    let other_tree = sources.read_tree(&labels.root)?;
    let labels = other_tree.as_ref().unwrap_or(labels);
    let images = images.unwrap_or(labels);

    let mut raw_dataset = RawDataset::default();
    let FilePairs { files, keys, label_files, unpaired } =
        FilePairs::new(labels, images, &mut raw_dataset);
    let mut splits = sources.match_files(labels, images, &files, &mut raw_dataset);
    if splits.is_empty() {
        splits = split_by_directory(&description, &files)?;
    }
    let mut parsed = Vec::new();
    for (name, image_indices) in &splits {
        let unlabelled = image_indices.iter().filter(|&&index| label_files[index].is_none());
        let unlabelled: Vec<_> = unlabelled.map(|&index| files[index]).collect();
        if unlabelled.len() == image_indices.len() && name != "test" {
            check_misplaced_labels(labels, &unlabelled, &unpaired)?;
        }
        let warning =
            format!("images of `{name}` without a label file are treated as having no objects");
        raw_dataset.add_warning(&warning, unlabelled.iter().map(|file| file.display()));
        let read_file = |&index: &usize| {
            label_files[index].map(|file| LabelFile::read(labels.root.join(file))).transpose()
        };
        parsed.push(image_indices.par_iter().map(read_file).collect::<Result<Vec<_>>>()?);
    }
    let format = match description.has_keypoints {
        true => RowFormat::Box,
        false => RowFormat::infer(parsed.iter().flatten().flatten())?,
    };

    for ((name, image_indices), parsed) in splits.into_iter().zip(parsed) {
        let get_directory = |index: usize| keys[index].parent().unwrap_or(Path::new(""));
        let directories = image_indices.iter().map(|&index| get_directory(index)).collect();
        let (categories, class_ids) = merge_class_lists(&class_lists, directories)?;
        let ids = file_tree::assign_image_ids(
            &image_indices.iter().map(|&index| files[index]).collect::<Vec<_>>(),
        );
        let convert = |(index, id, label_file): (usize, _, Option<LabelFile>)| {
            // An image that cannot be read is reported with all others, when they are needed.
            let size = read_image_size(&images.root.join(files[index])).unwrap_or_default();
            let class_ids = &class_ids[get_directory(index)];
            let objects = label_file.map(|file| file.to_annotations(format, class_ids, &id, size));
            let [width, height] = [size.width, size.height].map(|side| Some(side as f64));
            let file_name = files[index].to_string_lossy().into();
            Ok((
                RawImage { id, file_name, width, height },
                objects.transpose()?.unwrap_or_default(),
            ))
        };
        let (listed_images, objects): (_, Vec<_>) =
            (image_indices, ids, parsed).into_par_iter().map(convert).collect::<Result<_>>()?;
        let raw_split = RawSplit {
            path: description.file.clone(),
            image_root: Some(images.root.clone()),
            images: listed_images,
            categories,
            annotations: objects.into_iter().flatten().collect(),
            ..RawSplit::default()
        };
        raw_dataset.splits.push((name, raw_split));
    }
    Ok(Some(raw_dataset))
}

/// Creates the description of a data set that has only the class list `file`. Its entries are image
/// lists such as `train.txt` beside that file, unless directories name the splits.
fn infer_description(labels: &FileTree, file: &Path) -> Description {
    let files: Vec<_> = labels.iter_images().map(PathBuf::as_path).collect();
    let has_split_directories =
        file_tree::group_by_split(&files).iter().any(|(name, _)| name != "all");
    let to_entry = |list: &PathBuf| {
        let (split, path) =
            (normalize_split_name(&file_tree::get_stem(list))?, labels.root.join(list));
        let text = read_prefix(&path, 4096).ok()?;
        let (_, first_line) = split_lines(&text).next()?;
        has_image_extension(first_line.as_ref()).then(|| (split, path.to_string_lossy().into()))
    };
    let lists = labels.filter_by_extension(&["txt"]).filter(|_| !has_split_directories);
    let mut entries: Vec<_> = lists.filter_map(to_entry).collect();
    if entries.iter().all(|&(split, _)| split != "train") {
        entries.clear();
    }
    Description { file: file.into(), entries, ..Description::default() }
}

/// Returns the splits that directories are named after, for a description whose entries match no
/// image.
fn split_by_directory(description: &Description, files: &[&Path]) -> Result<SplitIndices> {
    let get_data_set = |file: &&Path| -> PathBuf {
        let directory = file_tree::get_directory_key(&file.with_file_name(""));
        file_tree::split_lowercase(&directory)
            .take_while(|part| find_split_name(part).is_none())
            .collect()
    };
    // With a YAML file that specifies its image directories, those elsewhere may be another data
    // set's.
    let data_sets: HashSet<_> = files.iter().map(get_data_set).collect();
    let is_ambiguous =
        data_sets.len() > 1 || (description.base.is_some() && !data_sets.contains(Path::new("")));
    let has_yaml_entries = description.categories.is_some() && !description.entries.is_empty();
    if !files.is_empty() && !(has_yaml_entries && is_ambiguous) {
        return Ok(file_tree::group_by_split(files));
    }
    let base = description.base.iter().map(|base| format!(", `path: {base}`"));
    let entries = description.entries.iter().map(|(split, entry)| format!(", `{split}: {entry}`"));
    let keys: String = base.chain(entries).collect();
    let reason =
        format!("no images were found for this file{keys}; set their directory with `--images`");
    Err(Error::file(&description.file, reason))
}

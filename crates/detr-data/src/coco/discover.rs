//! Finding the annotation files under a directory, and the split of each.

use super::json;
use crate::dataset::Task;
use crate::error::{Error, Result};
use crate::files::{has_extension, list_entries};
use crate::raw::RawSplit;
use crate::splits::{find_split_name, normalize_split_name};
use rayon::prelude::*;
use std::path::{Path, PathBuf};

/// The prefixes of the files in COCO's official download that have no object annotations.
const IGNORED_PREFIXES: [&str; 3] = ["captions_", "person_keypoints_", "stuff_"];

fn get_lowercase_stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Reads the annotation files at `path`, and returns each with the name of its split. The list is
/// empty if no file is in COCO's format.
pub fn read_splits(path: &Path, task: Task) -> Result<Vec<(String, RawSplit)>> {
    let files = find_annotation_files(path, task)?;
    let splits = files.par_iter().map(|file| json::read_annotations(file, task));
    name_splits(path, splits.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Returns `path` if it is a file, or else the JSON files in it and in its direct subdirectories.
fn find_annotation_files(path: &Path, task: Task) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in list_entries(path)? {
        files.extend(if entry.is_dir() { list_entries(&entry)? } else { vec![entry] });
    }
    let is_ignored = |file: &Path| {
        IGNORED_PREFIXES.iter().any(|prefix| get_lowercase_stem(file).starts_with(prefix))
    };
    files.retain(|file| has_extension(file, &["json"]) && !is_ignored(file));
    let matches_task =
        |file: &PathBuf| get_lowercase_stem(file).contains("panoptic") == (task == Task::Panoptic);
    if files.iter().any(matches_task) {
        files.retain(matches_task);
    }
    Ok(files)
}

/// Names each split after a word in the name of its file, or after its directory.
fn name_splits(root: &Path, splits: Vec<RawSplit>) -> Result<Vec<(String, RawSplit)>> {
    let mut named_splits: Vec<(String, RawSplit)> = Vec::new();
    for split in splits {
        let stem = get_lowercase_stem(&split.path);
        let directory = get_lowercase_stem(split.path.parent().unwrap_or(root));
        let name = match find_split_name(&stem).or_else(|| normalize_split_name(&directory)) {
            Some("test") if stem.contains("test-dev") => "test-dev".into(),
            Some(name) => name.into(),
            None => stem,
        };
        if let Some((_, other)) = named_splits.iter().find(|(other_name, _)| *other_name == name) {
            let (first, second) = (other.path.display(), split.path.display());
            return Err(Error::Invalid(format!(
                "both {first} and {second} match the split `{name}`; move one of them, or pass one as `--data`"
            )));
        }
        named_splits.push((name, split));
    }
    Ok(named_splits)
}

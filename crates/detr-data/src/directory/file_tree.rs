//! The files under a directory, for the formats that have a label file for each image.

use crate::error::Result;
use crate::files::{has_extension, list_entries};
use crate::image_io::has_image_extension;
use crate::names::compose_unicode;
use crate::splits::find_split_name;
use detr_core::Id;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Component, Path, PathBuf};

/// The maximum depth of the search, which also ends a cycle of symbolic links.
const MAX_DEPTH: usize = 8;

/// The names of the directories that only separate images from label files.
const LAYOUT_DIRECTORIES: [&str; 4] = ["images", "labels", "jpegimages", "annotations"];

/// Each split's name, with the indices of its files.
pub type SplitIndices = Vec<(String, Vec<usize>)>;

/// The files under `root`.
pub struct FileTree {
    pub root: PathBuf,
    /// Relative to `root`, in breadth-first order.
    pub files: Vec<PathBuf>,
}

impl FileTree {
    pub fn read(root: &Path) -> Result<Self> {
        let (mut files, mut level) = (Vec::new(), list_entries(root)?);
        for _ in 0..=MAX_DEPTH {
            let (directories, level_files): (Vec<_>, Vec<_>) =
                level.into_iter().partition(|path| !has_image_extension(path) && path.is_dir());
            files.extend(
                level_files.iter().filter_map(|file| Some(file.strip_prefix(root).ok()?.into())),
            );
            // A directory that cannot be listed, such as `lost+found`, is not part of the data.
            level = directories
                .iter()
                .flat_map(|directory| list_entries(directory).unwrap_or_default())
                .collect();
        }
        Ok(Self { root: root.into(), files })
    }

    /// Reads the files under several absolute `directories`, rooted at their common ancestor.
    pub fn merge_directories(directories: &BTreeSet<PathBuf>) -> Result<Self> {
        let is_common =
            |ancestor: &&Path| directories.iter().all(|path| path.starts_with(ancestor));
        let root = directories.first().and_then(|first| first.ancestors().find(is_common));
        let mut merged = Self { root: root.unwrap_or(Path::new("")).into(), files: Vec::new() };
        let is_outermost = |directory: &&PathBuf| {
            directory.ancestors().skip(1).all(|ancestor| !directories.contains(ancestor))
        };
        for directory in directories.iter().filter(is_outermost) {
            let prefix = directory.strip_prefix(&merged.root).unwrap_or(directory);
            merged.files.extend(Self::read(directory)?.files.iter().map(|file| prefix.join(file)));
        }
        merged.files.sort_by_cached_key(|file| file.components().count());
        Ok(merged)
    }

    pub fn filter_by_extension<'a>(
        &'a self,
        extensions: &'a [&str],
    ) -> impl Iterator<Item = &'a PathBuf> {
        self.files.iter().filter(|file| has_extension(file, extensions))
    }

    pub fn iter_images(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|file| has_image_extension(file))
    }
}

/// Returns the components of `path` in Unicode NFC and lower case.
pub fn split_lowercase(path: &Path) -> impl DoubleEndedIterator<Item = String> {
    path.iter().map(|component| compose_unicode(&component.to_string_lossy()).to_lowercase())
}

pub fn get_stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Returns `directory`, or its parent if `directory` is one of the [`LAYOUT_DIRECTORIES`].
pub fn find_data_root(directory: &Path) -> &Path {
    let is_layout_directory = split_lowercase(directory)
        .next_back()
        .is_some_and(|name| LAYOUT_DIRECTORIES.contains(&&*name));
    directory.parent().filter(|_| is_layout_directory).unwrap_or(directory)
}

/// Returns the key that an image shares with its label file: `train/images/a.jpg` has the key of
/// `train/labels/a.txt` and of `train/a.xml`.
pub fn get_pairing_key(file: &Path) -> PathBuf {
    get_directory_key(file.parent().unwrap_or(file)).join(compose_unicode(&get_stem(file)))
}

/// Returns the common prefix of the [keys](get_pairing_key) of all files under `directory`.
pub fn get_directory_key(directory: &Path) -> PathBuf {
    split_lowercase(&remove_layout_directories(directory)).collect()
}

/// Returns `path` without the [`LAYOUT_DIRECTORIES`].
pub fn remove_layout_directories(path: &Path) -> PathBuf {
    path.iter()
        .filter(|component| {
            !LAYOUT_DIRECTORIES.iter().any(|name| component.eq_ignore_ascii_case(name))
        })
        .collect()
}

/// Parses a path from an annotation file, which may have been written on Windows.
pub fn parse_path(text: &str) -> PathBuf {
    text.replace('\\', "/").into()
}

/// Removes the `.` and `..` components of an absolute path, without following links.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            other => normalized.push(other),
        }
    }
    normalized
}

/// Returns an id for each of `files`: its stem, or its whole path if the stems are not unique.
pub fn assign_image_ids(files: &[&Path]) -> Vec<Id> {
    let are_unique =
        files.iter().map(|file| get_stem(file)).collect::<HashSet<_>>().len() == files.len();
    let get_id =
        |file: &&Path| if are_unique { get_stem(file) } else { file.to_string_lossy().into() };
    files.iter().map(get_id).map(Id::Text).collect()
}

/// Groups the indices of `files` by the split that their directories are named after.
pub fn group_by_split(files: &[&Path]) -> SplitIndices {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, file) in files.iter().enumerate() {
        let name = split_lowercase(file.parent().unwrap_or(file))
            .rev()
            .find_map(|component| find_split_name(&component));
        groups.entry(name).or_default().push(index);
    }
    let default_name = match (groups.len(), groups.contains_key(&Some("train"))) {
        (1, _) => "all",
        (_, false) => "train",
        (_, true) => "other",
    };
    groups
        .into_iter()
        .map(|(name, indices)| (name.unwrap_or(default_name).into(), indices))
        .collect()
}

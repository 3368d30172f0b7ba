//! Resolving the directories and image lists that a description names.

use super::description::Description;
use crate::directory::file_tree::{self, FileTree, SplitIndices};
use crate::error::Result;
use crate::files::{read_text, split_lines};
use crate::image_io::has_image_extension;
use crate::raw::RawDataset;
use crate::splits::find_split_name;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

/// The image directories and images of all splits.
pub struct Sources {
    /// The directory that relative paths are resolved against.
    base: PathBuf,
    /// Whether `base` comes from YAML's `path`, and is not the description's own directory.
    is_base_explicit: bool,
    sources: Vec<Source>,
}

/// An image directory or an image of one split.
struct Source {
    split: &'static str,
    raw_path: String,
    /// Whether it is a line of an image list.
    is_image: bool,
    /// Its absolute path, if that exists.
    path: Option<PathBuf>,
}

impl Sources {
    /// Resolves the entries of `description`, and reads those that are image lists.
    pub fn resolve(description: &Description) -> Result<Self> {
        let directory = file_tree::normalize_path(&description.file.with_file_name(""));
        let base = find_base(description, &directory);
        let mut sources = Vec::new();
        for &(split, ref entry) in &description.entries {
            let path = resolve_path(&base, entry);
            let list =
                find_file(&base, entry).filter(|_| !path.as_deref().is_some_and(Path::is_dir));
            let Some(list) = list.filter(|list| !has_image_extension(list)) else {
                let is_image = has_image_extension(entry.as_ref());
                sources.push(Source { split, raw_path: entry.clone(), is_image, path });
                continue;
            };
            let list_directory = list.with_file_name("");
            let text = read_text(&list)?;
            if text.trim().is_empty() {
                // No image matches the list's own name, so it is reported as missing.
                sources.push(Source {
                    split,
                    raw_path: entry.clone(),
                    is_image: false,
                    path: None,
                });
            }
            for (_, line) in split_lines(&text) {
                let path = resolve_image(&list_directory, &base, line);
                sources.push(Source { split, raw_path: line.into(), is_image: true, path });
            }
        }
        Ok(Self { is_base_explicit: base != directory, base, sources })
    }

    /// Reads the files of the data set, unless all are under `root` and YAML's `path` sets no
    /// other.
    pub fn read_tree(&self, root: &Path) -> Result<Option<FileTree>> {
        let root =
            if self.is_base_explicit { self.base.clone() } else { file_tree::normalize_path(root) };
        let mut directories = BTreeSet::new();
        for source in &self.sources {
            let path = source.path.as_deref().filter(|path| !path.starts_with(&root));
            let directory = if source.is_image { path.and_then(Path::parent) } else { path };
            directories.insert(directory.unwrap_or(&root));
        }
        if !self.is_base_explicit && directories.iter().all(|&directory| directory == root) {
            return Ok(None);
        }
        let add_label_directory =
            |directory: &Path| [directory.into(), get_label_directory(directory)];
        let directories = directories.into_iter().flat_map(add_label_directory);
        FileTree::merge_directories(&directories.filter(|path| path.is_dir()).collect()).map(Some)
    }

    /// Returns the indices of each split's images among `files`, which are relative to the root of
    /// `images`. Sources without images are reported in `raw_dataset`.
    pub fn match_files(
        &self,
        labels: &FileTree,
        images: &FileTree,
        files: &[&Path],
        raw_dataset: &mut RawDataset,
    ) -> SplitIndices {
        if self.sources.is_empty() {
            return Vec::new();
        }
        let root = file_tree::normalize_path(&labels.root);
        let base = self.base.strip_prefix(&root).unwrap_or(Path::new(""));
        let matcher = SourceMatcher::new(files, base, labels.root == images.root);
        let (mut splits, mut missing) = (BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
        for Source { split, raw_path, is_image, path } in &self.sources {
            let path = path.as_ref().and_then(|path| path.strip_prefix(&root).ok());
            let image_indices = match is_image {
                true => matcher.match_image(path, raw_path).into_iter().collect(),
                false => matcher.match_directory(path, raw_path),
            };
            match image_indices.is_empty() {
                true => missing.push(raw_path),
                false => splits.entry(*split).or_default().extend(image_indices),
            }
        }
        raw_dataset.add_warning(
            "listed images or directories that are missing or empty are skipped",
            missing,
        );
        splits
            .into_iter()
            .map(|(name, image_indices)| (name.into(), Vec::from_iter(image_indices)))
            .collect()
    }
}

/// Resolves YAML's `path`: as written if the data is there, or else as a path from another machine
/// or relative to Ultralytics' `datasets` directory.
fn find_base(description: &Description, directory: &Path) -> PathBuf {
    let Some(raw_path) = &description.base else { return directory.into() };
    let path = file_tree::parse_path(raw_path);
    let fallbacks =
        ["datasets", "..", "../datasets"].map(|prefix| directory.join(prefix).join(&path));
    let candidates = [directory.join(&path)].into_iter().chain(list_suffixes(directory, raw_path));
    let mut candidates = candidates
        .chain([directory.into()])
        .chain(fallbacks)
        .map(|path| file_tree::normalize_path(&path));
    let has_data = |base: &PathBuf| {
        let mut paths =
            description.entries.iter().flat_map(|(_, entry)| list_suffixes(base, entry));
        paths.any(|path| path.exists() || get_label_directory(&path).exists())
    };
    candidates.find(has_data).unwrap_or(directory.into())
}

/// Resolves `raw_path` to an existing path under `base`. Roboflow writes `../train/images` for a
/// directory beside the description, so the path is first tried without that prefix.
fn resolve_path(base: &Path, raw_path: &str) -> Option<PathBuf> {
    let path = file_tree::parse_path(raw_path);
    let candidates = path.strip_prefix("..").ok().into_iter().chain([&*path]);
    candidates.map(|path| file_tree::normalize_path(&base.join(path))).find(|path| path.exists())
}

/// Resolves a `line` of a list in `directory` to an existing image. Suffixes under `base` are left
/// to the [`SourceMatcher`], which needs no file system access.
fn resolve_image(directory: &Path, base: &Path, line: &str) -> Option<PathBuf> {
    let path = resolve_path(directory, line);
    if path.is_some() || directory == base {
        return path;
    }
    let has_directory = |path: &PathBuf| path.parent().is_some_and(Path::is_dir);
    let find_suffix = || list_suffixes(directory, line).into_iter().find(has_directory);
    resolve_path(base, line).or_else(|| find_suffix().filter(|path| path.is_file()))
}

/// Resolves `raw_path` to a file under `base`, exactly or by a suffix of its path.
pub fn find_file(base: &Path, raw_path: &str) -> Option<PathBuf> {
    resolve_path(base, raw_path)
        .into_iter()
        .chain(list_suffixes(base, raw_path))
        .find(|path| path.is_file())
}

/// Returns the suffixes of a path that may come from another machine, longest first, each under
/// `base`.
fn list_suffixes(base: &Path, raw_path: &str) -> Vec<PathBuf> {
    let path = file_tree::parse_path(raw_path);
    let names: Vec<_> =
        path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    (0..names.len().max(1))
        .map(|start| base.components().chain(names[start..].iter().copied()).collect())
        .collect()
}

/// Returns `directory` with its last `images` component replaced by `labels`.
fn get_label_directory(directory: &Path) -> PathBuf {
    let mut components: Vec<_> = directory.iter().collect();
    if let Some(images) = components.iter_mut().rfind(|component| **component == "images") {
        *images = "labels".as_ref();
    }
    components.iter().collect()
}

/// Finds sources among the images of a tree: by path where that exists, or else by
/// [`file_tree::get_pairing_key`].
struct SourceMatcher<'a> {
    files: &'a [&'a Path],
    keys: Vec<PathBuf>,
    by_path: HashMap<&'a Path, usize>,
    by_key: HashMap<PathBuf, usize>,
    directory_keys: HashSet<PathBuf>,
    /// The directory that written paths are resolved against, relative to the root.
    base: &'a Path,
    /// Whether the images are under the description's root, and not in a directory of their own.
    has_shared_root: bool,
}

impl<'a> SourceMatcher<'a> {
    fn new(files: &'a [&'a Path], base: &'a Path, has_shared_root: bool) -> Self {
        let keys: Vec<_> = files.iter().map(|file| file_tree::get_pairing_key(file)).collect();
        let by_path = files.iter().copied().zip(0..).filter(|_| has_shared_root).collect();
        let by_key = keys.iter().cloned().zip(0..).collect();
        let directory_keys = keys.iter().filter_map(|key| Some(key.parent()?.into())).collect();
        Self { files, keys, by_path, by_key, directory_keys, base, has_shared_root }
    }

    fn match_image(&self, path: Option<&Path>, raw_path: &str) -> Option<usize> {
        if let Some(&index) = path.and_then(|path| self.by_path.get(path)) {
            return Some(index);
        }
        // Once a suffix names an existing directory, a shorter one could only find another image.
        let has_directory =
            |key: &PathBuf| key.parent().is_some_and(|parent| self.directory_keys.contains(parent));
        let key = list_suffixes(self.base, raw_path)
            .iter()
            .map(|path| file_tree::get_pairing_key(path))
            .find(has_directory)?;
        self.by_key.get(&key).copied()
    }

    fn match_directory(&self, path: Option<&Path>, raw_path: &str) -> Vec<usize> {
        let select = |predicate: &dyn Fn(usize) -> bool| -> Vec<_> {
            (0..self.files.len()).filter(|&index| predicate(index)).collect()
        };
        if let Some(path) = path.filter(|_| self.has_shared_root) {
            let image_indices = select(&|index| self.files[index].starts_with(path));
            if !image_indices.is_empty() {
                return image_indices;
            }
        }
        let match_suffix = |suffix: &PathBuf| {
            let key = file_tree::get_directory_key(suffix);
            if file_tree::find_data_root(suffix) != self.base {
                return select(&|index| {
                    self.keys[index].parent().is_some_and(|parent| parent.starts_with(&key))
                });
            } else if find_split_name(raw_path).is_some() {
                // The suffix `images` alone must not match `valid/images`.
                return Vec::new();
            }
            // Its key is the root's, which would also match the images of other directories.
            let is_inside = |index: usize| {
                file_tree::split_lowercase(suffix)
                    .zip(file_tree::split_lowercase(self.files[index]))
                    .all(|(a, b)| a == b)
            };
            select(&|index| {
                !self.has_shared_root || is_inside(index) || self.keys[index].parent() == Some(&key)
            })
        };
        list_suffixes(self.base, raw_path)
            .iter()
            .map(match_suffix)
            .find(|image_indices| !image_indices.is_empty())
            .unwrap_or_default()
    }
}

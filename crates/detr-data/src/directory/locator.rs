//! Resolving a `file_name` to an image file.

use super::file_tree::{self, FileTree};
use crate::image_io::has_image_extension;
use crate::names::compose_unicode;
use crate::splits::{find_split_name, normalize_split_name};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

#[derive(Default)]
pub struct ImageLocator {
    /// The directories in which a name is first tried as an exact path, in order.
    search_directories: Vec<PathBuf>,
    /// The directory that is otherwise searched by path suffix.
    pub root: PathBuf,
    /// Whether names are paths from `root` that need no search.
    is_exact: bool,
    /// The split that the annotation file is named after.
    split: Option<&'static str>,
    /// The names of the directories in the annotation file's paths.
    annotated_directories: HashSet<String>,
    /// Names that are treated as missing, because the file that they resolve to belongs to another
    /// name.
    pub rejected_names: HashSet<String>,
    index: OnceLock<SuffixIndex>,
}

impl ImageLocator {
    /// Creates a locator for the `names` in the file `annotations`. `images` is the user's image
    /// directory.
    pub fn new<'a>(
        annotations: &Path,
        images: Option<&Path>,
        names: impl Iterator<Item = &'a str>,
    ) -> Self {
        let annotations = std::path::absolute(annotations).unwrap_or_else(|_| annotations.into());
        let parent = annotations.parent().unwrap_or(&annotations);
        let is_annotation_directory =
            parent.file_name().is_some_and(|name| name.eq_ignore_ascii_case("annotations"));
        let root =
            images.unwrap_or(parent.parent().filter(|_| is_annotation_directory).unwrap_or(parent));
        // `instances_val2017.json` corresponds to the directory `val2017`.
        let stem = annotations.file_stem().unwrap_or_default().to_string_lossy();
        let split = stem.split_once('_').map_or(&*stem, |(_, split)| split);
        let search_directories =
            [root.join(split), root.join("images").join(split), root.into(), root.join("images")];
        let annotated: HashSet<_> =
            names.filter_map(|name| Some(name.rsplit_once(['/', '\\'])?.0)).collect();
        Self {
            search_directories: search_directories
                .into_iter()
                .filter(|directory| directory.is_dir())
                .collect(),
            root: root.into(),
            split: find_split_name(&stem)
                .or_else(|| normalize_split_name(&file_tree::get_stem(parent))),
            annotated_directories: annotated.into_iter().flat_map(split_reversed).collect(),
            ..Self::default()
        }
    }

    /// Creates a locator that takes names as paths from `root`, and never searches.
    pub fn new_exact(root: &Path) -> Self {
        Self {
            search_directories: vec![root.into()],
            root: root.into(),
            is_exact: true,
            ..Self::default()
        }
    }

    /// Returns a path that is equal for all names of one file, or `None` if the search for `name`
    /// fails.
    pub fn identify_file(&self, name: &str) -> Option<PathBuf> {
        let path = if self.is_exact { self.root.join(name) } else { self.find_image(name)? };
        Some(path.canonicalize().unwrap_or(path))
    }

    /// Returns the file that `name` refers to, unless it is missing or ambiguous.
    pub fn find_image(&self, name: &str) -> Option<PathBuf> {
        if self.rejected_names.contains(name) {
            return None;
        }
        let path = self.find_exact(&file_tree::parse_path(name));
        if self.is_exact { path } else { path.or_else(|| self.search_index(name)) }
    }

    /// Returns the file at `path` as written, under the first of `search_directories` that has it.
    pub fn find_exact(&self, path: &Path) -> Option<PathBuf> {
        self.search_directories
            .iter()
            .map(|directory| directory.join(path))
            .find(|path| path.is_file())
    }

    /// Returns the file under `root` whose path shares the longest suffix with `name`.
    fn search_index(&self, name: &str) -> Option<PathBuf> {
        let index = self.index.get_or_init(|| SuffixIndex::new(&self.root));
        let annotated = split_reversed(name);
        let (depth, matches) = index.find_longest_suffix(&annotated)?;
        let path = match matches {
            [(_, file)] => self.root.join(file),
            _ => {
                let components =
                    name.rsplit(['/', '\\']).filter(|component| is_significant(component));
                let suffix: Vec<_> = components.take(depth).collect();
                self.find_exact(&suffix.iter().rev().collect::<PathBuf>())?
            }
        };
        let actual = split_reversed(&path.strip_prefix(&self.root).ok()?.to_string_lossy());
        let (annotated, actual) = (&annotated[depth..], actual.get(depth..).unwrap_or_default());
        (!self.is_other_image(index, name, annotated.first(), actual)).then_some(path)
    }

    /// Whether a search result is another image with the same file name. `annotated` is the
    /// directory in `name` at which the two paths diverge, and `actual` has the result's from there
    /// upward.
    fn is_other_image(
        &self,
        index: &SuffixIndex,
        name: &str,
        annotated: Option<&String>,
        actual: &[String],
    ) -> bool {
        let actual_split = actual.iter().find_map(|directory| find_split_name(directory));
        let has_split_directory = self.split.is_some_and(|split| index.splits.contains(split));
        if has_split_directory && actual_split.is_some() && actual_split != self.split {
            return true;
        }
        let Some(annotated) = annotated else { return false };
        // An image may have been moved to its split's directory after it was labelled.
        let is_in_split_directory =
            |directory: &String| self.split.is_some() && find_split_name(directory) == self.split;
        if actual.first().is_some_and(is_in_split_directory) {
            return find_split_name(annotated).is_none() && index.directories.contains(annotated);
        }
        // The directories of a path from another machine need not exist here.
        let is_foreign =
            name.starts_with(['/', '\\', '~']) || name.contains(':') || name.contains("..");
        let is_sibling = |directory: &String| {
            let is_image_root =
                self.search_directories.iter().any(|path| path.ends_with(directory));
            !is_image_root && (!is_foreign || self.annotated_directories.contains(directory))
        };
        index.directories.contains(annotated) || actual.first().is_some_and(is_sibling)
    }
}

/// Returns the components of `path` that distinguish images, from the last to the first. They are
/// in lower case, since the file systems of Windows and macOS are case-insensitive.
pub fn split_reversed(path: &str) -> Vec<String> {
    path.rsplit(['/', '\\'])
        .filter(|component| is_significant(component))
        .map(|component| compose_unicode(component).to_lowercase())
        .collect()
}

fn is_significant(component: &str) -> bool {
    let generic = ["", ".", "..", "images", "jpegimages"];
    !generic.iter().any(|generic| component.eq_ignore_ascii_case(generic))
}

/// An image's [reversed components](split_reversed) and its relative path.
type IndexEntry = (Vec<String>, PathBuf);

/// The images under a directory.
struct SuffixIndex {
    /// In sorted order.
    files: Vec<IndexEntry>,
    /// The names of the directories that contain them.
    directories: HashSet<String>,
    /// The splits that those directories are named after.
    splits: HashSet<&'static str>,
}

impl SuffixIndex {
    fn new(root: &Path) -> Self {
        let mut files = FileTree::read(root).map(|tree| tree.files).unwrap_or_default();
        files.retain(|file| has_image_extension(file) || file.extension().is_none());
        let mut files: Vec<_> =
            files.into_iter().map(|file| (split_reversed(&file.to_string_lossy()), file)).collect();
        files.sort_unstable();
        let directories: HashSet<_> =
            files.iter().flat_map(|(components, _)| components.iter().skip(1)).cloned().collect();
        let splits = directories.iter().filter_map(|name| find_split_name(name)).collect();
        Self { files, directories, splits }
    }

    /// Returns the maximum number of leading `components` that a file matches, and the files that
    /// do.
    fn find_longest_suffix(&self, components: &[String]) -> Option<(usize, &[IndexEntry])> {
        let (mut depth, mut matches) = (0, &self.files[..]);
        while let Some(component) = components.get(depth) {
            let start = matches.partition_point(|(actual, _)| actual.get(depth) < Some(component));
            let end = matches.partition_point(|(actual, _)| actual.get(depth) <= Some(component));
            if start == end {
                break;
            }
            (depth, matches) = (depth + 1, &matches[start..end]);
        }
        (depth > 0).then_some((depth, matches))
    }
}

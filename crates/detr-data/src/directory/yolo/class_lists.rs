//! The class names of a YOLO data set, which may differ from one directory to another.

use super::description::Description;
use super::sources::find_file;
use crate::directory::file_tree::{self, FileTree};
use crate::error::{Error, Result};
use crate::files::{has_extension, read_text, split_lines};
use crate::raw::RawCategory;
use detr_core::Id;
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

const FILE_NAMES: [&str; 3] = ["classes.txt", "_darknet.labels", "darknet.labels"];
/// Other programs use these names too, so they count only if no other file lists classes.
const SECONDARY_FILE_NAMES: [&str; 3] = ["labels.txt", "class_names.txt", "names.txt"];

/// For each class index of a label file, the id of its category.
pub type ClassIds = HashMap<usize, Id>;

pub struct ClassList {
    pub file: PathBuf,
    /// The [key](file_tree::get_directory_key) of the directory that it applies to.
    directory: PathBuf,
    categories: Vec<RawCategory>,
}

/// Whether `file` has the name of a class list.
pub fn is_class_list(file: &Path) -> bool {
    is_primary_list(file) || has_file_name(file, &SECONDARY_FILE_NAMES)
}

fn is_primary_list(file: &Path) -> bool {
    has_extension(file, &["names"]) || has_file_name(file, &FILE_NAMES)
}

fn has_file_name(file: &Path, names: &[&str]) -> bool {
    file.file_name()
        .is_some_and(|actual| names.iter().any(|name| actual.eq_ignore_ascii_case(name)))
}

/// Reads the class list that `description` names, or else every class list under `labels`.
pub fn read_class_lists(
    labels: &FileTree,
    description: Option<&Description>,
) -> Result<Vec<ClassList>> {
    if let Some(Description { file, categories, class_list, .. }) = description {
        if let Some(categories) = categories.clone() {
            return Ok(vec![ClassList {
                file: file.clone(),
                directory: PathBuf::new(),
                categories,
            }]);
        } else if let Some(path) =
            class_list.as_ref().and_then(|list| find_file(file.parent()?, list))
        {
            return Ok(vec![read_class_list(path, PathBuf::new())?]);
        }
    }
    let is_list = if labels.files.iter().any(|file| is_primary_list(file)) {
        is_primary_list
    } else {
        is_class_list
    };
    let read = |file: &PathBuf| {
        read_class_list(
            labels.root.join(file),
            file_tree::get_directory_key(&file.with_file_name("")),
        )
    };
    labels.files.iter().filter(|file| is_list(file)).map(read).collect()
}

fn read_class_list(file: PathBuf, directory: PathBuf) -> Result<ClassList> {
    let text = read_text(&file)?;
    let categories =
        split_lines(&text).enumerate().map(|(id, (_, name))| RawCategory::new(id, name));
    Ok(ClassList { categories: categories.collect(), file, directory })
}

/// Returns the categories of a split, and for each of its `directories` (as keys) the ids of the
/// classes. The first list in use keeps its indices as ids, and the others are merged into it by
/// name.
pub fn merge_class_lists<'a>(
    lists: &[ClassList],
    directories: BTreeSet<&'a Path>,
) -> Result<(Vec<RawCategory>, HashMap<&'a Path, ClassIds>)> {
    let (mut merged, mut class_ids) = (Vec::<RawCategory>::new(), HashMap::new());
    for directory in directories {
        let list = select_class_list(lists, directory)?;
        if merged.is_empty() {
            merged.clone_from(&list.categories);
        }
        let mut ids = ClassIds::new();
        for (list_index, category) in list.categories.iter().enumerate() {
            let has_name = |other: &&RawCategory| other.name == category.name;
            let existing =
                merged.get(list_index).filter(has_name).or_else(|| merged.iter().find(has_name));
            let id = existing.map_or(merged.len().into(), |existing| existing.id.clone());
            if existing.is_none() {
                merged.push(RawCategory::new(merged.len(), &category.name));
            }
            if let Id::Number(index) = category.id {
                ids.insert(index as usize, id);
            }
        }
        class_ids.insert(directory, ids);
    }
    Ok((merged, class_ids))
}

/// Returns the list in `directory` or its nearest ancestor, or else any list. Equally near lists
/// must agree, except that one may extend another.
fn select_class_list<'a>(lists: &'a [ClassList], directory: &Path) -> Result<&'a ClassList> {
    let nearest =
        directory.ancestors().find(|path| lists.iter().any(|list| list.directory == *path));
    let candidates = lists.iter().filter(|list| nearest.is_none_or(|path| list.directory == path));
    let longest = candidates.clone().max_by_key(|list| list.categories.len());
    let longest = longest.ok_or_else(|| Error::invalid("no file lists the classes"))?;
    let disagrees = |list: &&ClassList| {
        list.categories.iter().zip(&longest.categories).any(|(a, b)| a.name != b.name)
    };
    match candidates.clone().find(disagrees) {
        Some(other) => Err(Error::file(
            &longest.file,
            format!(
                "{} lists other classes, and either could apply to the labels in `./{}`; keep one list for each directory",
                other.file.display(),
                directory.display()
            ),
        )),
        None if longest.categories.is_empty() => {
            Err(Error::file(&longest.file, "lists no classes"))
        }
        None => Ok(longest),
    }
}

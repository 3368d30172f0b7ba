//! Merging the categories of all splits into one list, by name.

use crate::error::{Error, Result};
use crate::names::normalize_name;
use crate::raw::{RawCategory, RawSplit};
use detr_core::{Category, Id, format_truncated_list};
use std::collections::{HashMap, HashSet};

/// The merged categories, with the ids that one split uses for them.
pub struct Classes {
    pub categories: Vec<Category>,
    /// The class index of each category id of the split.
    pub index_by_id: HashMap<Id, usize>,
}

impl Classes {
    /// Returns a warning if some names are equal or differ only in letter case.
    pub fn describe_duplicate_names(&self) -> Option<String> {
        let mut seen = HashSet::new();
        let names = self.categories.iter().map(|category| &category.name);
        let duplicates =
            format_truncated_list(names.filter(|name| !seen.insert(name.to_lowercase())), 5);
        (!duplicates.is_empty()).then(|| {
            format!("these classes have the name of another, but are not merged: {duplicates}")
        })
    }
}

/// Returns the [`Classes`] of each of `splits`. Classes are ordered by the first split that has
/// them, and then by their id in that split.
pub fn merge_categories<'a>(splits: impl Iterator<Item = &'a RawSplit>) -> Result<Vec<Classes>> {
    let mut merged = Vec::new();
    let ids_by_split = splits.map(|split| add_categories(&mut merged, split));
    let ids_by_split = ids_by_split.collect::<Result<Vec<_>>>()?;
    Ok(ids_by_split.iter().map(|id_by_class| create_classes(&merged, id_by_class)).collect())
}

/// Adds the new categories of `split` to `merged`, and returns the split's id of each class index.
fn add_categories(merged: &mut Vec<Category>, split: &RawSplit) -> Result<HashMap<usize, Id>> {
    let categories = list_categories(split)?;
    let previous_count = merged.len();
    let mut id_by_class = HashMap::new();
    for category in &categories {
        let existing_class = (0..previous_count)
            .find(|class| merged[*class].name == category.name && !id_by_class.contains_key(class));
        // A new name with the id of a name that this split lacks is ambiguous: it may be a renamed
        // class or a new one.
        let is_replaced = |other: &&Category| {
            other.id.to_canonical() == category.id.to_canonical()
                && categories.iter().all(|category| category.name != other.name)
        };
        if existing_class.is_none()
            && let Some(other) = merged[..previous_count].iter().find(is_replaced)
        {
            let reason = format!(
                "category {} is `{}` here but `{}` in another split",
                category.id, category.name, other.name
            );
            return Err(Error::file(&split.path, reason));
        }
        id_by_class.insert(existing_class.unwrap_or(merged.len()), category.id.clone());
        if existing_class.is_none() {
            let is_thing = category.isthing.is_none_or(|flag| flag.0);
            merged.push(Category {
                id: category.id.clone(),
                name: category.name.clone(),
                is_thing,
            });
        }
    }
    Ok(id_by_class)
}

/// Returns the distinct categories of `split` sorted by id, without unused supercategories.
fn list_categories(split: &RawSplit) -> Result<Vec<&RawCategory>> {
    let annotations = split.annotations.iter().filter(|annotation| annotation.has_geometry());
    let used_ids: HashSet<_> =
        annotations.map(|annotation| annotation.category_id.to_canonical()).collect();
    let is_class = |category: &&RawCategory| {
        used_ids.contains(&category.id.to_canonical()) || !is_supercategory(category, split)
    };
    let mut categories: Vec<_> = split.categories.iter().filter(is_class).collect();
    categories.sort_by_key(|category| category.id.to_canonical());
    categories.dedup_by(|a, b| a.id.to_canonical() == b.id.to_canonical() && a.name == b.name);
    if let Some([a, b]) =
        categories.array_windows().find(|[a, b]| a.id.to_canonical() == b.id.to_canonical())
    {
        let reason = format!("category {} is both `{}` and `{}`", a.id, a.name, b.name);
        return Err(Error::file(&split.path, reason));
    }
    Ok(categories)
}

/// Roboflow lists the project itself as a category, which is the supercategory of all others.
fn is_supercategory(category: &RawCategory, split: &RawSplit) -> bool {
    let is_child = |other: &RawCategory| {
        let parent_name = other.supercategory.as_deref();
        other.id != category.id
            && parent_name.is_some_and(|name| normalize_name(name) == category.name)
    };
    split.categories.iter().any(is_child)
}

/// Returns `merged` with the ids of one split.
fn create_classes(merged: &[Category], id_by_class: &HashMap<usize, Id>) -> Classes {
    let mut categories = merged.to_vec();
    let index_by_id: HashMap<_, _> =
        id_by_class.iter().map(|(&class, id)| (id.to_canonical(), class)).collect();
    for (class, category) in categories.iter_mut().enumerate() {
        match id_by_class.get(&class) {
            Some(id) => category.id = id.clone(),
            // The split lacks this class, and uses its id for another.
            None if index_by_id.contains_key(&category.id.to_canonical()) => {
                category.id = Id::Text(category.name.clone())
            }
            None => {}
        }
    }
    Classes { categories, index_by_id }
}

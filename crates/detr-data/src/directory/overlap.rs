//! Records that resolve to the same image file, within a split or across splits.

use super::file_tree::parse_path;
use super::locator::split_reversed;
use super::split::DirectorySplit;
use crate::raw::RawDataset;
use rayon::prelude::*;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

/// A record, by the index of its split and its index there.
type RecordIndex = (usize, usize);

/// Keeps every image of `val` and `test` out of `train`, and gives the records of one file in one
/// split the same name. Warnings are added to `raw_dataset`.
pub fn separate_splits(splits: &mut Vec<(String, DirectorySplit)>, raw_dataset: &mut RawDataset) {
    let mut groups = Vec::new();
    let mut duplicates = BTreeSet::new();
    for (path, mut group) in group_by_file(splits) {
        reject_other_images(splits, &path.to_string_lossy(), &mut group);
        for [(split, first), (next_split, next)] in group.array_windows().copied() {
            if split == next_split {
                let records = &mut splits[split].1.records;
                records[next].name = records[first].name.clone();
                duplicates.insert(records[first].name.clone());
            }
        }
        groups.push(group);
    }
    raw_dataset
        .add_warning("these image files are listed under more than one image id", duplicates);

    let find_split = |name: &str| splits.iter().position(|(actual, _)| actual == name);
    let Some(train) = find_split("train") else { return };
    let (mut removed, mut unused) = (HashSet::new(), Vec::new());
    for name in ["val", "test"] {
        let Some(scored_split) = find_split(name) else { continue };
        let shared =
            groups.iter().filter(|group| group.iter().any(|&(split, _)| split == scored_split));
        let shared = shared.flatten().filter(|&&(split, _)| split == train);
        let shared: HashSet<_> = shared.map(|&(_, index)| index).collect();
        if shared.is_empty() {
            continue;
        } else if shared.union(&removed).count() == splits[train].1.records.len() {
            unused.push(name);
            raw_dataset
                .warnings
                .push(format!("`{name}` duplicates the images of `train`, and is not used"));
        } else {
            let count = shared.len();
            raw_dataset
                .warnings
                .push(format!("{count} images of `{name}` are removed from `train`"));
            removed.extend(shared);
        }
    }
    if !removed.is_empty() {
        splits[train].1.retain_images(|index| !removed.contains(&index));
    }
    splits.retain(|(name, _)| !unused.contains(&&**name));
}

/// Returns the files that several records resolve to, each with those records in order. Only
/// records that share a file name are looked up on disk.
fn group_by_file(splits: &[(String, DirectorySplit)]) -> BTreeMap<PathBuf, Vec<RecordIndex>> {
    let mut names = Vec::new();
    for (split, (_, dataset)) in splits.iter().enumerate() {
        names.par_extend(
            dataset
                .records
                .par_iter()
                .enumerate()
                .map(|(index, record)| (record.get_file_name().to_lowercase(), (split, index))),
        );
    }
    names.par_sort_unstable();
    let collisions = names.par_chunk_by(|a, b| a.0 == b.0).filter(|chunk| chunk.len() > 1);
    let resolve = |&(_, (split, index)): &(String, RecordIndex)| {
        let DirectorySplit { records, locator, .. } = &splits[split].1;
        Some((locator.identify_file(&records[index].name)?, (split, index)))
    };
    let resolved: Vec<_> =
        collisions.flat_map(|chunk| chunk.par_iter().filter_map(resolve)).collect();
    let mut groups = HashMap::<_, Vec<_>>::new();
    resolved.into_iter().for_each(|(path, record)| groups.entry(path).or_default().push(record));
    groups.into_iter().filter(|(_, group)| group.len() > 1).collect()
}

/// Marks as missing each record of `group` that found the file at `path` only by a search, while a
/// record from another directory matches that file at least as well.
fn reject_other_images(
    splits: &mut [(String, DirectorySplit)],
    path: &str,
    group: &mut Vec<RecordIndex>,
) {
    let actual = split_reversed(path);
    let get_depth = |name: &[String]| name.iter().zip(&actual).take_while(|(a, b)| a == b).count();
    let names: BTreeSet<_> = group
        .iter()
        .map(|&(split, index)| split_reversed(&splits[split].1.records[index].name))
        .collect();
    group.retain(|&(split, index)| {
        let DirectorySplit { records, locator, .. } = &mut splits[split].1;
        let (name, components) = (&records[index].name, split_reversed(&records[index].name));
        let is_competing_name = |other: &Vec<String>| {
            !components.starts_with(other)
                && !other.starts_with(&components)
                && get_depth(other) >= get_depth(&components)
        };
        let is_rejected =
            names.iter().any(is_competing_name) && locator.find_exact(&parse_path(name)).is_none();
        if is_rejected {
            locator.rejected_names.insert(name.clone());
        }
        !is_rejected
    });
}

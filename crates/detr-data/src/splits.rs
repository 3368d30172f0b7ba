//! The splits of a data set, and the hold-out that replaces a missing validation split.

use crate::dataset::{Dataset, Record};
use crate::error::{Error, Result};
use detr_core::{Category, Seed, SegmentMap, format_truncated_list};
use image::RgbImage;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

/// One split of a data set.
#[derive(Clone)]
pub struct Split {
    /// `train`, `val`, `test`, or a description.
    pub name: String,
    /// The images and their annotations.
    pub dataset: Arc<dyn Dataset>,
}

impl Split {
    /// Returns a split called `name` that has only the images at `indices`, in that order.
    pub fn select_subset(&self, name: String, indices: Vec<usize>) -> Self {
        Self { name, dataset: Arc::new(Subset { dataset: self.dataset.clone(), indices }) }
    }
}

/// How validation images are taken from the training split when the data has no `val` split. No
/// method depends on a run's seed, so every run and evaluation makes the same choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HoldOut {
    /// About 10%, by a hash of each file name: an image's split does not depend on the others.
    #[default]
    Hash,
    /// 10% of a shuffled list, as format-1 runs chose it. It changes with the image count.
    Shuffle,
}

impl HoldOut {
    /// Returns the indices to hold out: at least one and never all, given two or more images.
    fn select_indices(self, dataset: &dyn Dataset) -> Vec<usize> {
        let mut indices: Vec<_> = (0..dataset.len()).collect();
        let (seed, hold_out_count) = (Seed(0).named("hold-out"), indices.len().div_ceil(10));
        if self == Self::Shuffle {
            indices.shuffle(&mut seed.create_rng());
            return indices.split_off(indices.len() - hold_out_count);
        }
        // File names are hashed, unless all are equal and only the directories differ.
        let key_functions: [fn(&Record) -> &str; 2] =
            [Record::get_file_name, |record| &record.name];
        let select = |get_key: fn(&Record) -> &str| {
            let compute_hash = |&index: &usize| seed.named(get_key(&dataset.record(index))).0;
            let hashes: Vec<_> = indices.iter().map(compute_hash).collect();
            let select_up_to = |limit| -> Vec<_> {
                indices.iter().copied().filter(|&index| hashes[index] <= limit).collect()
            };
            // The hashes of a few images may all be on one side of the limit.
            let min_hash = hashes.iter().copied().min()?;
            let limits = [min_hash.max(u64::MAX / 10), min_hash];
            limits.into_iter().map(select_up_to).find(|selected| selected.len() < hashes.len())
        };
        key_functions
            .into_iter()
            .find_map(select)
            .unwrap_or_else(|| Self::Shuffle.select_indices(dataset))
    }
}

/// Returns `train`, `val` or `test` if `word` is a spelling of it, such as `Valid` or `train2017`.
pub(crate) fn normalize_split_name(word: &str) -> Option<&'static str> {
    match word.to_lowercase().trim_end_matches(|c: char| c.is_ascii_digit()) {
        "train" | "training" => Some("train"),
        "val" | "valid" | "validation" => Some("val"),
        "test" | "testing" => Some("test"),
        _ => None,
    }
}

/// Returns the [normalised name](normalize_split_name) of the first word of `text` that has one.
pub(crate) fn find_split_name(text: &str) -> Option<&'static str> {
    text.split(|c: char| !c.is_alphanumeric()).find_map(normalize_split_name)
}

/// All splits of a data set.
#[derive(Clone)]
pub struct Splits(pub Vec<Split>);

impl Splits {
    /// Returns the split `name`, which may be another spelling, such as `validation` for `val`.
    pub fn find_split(&self, name: &str) -> Result<Split> {
        let find = |name: &str| self.0.iter().find(|split| split.name == name);
        find(name).or_else(|| find(normalize_split_name(name)?)).cloned().ok_or_else(|| {
            let names = format_truncated_list(self.0.iter().map(|split| &split.name), 20);
            Error::Invalid(format!("the data has no split `{name}`; it has: {names}"))
        })
    }

    /// Returns the training split: `train` or the only split, without the default [`HoldOut`] if
    /// there is no `val`.
    pub fn training(&self) -> Result<Split> {
        Ok(self.partition(HoldOut::default())?.0)
    }

    /// Returns `train` or the only split, with no image held out.
    pub fn get_full_training_split(&self) -> Result<Split> {
        if let [split] = &self.0[..] { Ok(split.clone()) } else { self.find_split("train") }
    }

    /// Returns the validation split: `val`, or else the default [`HoldOut`].
    pub fn validation(&self) -> Result<Split> {
        self.find_split("val").or_else(|_| self.get_disjoint_validation_split())
    }

    /// Like [`Splits::validation`], but disjoint from [`Splits::training`] even if `val` is the
    /// only split.
    pub fn get_disjoint_validation_split(&self) -> Result<Split> {
        Ok(self.partition(HoldOut::default())?.1)
    }

    /// Returns the training and the validation split: `train` and `val` if the data has both, and
    /// otherwise the two parts into which `hold_out` divides [`Splits::get_full_training_split`].
    pub fn partition(&self, hold_out: HoldOut) -> Result<(Split, Split)> {
        if let (Ok(train), Ok(val)) = (self.find_split("train"), self.find_split("val")) {
            return Ok((train, val));
        }
        let split = self.get_full_training_split()?;
        let (name, image_count) = (&split.name, split.dataset.len());
        if image_count < 2 {
            return Err(Error::Invalid(format!(
                "without both `train` and `val`, the split `{name}` needs at least 2 images so that one can be held out for validation, got {image_count}"
            )));
        }
        let mut validation_indices = hold_out.select_indices(&*split.dataset);
        validation_indices.sort_unstable();
        let is_training = |index: &usize| validation_indices.binary_search(index).is_err();
        let training_indices = (0..image_count).filter(is_training).collect();
        Ok((
            split.select_subset(format!("{name}, less the hold-out"), training_indices),
            split.select_subset(format!("a seeded hold-out of {name}"), validation_indices),
        ))
    }
}

/// The images of `dataset` at `indices`.
struct Subset {
    dataset: Arc<dyn Dataset>,
    indices: Vec<usize>,
}

impl Dataset for Subset {
    fn categories(&self) -> &[Category] {
        self.dataset.categories()
    }

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn record(&self, index: usize) -> Cow<'_, Record> {
        self.dataset.record(self.indices[index])
    }

    fn load_image(&self, index: usize) -> Result<RgbImage> {
        self.dataset.load_image(self.indices[index])
    }

    fn find_image_file(&self, index: usize) -> Option<PathBuf> {
        self.dataset.find_image_file(self.indices[index])
    }

    fn load_segment_map(&self, index: usize) -> Result<SegmentMap> {
        self.dataset.load_segment_map(self.indices[index])
    }

    fn area_thresholds(&self) -> [f64; 2] {
        self.dataset.area_thresholds()
    }

    fn warnings(&self) -> &[String] {
        self.dataset.warnings()
    }

    fn verify(&self) -> Result<()> {
        self.dataset.verify()
    }
}

//! Data augmentation: a [`Pipeline`] of [`Transform`]s turns an image of a data set and its
//! annotations into a training [`Sample`].

mod annotated_image;
mod builtin;
mod lazy_mask;
mod pipeline;
mod transform;

pub use annotated_image::{AnnotatedImage, Instance};
pub use builtin::{HorizontalFlip, RandomCrop, RandomResize, create_transform_registry};
pub use lazy_mask::LazyMask;
pub use pipeline::{Pipeline, Sample};
pub use transform::{SampleOptions, Transform, TransformContext};

use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::resize::Resize;
use detr_core::{Part, Registry, Seed};
use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::fmt;

/// An augmentation preset: a fixed list of built-in transforms with their default settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[doc(alias = "preset")]
pub enum Augment {
    /// [`HorizontalFlip`], [`RandomCrop`] and [`RandomResize`], as in the paper.
    #[default]
    Paper,
    /// [`HorizontalFlip`], then the resize of evaluation.
    Flip,
    /// Only the resize of evaluation.
    None,
}

impl Augment {
    /// Returns the pipeline of this preset.
    pub fn to_pipeline(self) -> Pipeline {
        let flip: Box<dyn Transform> = Box::new(HorizontalFlip::default());
        Pipeline::from_valid(match self {
            Self::Paper => {
                vec![flip, Box::new(RandomCrop::default()), Box::new(RandomResize::default())]
            }
            Self::Flip => vec![flip],
            Self::None => Vec::new(),
        })
    }

    /// Loads and augments image `index` of `dataset`: [`Pipeline::load_sample`] without tiles.
    pub fn sample(
        self,
        dataset: &dyn Dataset,
        index: usize,
        resize: Resize,
        with_masks: bool,
        seed: Seed,
    ) -> Result<Sample> {
        self.sample_with_tiles(dataset, index, resize, with_masks, 0, seed)
    }

    /// Like [`Augment::sample`], with a [`SampleOptions::tile_side`].
    pub fn sample_with_tiles(
        self,
        dataset: &dyn Dataset,
        index: usize,
        resize: Resize,
        with_masks: bool,
        tile_side: usize,
        seed: Seed,
    ) -> Result<Sample> {
        let options = SampleOptions { resize, with_masks, tile_side, ..SampleOptions::default() };
        self.to_pipeline().load_sample(dataset, index, options, seed)
    }
}

/// The value of a recipe's `train.augment`: the name of a preset, or a list of transforms.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum AugmentConfig {
    /// A preset, such as `"paper"`.
    Preset(Augment),
    /// Registered transforms in the order of application, such as `[{ kind = "horizontal-flip" }]`.
    Transforms(Vec<Part>),
}

impl AugmentConfig {
    /// Builds the pipeline from the transforms in `registry`. Fails on an unknown kind or an
    /// invalid setting.
    pub fn build(&self, registry: &Registry<dyn Transform>) -> Result<Pipeline> {
        match self {
            Self::Preset(preset) => Ok(preset.to_pipeline()),
            Self::Transforms(parts) => {
                let transforms = parts.iter().map(|part| registry.parse_config(part));
                Pipeline::new(transforms.collect::<Result<_, _>>().map_err(Error::invalid)?)
            }
        }
    }

    /// Writes out the default settings of each transform. Fails where [`AugmentConfig::build`]
    /// does.
    pub fn fill_defaults(&mut self, registry: &Registry<dyn Transform>) -> Result<()> {
        if let Self::Transforms(parts) = self {
            parts
                .iter_mut()
                .try_for_each(|part| registry.fill_defaults(part))
                .map_err(Error::invalid)?;
        }
        self.build(registry).map(drop)
    }
}

impl Default for AugmentConfig {
    fn default() -> Self {
        Self::Preset(Augment::default())
    }
}

// A derived, untagged implementation would not report the valid presets or the invalid entry.
impl<'de> Deserialize<'de> for AugmentConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AugmentConfigVisitor)
    }
}

struct AugmentConfigVisitor;

impl<'de> Visitor<'de> for AugmentConfigVisitor {
    type Value = AugmentConfig;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("`paper`, `flip`, `none`, or a list of tables that each have a `kind`")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<AugmentConfig, E> {
        Augment::deserialize(StrDeserializer::new(name)).map(AugmentConfig::Preset)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, parts: A) -> Result<AugmentConfig, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(parts)).map(AugmentConfig::Transforms)
    }
}

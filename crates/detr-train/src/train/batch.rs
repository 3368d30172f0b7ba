//! Batches of augmented training images.

use crate::recipe::Recipe;
use anyhow::Result;
use candle_core::Device;
use detr_core::{Registry, Seed, Target};
use detr_data::{Augment, Dataset, Pipeline, Sample, SampleOptions, Transform, get_image_size};
use detr_nn::FeatureMap;
use rayon::prelude::*;

/// The images of one forward pass, and their targets.
pub struct Batch {
    /// The normalised and padded images, `[batch, height, width, 3]`.
    pub images: FeatureMap,
    /// One target for each image.
    pub targets: Vec<Target>,
}

impl Batch {
    /// Loads one batch, as [`BatchLoader::load`] does. `recipe` may name only built-in transforms.
    pub fn load(
        dataset: &dyn Dataset,
        indices: &[usize],
        recipe: &Recipe,
        epoch: usize,
        device: &Device,
    ) -> Result<Self> {
        let transforms = detr_data::create_transform_registry();
        BatchLoader::new(recipe, &transforms, device)?.load(dataset, indices, epoch)
    }

    /// Collates `samples`, whose images may differ in size, into a batch on `device`.
    pub fn from_samples(samples: Vec<Sample>, device: &Device) -> Result<Self> {
        let images = stack_images(&samples, device)?;
        let targets = samples.into_iter().map(|sample| sample.target).collect();
        Ok(Self { images, targets })
    }

    /// Collates borrowed `samples`, and clones their targets.
    pub(crate) fn from_sample_slice(samples: &[Sample], device: &Device) -> Result<Self> {
        let targets = samples.iter().map(|sample| sample.target.clone()).collect();
        Ok(Self { images: stack_images(samples, device)?, targets })
    }
}

/// Decodes, augments and collates images as a recipe specifies.
pub struct BatchLoader {
    pipeline: Pipeline,
    options: SampleOptions,
    seed: Seed,
    device: Device,
}

impl BatchLoader {
    /// Builds the recipe's `train.augment` from `transforms`, which is usually `lab.transforms`.
    pub fn new(
        recipe: &Recipe,
        transforms: &Registry<dyn Transform>,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            pipeline: recipe.train.augment.build(transforms)?,
            options: SampleOptions {
                resize: recipe.image_size,
                format: recipe.model.input,
                with_masks: recipe.model.masks.is_some(),
                tile_side: recipe.model.tile_size,
            },
            seed: Seed(recipe.seed).named("augment"),
            device: device.clone(),
        })
    }

    /// Returns a loader that only resizes, as evaluation does, and loads no masks.
    pub(crate) fn without_augmentation(recipe: &Recipe, device: &Device) -> Self {
        Self {
            pipeline: Augment::None.to_pipeline(),
            options: SampleOptions {
                resize: recipe.image_size,
                format: recipe.model.input,
                ..SampleOptions::default()
            },
            seed: Seed(0),
            device: device.clone(),
        }
    }

    /// Loads the images at `indices` of `dataset` in parallel. An image's augmentation depends only
    /// on the recipe's seed, `epoch` and its index.
    pub fn load(&self, dataset: &dyn Dataset, indices: &[usize], epoch: usize) -> Result<Batch> {
        let seed = self.seed.fold_in(epoch as u64);
        let load_sample = |&index: &usize| {
            self.pipeline.load_sample(dataset, index, self.options, seed.fold_in(index as u64))
        };
        Batch::from_samples(
            indices.par_iter().map(load_sample).collect::<Result<_, _>>()?,
            &self.device,
        )
    }
}

fn stack_images(samples: &[Sample], device: &Device) -> Result<FeatureMap> {
    let images: Vec<_> = samples
        .iter()
        .map(|sample| (&**sample.picture.as_raw(), get_image_size(&sample.picture)))
        .collect();
    Ok(FeatureMap::from_pictures(&images, device)?)
}

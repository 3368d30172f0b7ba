//! A model's parameter count and computational cost.

use super::lab::Lab;
use super::learner::Learner;
use crate::recipe::{Catalog, Recipe};
use anyhow::Result;
use candle_core::Device;
use detr_core::{Category, Seed};
use detr_nn::{FeatureMap, Params, frozen};
use serde::Serialize;

/// The parameter count and GFLOPs of a recipe's model.
#[derive(Clone, Debug, Serialize)]
pub struct ModelSize {
    /// The number of trainable parameters.
    #[serde(rename = "parameters")]
    pub parameter_count: usize,
    /// Billions of multiply-adds for one image, as the paper counts them.
    pub gflops: f64,
    /// Whether `gflops` is a lower bound, because the count of some part is partial.
    pub is_partial: bool,
    /// That image's width and height.
    #[serde(rename = "picture")]
    pub image_size: [usize; 2],
    /// The counts of each part. A mask head's GFLOPs are for one query.
    pub parts: Vec<PartSize>,
}

/// The parameter count and GFLOPs of one part of a model.
#[derive(Clone, Debug, Serialize)]
pub struct PartSize {
    /// The prefix of its parameters' names.
    pub name: &'static str,
    /// The number of trainable parameters.
    #[serde(rename = "parameters")]
    pub parameter_count: usize,
    /// Billions of multiply-adds.
    pub gflops: f64,
    /// Whether `gflops` is a lower bound. Only the ops of `detr-nn` are counted, and a plug-in may use others.
    pub is_partial: bool,
}

impl ModelSize {
    /// Builds the model for `categories`, and runs it on one image with the data's typical aspect ratio.
    pub fn measure(lab: &Lab, recipe: &Recipe, categories: &[Category]) -> Result<Self> {
        let blueprint = recipe.to_blueprint(categories);
        let params = Learner::create_params(recipe, &Device::Cpu);
        blueprint.build(&lab.parts, params.builder())?;
        let constants = Params::new(Seed(0), &Device::Cpu).with_values(params.values());
        let model = blueprint.build(&lab.parts, frozen(constants.builder()))?;

        let typical_size = lab.get_dataset_config(recipe)?.get_typical_image_size();
        let size = recipe.model.input.compute_input_size(recipe.image_size, typical_size);
        let image =
            FeatureMap::from_pictures(&[(&vec![128; 3 * size.area()], size)], &Device::Cpu)?;
        let trainable = params.trainable();
        let partial_parts = recipe.model.list_partially_counted_parts(&lab.parts)?;
        let to_part_size = |(name, multiply_adds): (&'static str, u64)| {
            let weights = trainable.iter().filter(|(key, _)| detr::get_part_prefix(key) == name);
            PartSize {
                name,
                parameter_count: weights.map(|(_, weight)| weight.elem_count()).sum(),
                gflops: multiply_adds as f64 / 1e9,
                is_partial: partial_parts.contains(&name),
            }
        };
        let parts: Vec<_> =
            model.count_multiply_adds(&image)?.into_iter().map(to_part_size).collect();
        Ok(Self {
            parameter_count: parts.iter().map(|part| part.parameter_count).sum(),
            gflops: parts.iter().map(|part| part.gflops).sum(),
            is_partial: !partial_parts.is_empty(),
            image_size: [size.width, size.height],
            parts,
        })
    }
}

//! The traits that every mask head implements.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::Part;
use detr_nn::{FeatureMap, Level, PredictionSet, Query};

/// The detector's outputs for one batch. Feature maps are `[batch, height, width, channels]`.
#[derive(Clone, Copy)]
pub struct MaskInputs<'a> {
    /// The backbone's feature maps, from fine to coarse.
    pub levels: &'a [FeatureMap],
    /// The coarsest feature map, projected to the transformer's width.
    pub projected: &'a FeatureMap,
    /// The encoder's output.
    pub memory: &'a FeatureMap,
    /// The decoder's final predictions.
    pub predictions: &'a PredictionSet,
}

/// Predicts a mask for each selected query.
pub trait MaskHead: Send + Sync {
    /// Returns `[queries, height, width]` mask logits that span the padded images, at any resolution.
    /// `queries` is not empty.
    fn forward(&self, inputs: MaskInputs, queries: &[Query]) -> Result<Tensor>;
}

/// The config of a [`MaskHead`].
pub trait MaskHeadConfig {
    /// Builds the mask head for a backbone with these `levels`, and a transformer with `width`
    /// channels (`d_model`) and `head_count` attention heads.
    fn build(
        &self,
        levels: &[Level],
        width: usize,
        head_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn MaskHead>>;

    /// Edits `part`, which holds all the settings of this config, so that the head needs at most
    /// `level_count` feature maps. Fine-tuning calls it when it adds the head to a trained detector.
    fn fit_to_level_count(&self, _part: &mut Part, _level_count: usize) {}

    /// Returns whether [`detr_nn::ops`] runs all of the head's convolutions and linear layers. If not,
    /// its GFLOP count is reported as partial.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

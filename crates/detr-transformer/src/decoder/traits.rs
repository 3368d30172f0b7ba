use crate::dimensions::Dimensions;
use crate::sublayer::LayerConfig;
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Pass, PredictionSet, SettingEffect, Transfer};

/// Maps the memory to predictions. It owns the object queries and the prediction heads.
pub trait Decoder: Send + Sync {
    /// Returns one or more sets of predictions, of which the last holds the final predictions.
    /// `memory` is `[batch, height, width, channels]` in f32, and `positions` is its additive
    /// position encoding, whose batch size may be 1.
    fn forward(
        &self,
        memory: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>>;

    /// Like [`Decoder::forward`], for one or more levels. The model calls this method. The default
    /// accepts one level, and does not use [`Tokens::transform`].
    fn forward_tokens(&self, memory: &Tokens, pass: &mut Pass) -> Result<Vec<PredictionSet>> {
        self.forward(&memory.get_only_level("model.decoder")?, memory.positions.as_ref(), pass)
    }
}

/// The settings of a [`Decoder`].
pub trait DecoderConfig {
    /// Builds a decoder for `class_count` classes, not counting no-object.
    fn build(
        &self,
        dimensions: &Dimensions,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>>;

    /// Like [`DecoderConfig::build`], with the recipe's attention, feed-forward network and norm.
    /// The model calls this method. The default uses only the dimensions.
    fn build_with_layers(
        &self,
        layers: &LayerConfig,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>> {
        self.build(&layers.dimensions, class_count, vb)
    }

    /// Returns the number of object queries in inference, if it is fixed.
    #[doc(alias = "get_query_count", alias = "num_queries")]
    fn queries(&self) -> Option<usize> {
        None
    }

    /// Returns the key of the setting that is [`DecoderConfig::queries`], if there is one.
    /// Fine-tuning raises it for images with many objects.
    fn get_query_count_key(&self) -> Option<&'static str> {
        None
    }

    /// Returns the number of object queries in training, over all groups, if it is fixed.
    fn count_training_queries(&self) -> Option<usize> {
        self.queries()
    }

    /// Returns the number of layers that record their weights as
    /// [`AttentionSite::Cross`](detr_nn::AttentionSite::Cross).
    fn count_attention_layers(&self) -> usize {
        0
    }

    /// Whether it may return [auxiliary](PredictionSet::auxiliary) sets.
    fn has_auxiliary_outputs(&self) -> bool {
        true
    }

    /// Returns how fine-tuning initialises the parameter `name`, given without the prefix.
    ///
    /// By default, parameters under a module named `class_head` keep their rows by class name, those
    /// under the top-level module `training` are reinitialised, and [`Transfer::from_name`] decides
    /// the rest.
    fn get_transfer(&self, name: &str) -> Transfer {
        get_default_transfer(name)
    }

    /// Returns what a change of the setting `key` means for trained weights.
    fn get_setting_effect(&self, _key: &str) -> SettingEffect {
        SettingEffect::ChangesArchitecture
    }

    /// Lists the settings that have no effect, given the others and whether the model has a
    /// position encoding.
    fn list_inert_keys(&self, _has_positions: bool) -> &'static [&'static str] {
        &[]
    }

    /// Lists the settings that may differ from their defaults in an export to transformers' DETR.
    fn list_exportable_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether [`detr_nn::ops`] runs all of its matrix products, so that its GFLOP count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

/// The default of [`DecoderConfig::get_transfer`].
pub fn get_default_transfer(name: &str) -> Transfer {
    if name.starts_with("training.") {
        Transfer::TrainingOnly
    } else if name.rsplit('.').skip(1).any(|module| module == "class_head") {
        Transfer::RowsByClass
    } else {
        Transfer::from_name(name)
    }
}

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Level, Normalisation, Pass, SettingEffect, Transfer};
use std::collections::BTreeMap;

/// A network that computes feature maps from images.
pub trait Backbone: Send + Sync {
    /// The channels and the stride of each output of [`Backbone::forward`], from fine to coarse.
    fn levels(&self) -> Vec<Level>;

    /// Maps normalised `images`, `[batch, height, width, 3]` in f32, to one feature map for each
    /// level, `[batch, height / stride, width / stride, channels]`.
    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>>;

    /// Returns the normalisation that the model applies to the images before [`Backbone::forward`].
    fn get_input_normalisation(&self) -> Normalisation {
        Normalisation::IMAGENET
    }
}

/// The settings of a [`Backbone`].
pub trait BackboneConfig {
    /// Builds the backbone, with parameters from `vb`.
    fn build(&self, vb: VarBuilder) -> Result<Box<dyn Backbone>>;

    /// The Hub id or the path of the safetensors file that initialises the backbone, if any.
    fn pretrained(&self) -> Option<String> {
        None
    }

    /// Maps the tensors of the [`BackboneConfig::pretrained`] file to the backbone's parameter
    /// names, without the prefix `backbone.`. The result must cover exactly those parameters.
    ///
    /// Keep PyTorch's layouts: a [`detr_nn::Conv2d`] permutes its own kernel. The default keeps the
    /// names, and drops the classifier `fc` and batch norm's `num_batches_tracked`.
    fn convert_pretrained(
        &self,
        mut tensors: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        tensors
            .retain(|name, _| !name.starts_with("fc.") && !name.ends_with("num_batches_tracked"));
        Ok(tensors)
    }

    /// Returns the key of the setting that counts frozen stages, if there is one. It is set to 0
    /// when the backbone has no pretrained weights.
    fn get_frozen_stages_key(&self) -> Option<&'static str> {
        None
    }

    /// Returns the number of layers that follow the parameter `name`, given without the prefix.
    /// Layer-wise decay multiplies its learning rate by that power of `optimizer.layer_decay`.
    fn count_later_layers(&self, _name: &str) -> usize {
        0
    }

    /// Returns how fine-tuning initialises the parameter `name`, given without the prefix.
    fn get_transfer(&self, name: &str) -> Transfer {
        Transfer::from_name(name)
    }

    /// Returns what a change of the setting `key` means for trained weights.
    fn get_setting_effect(&self, _key: &str) -> SettingEffect {
        SettingEffect::ChangesArchitecture
    }

    /// Lists the settings that may differ from their defaults in an export to transformers' DETR.
    fn list_exportable_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether [`detr_nn::ops`] runs all of its matrix products and convolutions, so that its GFLOP
    /// count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

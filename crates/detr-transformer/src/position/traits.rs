use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{Padding, SettingEffect, Transfer};
use std::sync::Arc;

/// Maps the projected queries or keys of the image tokens, `[batch, tokens, heads, head_width]` in
/// f32, to a tensor of the same shape. A rotary encoding is such a function.
pub type QueryKeyTransform = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// Encodes the position of each image token: as a tensor to add, as a transform of the projected
/// queries and keys, or as both.
pub trait PositionEncoding: Send + Sync {
    /// Returns the additive encoding of one feature map, `[batch, height, width, channels]` in f32,
    /// if there is one. The batch size may be 1 if all images share the encoding.
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>>;

    /// Returns the transform for the concatenated tokens of `levels`, if there is one. It is created
    /// once for each forward pass, and applied to the queries and keys of the encoder's
    /// self-attention, and to the keys of cross-attention.
    fn create_query_key_transform(&self, _levels: &[Padding]) -> Result<Option<QueryKeyTransform>> {
        Ok(None)
    }
}

/// The settings of a [`PositionEncoding`].
pub trait PositionConfig {
    /// Builds an encoding with `width` channels, for feature maps whose sides are at most `max_side`.
    fn build(
        &self,
        width: usize,
        max_side: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn PositionEncoding>>;

    /// Whether the encoding carries any information. If not, the settings that say where it is
    /// applied have no effect.
    fn encodes_positions(&self) -> bool {
        true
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

    /// Whether [`detr_nn::ops`] runs all of its matrix products, so that its GFLOP count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

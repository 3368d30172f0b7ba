//! Decoders: the paper's, and the conditional and deformable ones, whose queries have reference points or anchors.

mod conditional;
mod conditional_layer;
mod config;
mod deformable;
mod denoising;
mod layer;
mod paper;
mod proposals;
mod queries;
mod traits;

pub use config::TransformerDecoderConfig;
pub use traits::{Decoder, DecoderConfig};

use crate::dimensions::Dimensions;
use crate::sublayer::LayerConfig;
use candle_core::Result;
use candle_nn::VarBuilder;
use conditional::ConditionalDecoder;
use deformable::DeformableDecoder;
use detr_core::Registry;
use detr_nn::{SettingEffect, Transfer};
use paper::TransformerDecoder;

/// Returns a registry of the built-in decoder, `transformer`.
pub fn create_decoder_registry() -> Registry<dyn DecoderConfig> {
    let mut registry = Registry::<dyn DecoderConfig>::new("decoder");
    registry.register::<TransformerDecoderConfig>("transformer", |config| Box::new(config));
    registry
}

impl DecoderConfig for TransformerDecoderConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>> {
        self.build_with_layers(&LayerConfig::new(*dimensions), class_count, vb)
    }

    fn build_with_layers(
        &self,
        layers: &LayerConfig,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>> {
        layers.dimensions.check("model.decoder.layers", self.layers)?;
        self.check()?;
        Ok(match self.conditional {
            false if self.deformable => {
                Box::new(DeformableDecoder::new(*self, layers, class_count, vb)?)
            }
            false => Box::new(TransformerDecoder::new(*self, layers, class_count, vb)?),
            true => Box::new(ConditionalDecoder::new(*self, layers, class_count, vb)?),
        })
    }

    fn queries(&self) -> Option<usize> {
        Some(self.queries)
    }

    fn get_query_count_key(&self) -> Option<&'static str> {
        Some("queries")
    }

    fn count_training_queries(&self) -> Option<usize> {
        Some(self.queries.saturating_mul(self.groups))
    }

    fn count_attention_layers(&self) -> usize {
        self.layers
    }

    fn has_auxiliary_outputs(&self) -> bool {
        self.layers != 1
    }

    fn get_transfer(&self, name: &str) -> Transfer {
        // The only row of an objectness head belongs to no class.
        if name.contains(".objectness.") {
            Transfer::Whole
        } else {
            traits::get_default_transfer(name)
        }
    }

    fn get_setting_effect(&self, key: &str) -> SettingEffect {
        match key {
            "queries" | "groups" | "denoising" | "contrastive" | "look_forward_twice" => {
                SettingEffect::Compatible
            }
            // Logits that were trained for a softmax are not calibrated for a sigmoid.
            "scoring" => SettingEffect::ReplacesClassHead,
            _ => SettingEffect::ChangesArchitecture,
        }
    }

    fn list_inert_keys(&self, has_positions: bool) -> &'static [&'static str] {
        if has_positions { &[] } else { &["memory_positions"] }
    }

    fn list_exportable_keys(&self) -> &'static [&'static str] {
        // Only training uses `groups`, and only a conditional decoder uses `temperature`.
        &["layers", "queries", "groups", "temperature"]
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

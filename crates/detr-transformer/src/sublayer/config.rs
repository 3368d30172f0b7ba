use super::attention::AttentionConfig;
use super::deformable::DeformableConfig;
use super::feed_forward::{FeedForwardConfig, MlpConfig};
use super::multi_head::MultiHeadConfig;
use super::norm::{LayerNormConfig, NormConfig};
use crate::dimensions::Dimensions;
use detr_core::Registry;

/// What the layers of an encoder and a decoder are built from.
pub struct LayerConfig {
    /// The widths, the head count, the dropout rate and the placement of the norms.
    pub dimensions: Dimensions,
    /// The number of feature maps that the transformer attends over.
    pub level_count: usize,
    /// The self-attention of each encoder layer.
    pub encoder_self_attention: Box<dyn AttentionConfig>,
    /// The self-attention of each decoder layer.
    pub decoder_self_attention: Box<dyn AttentionConfig>,
    /// The cross-attention of each decoder layer.
    pub cross_attention: Box<dyn AttentionConfig>,
    /// The feed-forward network of each layer.
    pub ffn: Box<dyn FeedForwardConfig>,
    /// The norm of each sublayer, and the final norms.
    pub norm: Box<dyn NormConfig>,
}

impl LayerConfig {
    /// Returns the paper's layers with these `dimensions`, over one feature map.
    pub fn new(dimensions: Dimensions) -> Self {
        Self {
            dimensions,
            level_count: 1,
            encoder_self_attention: Box::new(MultiHeadConfig {}),
            decoder_self_attention: Box::new(MultiHeadConfig {}),
            cross_attention: Box::new(MultiHeadConfig {}),
            ffn: Box::new(MlpConfig {}),
            norm: Box::new(LayerNormConfig {}),
        }
    }
}

/// Returns a registry of the built-in attentions: `multi-head` and `deformable`.
pub fn create_attention_registry() -> Registry<dyn AttentionConfig> {
    let mut registry = Registry::<dyn AttentionConfig>::new("attention");
    registry.register::<MultiHeadConfig>("multi-head", |config| Box::new(config));
    registry.register::<DeformableConfig>("deformable", |config| Box::new(config));
    registry
}

/// Returns a registry of the built-in feed-forward network, `mlp`.
pub fn create_feed_forward_registry() -> Registry<dyn FeedForwardConfig> {
    let mut registry = Registry::<dyn FeedForwardConfig>::new("feed-forward network");
    registry.register::<MlpConfig>("mlp", |config| Box::new(config));
    registry
}

/// Returns a registry of the built-in norm, `layer-norm`.
pub fn create_norm_registry() -> Registry<dyn NormConfig> {
    let mut registry = Registry::<dyn NormConfig>::new("norm");
    registry.register::<LayerNormConfig>("layer-norm", |config| Box::new(config));
    registry
}

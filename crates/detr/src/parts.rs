use detr_backbone::{BackboneConfig, NeckConfig};
use detr_core::Registry;
use detr_panoptic::MaskHeadConfig;
use detr_transformer::{
    AttentionConfig, DecoderConfig, EncoderConfig, FeedForwardConfig, NormConfig, PositionConfig,
};

/// The registries of the parts that a [`Blueprint`](crate::Blueprint) may name. The default holds
/// the built-in parts; register your own beside them.
pub struct Parts {
    /// For `model.backbone`.
    pub backbones: Registry<dyn BackboneConfig>,
    /// For `model.neck`.
    pub necks: Registry<dyn NeckConfig>,
    /// For `model.position`.
    pub positions: Registry<dyn PositionConfig>,
    /// For `model.encoder`.
    pub encoders: Registry<dyn EncoderConfig>,
    /// For `model.decoder`.
    pub decoders: Registry<dyn DecoderConfig>,
    /// For the three attentions of `model.sublayers`.
    pub attentions: Registry<dyn AttentionConfig>,
    /// For `model.sublayers.ffn`.
    pub ffns: Registry<dyn FeedForwardConfig>,
    /// For `model.sublayers.norm`.
    pub norms: Registry<dyn NormConfig>,
    /// For `model.masks`.
    pub mask_heads: Registry<dyn MaskHeadConfig>,
}

impl Default for Parts {
    fn default() -> Self {
        Self {
            backbones: detr_backbone::create_backbone_registry(),
            necks: detr_backbone::create_neck_registry(),
            positions: detr_transformer::create_position_registry(),
            encoders: detr_transformer::create_encoder_registry(),
            decoders: detr_transformer::create_decoder_registry(),
            attentions: detr_transformer::create_attention_registry(),
            ffns: detr_transformer::create_feed_forward_registry(),
            norms: detr_transformer::create_norm_registry(),
            mask_heads: detr_panoptic::registry(),
        }
    }
}

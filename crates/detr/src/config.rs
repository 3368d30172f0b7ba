use crate::error::{Error, Result};
use crate::parts::Parts;
use detr_backbone::{BackboneConfig, NeckConfig, ProjectionConfig};
use detr_core::Part;
use detr_data::InputFormat;
use detr_panoptic::MaskHeadConfig;
use detr_transformer::{DecoderConfig, Dimensions, EncoderConfig, LayerConfig, PositionConfig};
use serde::{Deserialize, Serialize};

const DEFAULT_NECK: &str = "projection";

/// The `[model]` table of a recipe. The default is the paper's DETR-R50.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    /// Whether the default neck fuses the backbone's last two feature maps, at the finer stride.
    pub fused_maps: bool,
    /// Under sigmoid scoring, the number of (query, class) pairs that become detections.
    #[serde(rename = "top")]
    pub top_k: usize,
    /// The side of the tiles of tiled inference, in pixels of the original image; 0 disables it.
    #[serde(rename = "tile")]
    pub tile_size: usize,
    /// The model's requirements on the size of its input.
    pub input: InputFormat,
    /// The hyperparameters that the encoder and the decoder share.
    pub transformer: Dimensions,
    /// The backbone.
    pub backbone: Part,
    /// The neck, between the backbone and the encoder.
    pub neck: Part,
    /// The spatial position encoding.
    pub position: Part,
    /// The encoder.
    pub encoder: Part,
    /// The decoder, with its object queries and prediction heads.
    pub decoder: Part,
    /// The modules inside the layers of the encoder and the decoder.
    pub sublayers: SublayersConfig,
    /// The mask head, if there is one.
    pub masks: Option<Part>,
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self {
            fused_maps: false,
            top_k: 100,
            tile_size: 0,
            input: InputFormat::default(),
            transformer: Dimensions::default(),
            backbone: Part::new("resnet"),
            neck: Part::new(DEFAULT_NECK),
            position: Part::new("sine"),
            encoder: Part::new("transformer"),
            decoder: Part::new("transformer"),
            sublayers: SublayersConfig::default(),
            masks: None,
        }
    }
}

/// The `[model.sublayers]` table of a recipe. The default is the paper's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SublayersConfig {
    /// The self-attention of each encoder layer.
    pub encoder_self_attention: Part,
    /// The self-attention of each decoder layer.
    pub decoder_self_attention: Part,
    /// The cross-attention of each decoder layer.
    pub cross_attention: Part,
    /// The feed-forward network of each layer.
    pub ffn: Part,
    /// The norm of each sublayer, and the final norms of the encoder and the decoder.
    pub norm: Part,
}

impl Default for SublayersConfig {
    fn default() -> Self {
        Self {
            encoder_self_attention: Part::new("multi-head"),
            decoder_self_attention: Part::new("multi-head"),
            cross_attention: Part::new("multi-head"),
            ffn: Part::new("mlp"),
            norm: Part::new("layer-norm"),
        }
    }
}

/// The typed config of each part of a [`ModelConfig`].
pub(crate) struct PartConfigs {
    pub backbone: Box<dyn BackboneConfig>,
    pub neck: Box<dyn NeckConfig>,
    pub position: Box<dyn PositionConfig>,
    pub encoder: Box<dyn EncoderConfig>,
    pub decoder: Box<dyn DecoderConfig>,
    /// Its `level_count` is 1 until the neck is built.
    pub layers: LayerConfig,
    pub mask_head: Option<Box<dyn MaskHeadConfig>>,
}

impl ModelConfig {
    /// Lists each part with its dotted key under `model`. The mask head, if any, is last.
    pub fn list_parts(&self) -> Vec<(&'static str, &Part)> {
        let parts = [
            ("backbone", &self.backbone),
            ("neck", &self.neck),
            ("position", &self.position),
            ("encoder", &self.encoder),
            ("decoder", &self.decoder),
            ("sublayers.encoder_self_attention", &self.sublayers.encoder_self_attention),
            ("sublayers.decoder_self_attention", &self.sublayers.decoder_self_attention),
            ("sublayers.cross_attention", &self.sublayers.cross_attention),
            ("sublayers.ffn", &self.sublayers.ffn),
            ("sublayers.norm", &self.sublayers.norm),
        ];
        parts.into_iter().chain(self.masks.iter().map(|part| ("masks", part))).collect()
    }

    /// Fills in the default of every setting that a part omits.
    pub fn fill_defaults(&mut self, parts: &Parts) -> Result<()> {
        parts.backbones.fill_defaults(&mut self.backbone)?;
        parts.necks.fill_defaults(&mut self.neck)?;
        parts.positions.fill_defaults(&mut self.position)?;
        parts.encoders.fill_defaults(&mut self.encoder)?;
        parts.decoders.fill_defaults(&mut self.decoder)?;
        parts.attentions.fill_defaults(&mut self.sublayers.encoder_self_attention)?;
        parts.attentions.fill_defaults(&mut self.sublayers.decoder_self_attention)?;
        parts.attentions.fill_defaults(&mut self.sublayers.cross_attention)?;
        parts.ffns.fill_defaults(&mut self.sublayers.ffn)?;
        parts.norms.fill_defaults(&mut self.sublayers.norm)?;
        Ok(self.masks.iter_mut().try_for_each(|masks| parts.mask_heads.fill_defaults(masks))?)
    }

    /// Looks up each part in `parts`, and parses its settings.
    pub(crate) fn parse_parts(&self, parts: &Parts) -> Result<PartConfigs> {
        let sublayers = &self.sublayers;
        Ok(PartConfigs {
            backbone: parts.backbones.parse_config(&self.backbone)?,
            neck: self.parse_neck(parts)?,
            position: parts.positions.parse_config(&self.position)?,
            encoder: parts.encoders.parse_config(&self.encoder)?,
            decoder: parts.decoders.parse_config(&self.decoder)?,
            layers: LayerConfig {
                dimensions: self.transformer,
                level_count: 1,
                encoder_self_attention: parts
                    .attentions
                    .parse_config(&sublayers.encoder_self_attention)?,
                decoder_self_attention: parts
                    .attentions
                    .parse_config(&sublayers.decoder_self_attention)?,
                cross_attention: parts.attentions.parse_config(&sublayers.cross_attention)?,
                ffn: parts.ffns.parse_config(&sublayers.ffn)?,
                norm: parts.norms.parse_config(&sublayers.norm)?,
            },
            mask_head: self
                .masks
                .as_ref()
                .map(|part| parts.mask_heads.parse_config(part))
                .transpose()?,
        })
    }

    fn parse_neck(&self, parts: &Parts) -> Result<Box<dyn NeckConfig>> {
        let neck = parts.necks.parse_config(&self.neck)?;
        match (self.fused_maps, self.neck.kind.as_str()) {
            (false, _) => Ok(neck),
            (true, DEFAULT_NECK) => Ok(Box::new(ProjectionConfig { has_lateral: true })),
            (true, kind) => Err(Error::Invalid(format!(
                "`model.fused_maps` needs `model.neck.kind` to be `{DEFAULT_NECK}`, got `{kind}`"
            ))),
        }
    }
}

use crate::dimensions::{AddedAt, Dimensions, NormPlacement};
use crate::mlp::Mlp;
use crate::sublayer::{AttentionSublayer, FeedForwardSublayer, LayerConfig, Norm, add_positions};
use crate::tokens::{Tokens, iter_token_centres};
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::Registry;
use detr_nn::{
    AttentionSite, Branch, FeatureMap, Pass, SettingEffect, Transfer, init, ops, runtime,
};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Maps the image tokens to the memory that the decoder attends to.
pub trait Encoder: Send + Sync {
    /// Maps `features`, `[batch, height, width, channels]` in f32, to a memory of the same shape and
    /// dtype. `positions` is their additive position encoding, whose batch size may be 1.
    fn forward(
        &self,
        features: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<FeatureMap>;

    /// Like [`Encoder::forward`], for one or more levels. The model calls this method. The default
    /// accepts one level, and does not use [`Tokens::transform`].
    fn forward_tokens(&self, tokens: &Tokens, pass: &mut Pass) -> Result<Tokens> {
        let features = tokens.get_only_level("model.encoder")?;
        let memory = self.forward(&features, tokens.positions.as_ref(), pass)?;
        Ok(Tokens { levels: vec![memory.padding], ..tokens.with_values(memory.values) })
    }
}

/// The settings of an [`Encoder`].
pub trait EncoderConfig {
    /// Builds the encoder, with parameters from `vb`.
    fn build(&self, dimensions: &Dimensions, vb: VarBuilder) -> Result<Box<dyn Encoder>>;

    /// Like [`EncoderConfig::build`], with the recipe's attention, feed-forward network and norm.
    /// The model calls this method. The default uses only the dimensions.
    fn build_with_layers(&self, layers: &LayerConfig, vb: VarBuilder) -> Result<Box<dyn Encoder>> {
        self.build(&layers.dimensions, vb)
    }

    /// Returns the number of layers that record their weights as [`AttentionSite::Encoder`].
    fn count_attention_layers(&self) -> usize {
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

/// Returns a registry of the built-in encoder, `transformer`.
pub fn create_encoder_registry() -> Registry<dyn EncoderConfig> {
    let mut registry = Registry::<dyn EncoderConfig>::new("encoder");
    registry.register::<TransformerEncoderConfig>("transformer", |config| Box::new(config));
    registry
}

/// The paper's encoder.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TransformerEncoderConfig {
    /// The number of layers, which may be 0.
    pub layers: usize,
    /// Where the spatial position encoding is added. `nowhere` also disables its transform of the
    /// queries and keys.
    pub positions: AddedAt,
    /// Whether each layer scales the position encoding by an MLP of its input, as in DAB-DETR.
    pub scaled_positions: bool,
    /// Whether a learned embedding of each token's level is added to its position encoding, as in
    /// Deformable DETR.
    pub level_embeddings: bool,
}

impl Default for TransformerEncoderConfig {
    fn default() -> Self {
        Self {
            layers: 6,
            positions: AddedAt::Attention,
            scaled_positions: false,
            level_embeddings: false,
        }
    }
}

impl EncoderConfig for TransformerEncoderConfig {
    fn build(&self, dimensions: &Dimensions, vb: VarBuilder) -> Result<Box<dyn Encoder>> {
        self.build_with_layers(&LayerConfig::new(*dimensions), vb)
    }

    fn build_with_layers(&self, layers: &LayerConfig, vb: VarBuilder) -> Result<Box<dyn Encoder>> {
        layers.dimensions.check("model.encoder.layers", self.layers)?;
        let Dimensions { width, norm: placement, .. } = layers.dimensions;
        let has_scale =
            self.scaled_positions && self.positions == AddedAt::Attention && self.layers > 0;
        let has_level_table =
            self.level_embeddings && self.positions != AddedAt::Nowhere && self.layers > 0;
        Ok(Box::new(TransformerEncoder {
            level_table: has_level_table
                .then(|| {
                    vb.get_with_hints((layers.level_count, width), "levels.table", init::NORMAL)
                })
                .transpose()?,
            norm: (placement == NormPlacement::Pre)
                .then(|| layers.norm.build(width, vb.pp("norm")))
                .transpose()?,
            position_scale: has_scale
                .then(|| Mlp::for_scales(width, vb.pp("scale")))
                .transpose()?,
            layers: (0..self.layers)
                .map(|index| EncoderLayer::new(layers, index, &vb).map(Arc::new))
                .collect::<Result<_>>()?,
            positions_added_at: self.positions,
        }))
    }

    fn count_attention_layers(&self) -> usize {
        self.layers
    }

    fn list_inert_keys(&self, has_positions: bool) -> &'static [&'static str] {
        match self.layers {
            0 => &["positions", "scaled_positions", "level_embeddings"],
            _ if !has_positions && !self.level_embeddings => &["positions", "scaled_positions"],
            _ => &[],
        }
    }

    fn list_exportable_keys(&self) -> &'static [&'static str] {
        &["layers"]
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct EncoderLayer {
    self_attention: AttentionSublayer,
    feed_forward: FeedForwardSublayer,
}

impl EncoderLayer {
    fn new(config: &LayerConfig, index: usize, stack: &VarBuilder) -> Result<Self> {
        let (site, vb) = (AttentionSite::Encoder(index), stack.pp("layers").pp(index));
        Ok(Self {
            self_attention: AttentionSublayer::new(config, site, vb.pp("self_attn"))?,
            feed_forward: FeedForwardSublayer::new(config, &stack.prefix(), vb.pp("ffn"))?
                .with_branch(Branch::EncoderFfn(index)),
        })
    }

    fn forward(&self, tokens: &Tokens, pass: &mut Pass) -> Result<Tensor> {
        let x = self.self_attention.attend_to_tokens(tokens, pass)?;
        self.feed_forward.forward(&x, pass)
    }
}

struct TransformerEncoder {
    layers: Vec<Arc<EncoderLayer>>,
    /// The final norm, under pre-norm only.
    norm: Option<Box<dyn Norm>>,
    position_scale: Option<Mlp>,
    /// `[levels, width]`.
    level_table: Option<Tensor>,
    positions_added_at: AddedAt,
}

/// Returns `tokens` with each level's row of `table` added to its positions.
fn add_level_embeddings(tokens: &Tokens, table: &Tensor) -> Result<Tokens> {
    let levels: Vec<_> =
        iter_token_centres(&tokens.levels, 0).map(|(level, _)| level as u32).collect();
    let token_count = levels.len();
    let embeddings =
        table.index_select(&runtime::upload(levels, token_count, table.device())?, 0)?;
    let embeddings = embeddings.reshape([&[1], &tokens.values.dims()[1..]].concat())?;
    let positions = match &tokens.positions {
        Some(positions) => ops::add(positions, &embeddings)?,
        None => embeddings,
    };
    Ok(Tokens { positions: Some(positions), ..tokens.clone() })
}

impl Encoder for TransformerEncoder {
    fn forward(
        &self,
        features: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<FeatureMap> {
        self.forward_tokens(&Tokens::from_feature_map(features, positions), pass)?.get_level(0)
    }

    fn forward_tokens(&self, tokens: &Tokens, pass: &mut Pass) -> Result<Tokens> {
        let tokens = &match &self.level_table {
            Some(table) => add_level_embeddings(tokens, table)?,
            None => tokens.clone(),
        };
        let (input_positions, attention_positions) =
            self.positions_added_at.route_positions(tokens.positions.as_ref());
        let transform =
            tokens.transform.clone().filter(|_| self.positions_added_at != AddedAt::Nowhere);
        let mut x = add_positions(&ops::to_compute_dtype(&tokens.values)?, input_positions)?;
        for layer in &self.layers {
            let positions = match (&self.position_scale, attention_positions) {
                (Some(scale), Some(positions)) => {
                    Some(scale.forward(&x)?.broadcast_mul(positions)?)
                }
                _ => attention_positions.cloned(),
            };
            let (layer, transform, levels) =
                (layer.clone(), transform.clone(), tokens.levels.clone());
            let input = Tokens { values: x, positions, transform, levels };
            x = pass.run_block(move |pass| layer.forward(&input, pass))?;
        }
        if let Some(norm) = &self.norm {
            x = norm.forward_mixed_precision(&x)?;
        }
        Ok(tokens.with_values(ops::to_full_precision(&x)?))
    }
}

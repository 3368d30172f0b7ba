//! DETR's transformer: position encodings, the encoder, and the decoder with its queries and heads.
//!
//! ```
//! use detr_transformer::candle_core::{DType, Device, Tensor};
//! use detr_transformer::detr_core::{Seed, Size};
//! use detr_transformer::detr_nn::{FeatureMap, Padding, Params, Pass};
//! use detr_transformer::*;
//!
//! # fn main() -> detr_transformer::candle_core::Result<()> {
//! let vb = Params::new(Seed(0), &Device::Cpu).builder();
//! let dimensions = Dimensions { width: 32, heads: 4, feed_forward: 64, ..Default::default() };
//! let sine = SineConfig::default().build(dimensions.width, 5, vb.pp("position"))?;
//! let encoder = TransformerEncoderConfig::default().build(&dimensions, vb.pp("encoder"))?;
//! let decoder = TransformerDecoderConfig::default().build(&dimensions, 3, vb.pp("decoder"))?;
//!
//! let padding = Padding { full: Size::new(5, 4), valid: vec![Size::new(5, 4)] };
//! let features = FeatureMap { values: Tensor::ones((1, 4, 5, 32), DType::F32, &Device::Cpu)?, padding };
//! let (positions, pass) = (sine.encode(&features.padding)?, &mut Pass::inference());
//! let memory = encoder.forward(&features, positions.as_ref(), pass)?;
//! let sets = decoder.forward(&memory, positions.as_ref(), pass)?;
//! assert_eq!(sets[5].logits.dims(), [1, 100, 4]);
//! # Ok(()) }
//! ```

mod decoder;
mod dimensions;
mod encoder;
mod heads;
mod mlp;
mod position;
mod sublayer;
mod tokens;

pub use decoder::{Decoder, DecoderConfig, TransformerDecoderConfig, create_decoder_registry};
pub use dimensions::{AddedAt, Dimensions, NormPlacement};
pub use encoder::{Encoder, EncoderConfig, TransformerEncoderConfig, create_encoder_registry};
pub use heads::Heads;
pub use position::{
    LearnedConfig, NoPositions, PositionConfig, PositionEncoding, QueryKeyTransform, SineConfig,
    create_position_registry,
};
pub use sublayer::{
    Attention, AttentionConfig, AttentionContext, AttentionSublayer, DeformableConfig, FeedForward,
    FeedForwardConfig, FeedForwardSublayer, LayerConfig, LayerNormConfig, MlpConfig,
    MultiHeadConfig, Norm, NormConfig, create_attention_registry, create_feed_forward_registry,
    create_norm_registry,
};
pub use tokens::{Tokens, iter_padding_mask, iter_token_centres};
pub use {candle_core, candle_nn, detr_core, detr_nn};

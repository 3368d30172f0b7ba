//! The modules inside an encoder or decoder layer: attention, the feed-forward network and the norm.
//!
//! Each is a trait with two forward methods. A plug-in implements `forward`, which takes f32. The
//! layers call the other one, whose default casts its inputs and calls `forward`. The built-in
//! modules override it, and so run without casts and with fused kernels.

mod attention;
mod config;
mod deformable;
mod feed_forward;
mod mixed_precision;
mod multi_head;
mod norm;
mod packing;
mod residual;

pub use attention::{Attention, AttentionConfig, AttentionContext};
pub use config::{
    LayerConfig, create_attention_registry, create_feed_forward_registry, create_norm_registry,
};
pub use deformable::DeformableConfig;
pub use feed_forward::{FeedForward, FeedForwardConfig, MlpConfig};
pub use multi_head::MultiHeadConfig;
pub use norm::{LayerNormConfig, Norm, NormConfig};
pub use residual::{AttentionSublayer, FeedForwardSublayer};

pub(crate) use attention::{apply_per_group, apply_transform};
pub(crate) use residual::{Residual, add_positions};

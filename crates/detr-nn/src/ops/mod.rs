//! Differentiable operations on channels-last tensors.
//!
//! Each function checks its arguments, and then dispatches to an optimised kernel if there is one
//! for their device and dtype. The rest of its body is the reference implementation in plain candle
//! ops: read that to learn what it computes.

mod activation;
mod adamw;
mod add;
mod attach;
mod attention;
mod average;
mod conditional;
mod deformable;
mod dispatch;
mod dropout;
mod dtype;
mod flops;
mod images;
mod layout;
mod linear;
mod mask_loss;
mod muon;
mod norm;
mod pool;
mod positions;
mod reference;
mod resize;
mod sigmoid;
mod update;

pub use crate::descriptors::{AttentionOptions, Dropout, Epilogue, MatrixUpdate, ParameterUpdate};
pub use activation::{gelu, silu};
pub use adamw::adamw_step;
pub use add::{add, add_scaled};
pub use attach::attach_gradients;
pub use attention::{attention, attention_weights};
pub use average::update_averages;
pub use conditional::{concat_heads, encode_sinusoids};
pub use deformable::{SamplingPoints, deformable_attention, deformable_attention_weights};
pub use detr_kernels::descriptors::{
    AdamWStep, IMAGE_DEVIATIONS, IMAGE_MEANS, Interpolation, MuonStep, NORM_EPSILON, Window,
};
pub use dispatch::{uses_reference_implementations, with_reference_implementations};
pub use dtype::{to_compute_dtype, to_full_precision};
pub use flops::count_multiply_adds;
pub use images::normalise_images;
pub use layout::to_channels_last;
pub use linear::{conv2d, linear, share_bf16_copy};
pub use mask_loss::{dice_loss, focal_loss, sigmoid_cross_entropy};
pub use muon::muon_step;
pub use norm::{group_norm, group_norm_relu, layer_norm, layer_norm_with_epsilon};
pub use pool::max_pool;
pub use positions::encode_sine_positions;
pub use resize::{add_upsampled, resize_bilinear};
pub use sigmoid::sigmoid;
pub use update::{assign_if_finite, clip_gradient_norm, update_in_place};

pub(crate) use crate::descriptors::{LayerCache, LinearOp};

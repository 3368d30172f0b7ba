//! The differentiable ops and layers that DETR is built from, on candle's tensors and autograd.
//!
//! - [`ops`] holds the differentiable operations. Each has a reference implementation in plain
//!   candle ops, and optimised CPU and CUDA kernels from `detr-kernels`, which [`check`] compares
//!   with it.
//! - [`Linear`], [`Conv2d`], [`LayerNorm`], [`GroupNorm`] and [`Attention`] add the parameters.
//! - [`Params`] is the backend of a [`candle_nn::VarBuilder`], and draws initial values from a seed.
//! - [`FeatureMap`], [`PredictionSet`] and [`Pass`] are what a model's parts exchange.
//!
//! Activations are channels-last, and mix freely with candle's own ops.
//!
//! ```
//! use detr_nn::candle_core::{Device, Tensor};
//! use detr_nn::detr_core::Seed;
//! use detr_nn::{LayerNorm, Linear, Params};
//!
//! # fn main() -> detr_nn::candle_core::Result<()> {
//! let params = Params::new(Seed(0), &Device::Cpu);
//! let linear = Linear::new(3, 8, params.builder().pp("linear"))?;
//! let norm = LayerNorm::new(8, params.builder().pp("norm"))?;
//!
//! let x = Tensor::new(&[[1f32, 2.0, 3.0]], &Device::Cpu)?;
//! let gradients = norm.forward(&linear.forward(&x)?)?.exp()?.sum_all()?.backward()?;
//! assert!(params.trainable().iter().all(|(_, weight)| gradients.get(weight).is_some()));
//! # Ok(()) }
//! ```

pub mod check;
mod cpu;
mod descriptors;
mod feature_map;
mod gpu;
mod graph;
pub mod init;
mod layers;
pub mod ops;
mod params;
mod pass;
mod prediction;
pub mod profile;
pub mod runtime;
mod storage;

// This dependency only enables the AVX-512 kernels of candle's own `matmul`.
use gemm as _;

pub use detr_kernels::descriptors::Padding;
pub use feature_map::*;
pub use graph::backward;
pub use layers::*;
pub use params::*;
pub use pass::*;
pub use prediction::*;
pub use {candle_core, candle_nn, detr_core};

//! The CPU implementation of each op: it calls the forward kernel of [`detr_kernels::cpu`], and
//! records the backward kernel in the graph. `dy` is the gradient of the output `y`.
//!
//! Tensors are f32 at any precision, unless only linear layers and convolutions read them.

pub mod activation;
pub mod add;
pub mod attach;
pub mod attention;
pub mod conditional;
pub mod deformable;
pub mod linear;
pub mod mask_loss;
pub mod norm;
pub mod optimizer;
pub mod pool;
pub mod resize;

//! The forward and backward pass of each op. `y` is an op's output, and `dy` its gradient.
//!
//! Operands are contiguous and [aligned](super::Gpu::is_aligned), and an op's activations have one dtype.

pub mod attention;
pub mod cast;
pub mod deformable;
pub mod elementwise;
pub mod input;
pub mod linear;
pub mod mask_loss;
pub mod norm;
pub mod optimizer;
pub mod resize;
pub mod window;

//! The CPU kernels. Buffers are contiguous, row-major and channels-last. `dy` is the gradient of
//! the output `y`, and `dx` that of the input `x`.
//!
//! Wherever the partition of the work affects rounding, it depends on the shapes alone, so results
//! do not depend on the number of threads.

pub mod activation;
pub mod add;
pub mod attention;
pub mod bf16;
pub mod buffer;
mod chunks;
pub mod conditional;
pub mod deformable;
pub mod dropout;
mod gemm;
pub mod layout;
pub mod linear;
pub mod mask_loss;
pub mod muon;
pub mod norm;
pub mod optimizer;
pub mod pool;
pub mod resize;
mod simd;
mod winograd;

pub use chunks::CHUNK_LENGTH;

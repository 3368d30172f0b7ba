//! Optimised kernels on plain buffers, and the threads and memory under them.
//!
//! - [`cpu`] has the forward and backward kernels: linear layers and convolutions (GEMM and
//!   Winograd), attention, norms, resizes, mask losses and AdamW.
//! - [`gpu`] has the same for CUDA, on cuBLASLt, cuDNN and kernels of our own. Its buffers are
//!   candle tensors, and it needs the feature `cuda`.
//! - [`descriptors`] has the plain values that describe a call on any device, such as a
//!   convolution's window.
//! - [`runtime`] sets up the thread pool, the allocator, CPU affinity and the precision.
//!
//! This crate knows no autograd: `detr-nn` records these kernels in candle's graph, and checks them
//! against reference implementations. All `unsafe` code of the workspace is here. Every public
//! function checks its arguments, and returns an error if their sizes disagree.
//!
//! ```
//! use detr_kernels::cpu::linear::{Epilogue, Layer};
//! use detr_kernels::runtime::Precision;
//!
//! # fn main() -> detr_kernels::Result<()> {
//! // relu(x Wᵀ + bias) for 2 rows, 3 input channels and 2 output channels.
//! let layer = Layer::linear(2, [3, 2], Precision::Exact)?;
//! let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let weight = [1.0, 0.0, 0.0, 0.0, 0.0, -1.0];
//! let epilogue = Epilogue { bias: Some(&[0.5, 4.0]), relu: true, ..Epilogue::default() };
//!
//! let y = layer.forward(x[..].into(), &weight, epilogue, Default::default())?;
//! assert_eq!(y.into_f32(), [1.5, 1.0, 4.5, 0.0]);
//! assert!(layer.forward(x[1..].into(), &weight, epilogue, Default::default()).is_err());
//! # Ok(()) }
//! ```

pub mod cpu;
pub mod descriptors;
mod error;
// Without a driver, nothing reads the descriptions of the library calls.
#[cfg_attr(not(any(feature = "cuda", feature = "emulated-gpu")), allow(dead_code))]
pub mod gpu;
pub mod runtime;

pub use error::{ArgumentError, Result};
pub use {candle_core, detr_core, half};

//! Casts to and from the GPU's compute dtype. On a CPU both ops change nothing.

use super::dispatch::select_gpu;
use crate::gpu::{self, GpuOp};
use candle_core::{DType, Result, Tensor};

/// Casts `x` to bf16 if it is on a GPU and the precision is bf16.
///
/// This crate's ops then stay in bf16: an op's output is bf16 if an activation among its inputs is.
/// candle's own ops reject mixed dtypes, so call [`to_full_precision`] before them.
pub fn to_compute_dtype(x: &Tensor) -> Result<Tensor> {
    match select_gpu(GpuOp::Cast, x)? {
        Some(gpu) if gpu.get_compute_dtype() == DType::BF16 => gpu::prepare(&gpu, x, DType::BF16),
        _ => Ok(x.clone()),
    }
}

/// Casts a bf16 tensor to f32, and returns any other unchanged.
pub fn to_full_precision(x: &Tensor) -> Result<Tensor> {
    if x.dtype() != DType::BF16 {
        return Ok(x.clone());
    }
    match select_gpu(GpuOp::Cast, x)? {
        Some(gpu) => gpu::prepare(&gpu, x, DType::F32),
        None => x.to_dtype(DType::F32),
    }
}

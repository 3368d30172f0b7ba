use super::dispatch::select_gpu;
use super::dtype::to_full_precision;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor};

/// Returns `1 / (1 + exp(-x))`, elementwise. A bf16 input gives an f32 output.
pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    if let Some(gpu) = select_gpu(GpuOp::Sigmoid, x)? {
        return gpu::elementwise::sigmoid(&gpu, x);
    }
    candle_nn::ops::sigmoid(&to_full_precision(x)?)
}

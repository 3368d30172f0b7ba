use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor};
use detr_kernels::descriptors::Activation;
use std::f64::consts::FRAC_1_SQRT_2;

/// Returns `x * Φ(x)`, elementwise, where `Φ` is the standard normal distribution function.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    activate(x, Activation::Gelu)
}

/// Returns `x * sigmoid(x)`, elementwise.
#[doc(alias = "swish")]
pub fn silu(x: &Tensor) -> Result<Tensor> {
    activate(x, Activation::Silu)
}

fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    if can_use_cpu_kernel(x) {
        return cpu::activation::activate(x, activation);
    } else if let Some(gpu) = select_gpu(GpuOp::Activation, x)? {
        return gpu::elementwise::activate(&gpu, x, activation);
    }
    let x = to_full_precision(x)?;
    let gate = match activation {
        Activation::Gelu => (&x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        Activation::Silu => candle_nn::ops::sigmoid(&x)?,
    };
    x * gate
}

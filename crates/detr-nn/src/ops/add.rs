use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{D, Result, Tensor, bail};

/// Returns `a + b`, with broadcasting. The kernels cover a `b` that is broadcast over the leading
/// axes, as a position encoding is over the batch.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let trailing_dims = b.dims().strip_prefix(&[1]).unwrap_or(b.dims());
    if a.rank() >= b.rank() && a.dims().ends_with(trailing_dims) {
        if can_use_cpu_kernel(a) {
            return cpu::add::add(a, b);
        } else if let Some(gpu) = select_gpu(GpuOp::Add, a)? {
            return gpu::elementwise::add(&gpu, a, b);
        }
    }
    to_full_precision(a)?.broadcast_add(&to_full_precision(b)?)
}

/// Returns `skip + x * scale`, where `skip` and `x` are `[..., channels]` and `scale` is
/// `[channels]`: a residual connection with LayerScale (Touvron et al. 2021).
pub fn add_scaled(skip: &Tensor, x: &Tensor, scale: &Tensor) -> Result<Tensor> {
    if skip.shape() != x.shape() || scale.dims() != [x.dim(D::Minus1)?] {
        let [skip, x, scale] = [skip, x, scale].map(Tensor::shape);
        bail!("shape mismatch: `skip` is {skip:?}, `x` is {x:?}, `scale` is {scale:?}");
    } else if can_use_cpu_kernel(x) {
        return cpu::add::add_scaled([skip, x, scale]);
    }
    to_full_precision(skip)? + to_full_precision(x)?.broadcast_mul(scale)?
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::reference::relu;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{D, Result, Tensor, bail};
use detr_kernels::descriptors::NORM_EPSILON;

/// Normalises `x`, `[..., channels]`, over its last axis, and applies `weight` and `bias`, which
/// are `[channels]`.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    layer_norm_with_epsilon(x, weight, bias, NORM_EPSILON)
}

/// Like [`layer_norm`], with `epsilon` added to the variance in place of [`NORM_EPSILON`].
pub fn layer_norm_with_epsilon(
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f64,
) -> Result<Tensor> {
    check_parameters(x, weight, bias)?;
    if can_use_cpu_kernel(x) {
        return cpu::norm::layer_norm([x, weight, bias], epsilon as f32);
    } else if let Some(gpu) = select_gpu(GpuOp::LayerNorm, x)? {
        return gpu::norm::layer_norm(&gpu, [x, weight, bias], epsilon);
    }
    standardise(x, &[x.rank() - 1], epsilon)?.broadcast_mul(weight)?.broadcast_add(bias)
}

/// Normalises each group of channels of each image of `x`, `[batch, height, width, channels]`, and
/// applies `weight` and `bias`, which are `[channels]`.
pub fn group_norm(
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    group_count: usize,
) -> Result<Tensor> {
    run_group_norm([x, weight, bias], group_count, false)
}

/// [`group_norm`] and a ReLU, in one kernel.
pub fn group_norm_relu(
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    group_count: usize,
) -> Result<Tensor> {
    run_group_norm([x, weight, bias], group_count, true)
}

fn run_group_norm(
    [x, weight, bias]: [&Tensor; 3],
    group_count: usize,
    has_relu: bool,
) -> Result<Tensor> {
    check_parameters(x, weight, bias)?;
    let (batch_size, height, width, channel_count) = x.dims4()?;
    if group_count == 0 || !channel_count.is_multiple_of(group_count) {
        bail!("`group_count` must divide the {channel_count} channels, got {group_count}");
    }
    if can_use_cpu_kernel(x) {
        return cpu::norm::group_norm([x, weight, bias], group_count, has_relu);
    } else if let Some(gpu) = select_gpu(GpuOp::GroupNorm, x)? {
        return gpu::norm::group_norm(&gpu, [x, weight, bias], group_count, has_relu);
    }
    let groups =
        x.reshape((batch_size, height * width, group_count, channel_count / group_count))?;
    let normalised = standardise(&groups, &[1, 3], NORM_EPSILON)?.reshape(x.shape())?;
    let y = normalised.broadcast_mul(weight)?.broadcast_add(bias)?;
    if has_relu { relu(&y) } else { Ok(y) }
}

/// Returns `x` with mean 0 and variance 1 over `axes`.
fn standardise(x: &Tensor, axes: &[usize], epsilon: f64) -> Result<Tensor> {
    let x = to_full_precision(x)?;
    let centred = x.broadcast_sub(&x.mean_keepdim(axes)?)?;
    centred.broadcast_div(&(centred.sqr()?.mean_keepdim(axes)? + epsilon)?.sqrt()?)
}

fn check_parameters(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<()> {
    let expected = [x.dim(D::Minus1)?];
    if weight.dims() != expected || bias.dims() != expected {
        let [x, weight, bias] = [x, weight, bias].map(Tensor::shape);
        bail!("channel mismatch: `x` is {x:?}, `weight` is {weight:?}, `bias` is {bias:?}");
    }
    Ok(())
}

//! The ops that only conditional cross-attention needs.

use super::dispatch::can_use_cpu_kernel;
use super::dtype::to_full_precision;
use super::reference::create_constant;
use crate::cpu;
use candle_core::{D, Result, Tensor, bail};

/// Concatenates `a` and `b` within each head. Both are `[batch, ..., head_count * width]`, where
/// the batch of `b` may be 1. The result is `[batch, ..., head_count * 2 * width]`.
pub fn concat_heads(a: &Tensor, b: &Tensor, head_count: usize) -> Result<Tensor> {
    let channel_count = a.dim(D::Minus1)?;
    let is_broadcastable = a.rank() > 1
        && b.dims().get(1..) == a.dims().get(1..)
        && [1, a.dim(0)?].contains(&b.dim(0)?);
    if !is_broadcastable {
        bail!("shape mismatch: `a` is {:?}, `b` is {:?}", a.shape(), b.shape());
    } else if head_count == 0 || !channel_count.is_multiple_of(head_count) {
        bail!("`head_count` must divide the {channel_count} channels, got {head_count}");
    }
    let head_width = channel_count / head_count;
    let shape = [&a.dims()[..a.rank() - 1], &[2 * channel_count]].concat();
    if can_use_cpu_kernel(a) {
        return cpu::conditional::concat_heads(a, b, head_width, &shape);
    }
    let flatten_heads =
        |x: &Tensor| x.to_dtype(a.dtype())?.broadcast_as(a.shape())?.reshape(((), head_width));
    Tensor::cat(&[flatten_heads(a)?, flatten_heads(b)?], 1)?.reshape(shape)
}

/// Replaces each value of `x`, `[..., n]`, with the sine and the cosine of `value * frequency` for
/// each of `frequencies`: `[..., n * frequencies.len() * 2]`.
pub fn encode_sinusoids(x: &Tensor, frequencies: &[f32]) -> Result<Tensor> {
    let channel_count = 2 * frequencies.len() * x.dim(D::Minus1)?;
    let shape = [&x.dims()[..x.rank() - 1], &[channel_count]].concat();
    if can_use_cpu_kernel(x) && !frequencies.is_empty() {
        return cpu::conditional::encode_sinusoids(x, frequencies, &shape);
    }
    let x = to_full_precision(x)?;
    let frequencies = create_constant(frequencies.into(), &[1, frequencies.len()], &x)?;
    let angles = x.reshape(((), 1))?.broadcast_mul(&frequencies)?;
    Tensor::stack(&[angles.sin()?, angles.cos()?], 2)?.reshape(shape)
}

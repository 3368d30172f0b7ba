//! What an optimiser in plain candle ops needs. Nothing here makes the host wait for a GPU.

use super::reference::copy_in_place;
use crate::cpu;
use crate::gpu::Gpu;
use candle_core::{DType, Result, Tensor, bail};

/// Runs `update`, which changes the contiguous `weights` in place, and keeps the packed and bf16
/// copies that layers cache of them current. A layer may miss a change that is made outside it.
pub fn update_in_place<T>(weights: &[&Tensor], update: impl FnOnce() -> Result<T>) -> Result<T> {
    weights.iter().for_each(|weight| cpu::optimizer::invalidate_packed_copies(weight));
    let result = update()?;
    if let Some(first) = weights.first()
        && let Some(gpu) = Gpu::for_device(first.device())?
    {
        gpu.refresh_weight_copies(weights)?;
    }
    Ok(result)
}

/// Multiplies `gradients` by `gradient_scale`, and clips their global L2 norm to `max_norm`, as
/// PyTorch's `clip_grad_norm_` does. A `max_norm` of 0 disables clipping.
///
/// Returns the new gradients, and the norm before clipping as an f32 scalar on their device. If
/// that is not finite, all of the new gradients are NaN.
pub fn clip_gradient_norm(
    gradients: &[Tensor],
    gradient_scale: f64,
    max_norm: f64,
) -> Result<(Vec<Tensor>, Tensor)> {
    if gradients.is_empty() {
        bail!("`gradients` must not be empty");
    }
    let square_sums = gradients.iter().map(|gradient| gradient.detach().sqr()?.sum_all());
    let square_sums = Tensor::stack(&square_sums.collect::<Result<Vec<_>>>()?, 0)?;
    let norm = (square_sums.sum_all()?.sqrt()? * gradient_scale)?;
    let clip_factor = if max_norm > 0.0 {
        (max_norm / (&norm + 1e-6)?)?.minimum(1.0)?
    } else {
        norm.ones_like()?
    };
    let zero_or_nan = (&norm * 0.0)?;
    let factor = ((clip_factor * gradient_scale)? + zero_or_nan)?;
    let clipped = gradients.iter().map(|gradient| gradient.detach().broadcast_mul(&factor));
    Ok((clipped.collect::<Result<_>>()?, norm.to_dtype(DType::F32)?))
}

/// Copies each `source` into its contiguous `destination` in place, for `pairs` of
/// `[destination, source]`, unless the scalar `gradient_norm` is infinite or NaN.
///
/// Destinations may be weights or optimiser state. This calls [`update_in_place`] for them.
pub fn assign_if_finite(pairs: &[[&Tensor; 2]], gradient_norm: &Tensor) -> Result<()> {
    for [destination, source] in pairs {
        if destination.shape() != source.shape() || !destination.is_contiguous() {
            bail!(
                "`destination` must be contiguous and have the shape of `source`, {:?}; got {:?}",
                source.shape(),
                destination.layout()
            );
        }
    }
    let is_finite = gradient_norm.detach().lt(f64::INFINITY)?;
    let destinations: Vec<_> = pairs.iter().map(|&[destination, _]| destination).collect();
    update_in_place(&destinations, || {
        pairs.iter().try_for_each(|pair| {
            let [destination, source] = pair.map(Tensor::detach);
            let condition = is_finite.broadcast_as(source.shape())?;
            copy_in_place(&destination, &condition.where_cond(&source, &destination)?)
        })
    })
}

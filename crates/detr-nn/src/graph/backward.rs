//! The entry to the backward pass.

use super::{tokens, variables};
use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use detr_kernels::gpu::Gpu;

/// The same as [`Tensor::backward`], less a zero fill and an addition for each use of a parameter.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    if let Some(gpu) = Gpu::for_device(loss.device())? {
        gpu.count_candle_ops(|| tokens::count_candle_ops(loss));
    }
    let (gradients, slots) = variables::collect_slots(|| loss.backward());
    let (mut gradients, mut direct_gradients) = (gradients?, GradStore::default());
    for (variable, slot) in slots {
        direct_gradients.insert(&variable, slot.take_gradient_of(&variable)?);
    }
    gradients.extend(direct_gradients)?;
    Ok(gradients)
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::reference::copy_in_place;
use super::update::update_in_place;
use crate::cpu;
use crate::descriptors::ParameterUpdate;
use crate::gpu::{self, GpuOp};
use crate::profile::Timer;
use candle_core::{DType, Result, Tensor, bail};
use detr_kernels::descriptors::AdamWStep;

/// Clips the gradients by their global norm, and updates every weight and its moments in place.
///
/// Returns the norm before clipping, as an f32 scalar on their device. If that is not finite,
/// nothing has changed.
pub fn adamw_step(updates: &[ParameterUpdate], step: AdamWStep) -> Result<Tensor> {
    if updates.is_empty() {
        bail!("`updates` must not be empty");
    }
    for ParameterUpdate { weight, moments: [first_moment, second_moment], gradient, .. } in updates
    {
        let (expected, shapes) =
            (weight.dims(), [first_moment, second_moment, gradient].map(Tensor::dims));
        if shapes != [expected; 3] {
            bail!(
                "shape mismatch: `weight` is {expected:?}, its `moments` and `gradient` are {shapes:?}"
            );
        }
    }
    let _timer = Timer::start(|| "clipping and AdamW".into(), 0);
    let weights: Vec<_> = updates.iter().map(|update| update.weight).collect();
    update_in_place(&weights, || apply_updates(updates, step))
}

fn apply_updates(updates: &[ParameterUpdate], step: AdamWStep) -> Result<Tensor> {
    let first_weight = updates[0].weight;
    if can_use_cpu_kernel(first_weight) {
        return cpu::optimizer::run_adamw(updates, step);
    } else if let Some(gpu) = select_gpu(GpuOp::AdamW, first_weight)? {
        return gpu::optimizer::run_adamw(&gpu, updates, step);
    }

    let square_sums = updates.iter().map(|update| {
        update.gradient.detach().sqr()?.sum_all()?.to_dtype(DType::F64)?.to_scalar::<f64>()
    });
    let (norm, gradient_scale) = step.compute_clipping(square_sums.sum::<Result<_>>()?);
    let ([beta1, beta2], [correction1, correction2]) = (step.betas, step.get_bias_corrections());
    for update in updates.iter().filter(|_| norm.is_finite()) {
        let (learning_rate, [first_moment, second_moment]) = (update.learning_rate, update.moments);
        let (weight, gradient) =
            (update.weight.detach(), (update.gradient.detach() * gradient_scale)?);
        let m = ((first_moment * beta1)? + (&gradient * (1.0 - beta1))?)?;
        let v = ((second_moment * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
        let direction = (&m / ((&v / correction2)?.sqrt()? + step.epsilon)?)?;
        let decayed = (&weight * (1.0 - learning_rate * step.weight_decay))?;
        copy_in_place(&weight, &(decayed - (direction * (learning_rate / correction1))?)?)?;
        copy_in_place(first_moment, &m)?;
        copy_in_place(second_moment, &v)?;
    }
    Tensor::new(norm, first_weight.device())
}

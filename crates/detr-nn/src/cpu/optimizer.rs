use crate::descriptors::{MatrixUpdate, ParameterUpdate};
use crate::storage::{modify_values, read_values};
use candle_core::{Device, Error, Result, Tensor};
use detr_kernels::cpu::linear::invalidate_cached_weight;
use detr_kernels::cpu::muon::apply_muon;
use detr_kernels::cpu::optimizer as kernels;
use detr_kernels::descriptors::{AdamWStep, MuonStep};
use rayon::prelude::*;

/// Returns the gradients' norm before clipping, and updates nothing if that is not finite.
pub fn run_adamw(updates: &[ParameterUpdate], step: AdamWStep) -> Result<Tensor> {
    let sum_squares = |update: &ParameterUpdate| {
        Ok(kernels::sum_squares(&read_values(&update.gradient.contiguous()?)?))
    };
    let square_sums = updates.par_iter().map(sum_squares).collect::<Result<Vec<_>>>()?;
    let (norm, gradient_scale) = step.compute_clipping(square_sums.iter().sum());
    if norm.is_finite() {
        let step = AdamWStep { gradient_scale, ..step };
        updates.par_iter().try_for_each(|update| apply_update(update, step))?;
    }
    Tensor::new(norm, &Device::Cpu)
}

fn apply_update(update: &ParameterUpdate, step: AdamWStep) -> Result<()> {
    let gradient = update.gradient.contiguous()?;
    let (gradient, [first_moment, second_moment]) = (read_values(&gradient)?, update.moments);
    modify_values(update.weight, |weight| {
        modify_values(first_moment, |first_moment| {
            modify_values(second_moment, |second_moment| {
                let moments = [first_moment, second_moment];
                kernels::apply_adamw(weight, moments, &gradient, update.learning_rate, step)
                    .map_err(Error::wrap)
            })
        })
    })
}

pub fn run_muon(updates: &[MatrixUpdate], step: MuonStep) -> Result<()> {
    updates.par_iter().try_for_each(|update| {
        let gradient = update.gradient.contiguous()?;
        let (gradient, shape) = (read_values(&gradient)?, update.get_matrix_shape());
        modify_values(update.weight, |weight| {
            modify_values(update.momentum, |momentum| {
                apply_muon([weight, momentum], &gradient, shape, update.learning_rate, step)
                    .map_err(Error::wrap)
            })
        })
    })
}

pub fn update_average(average: &Tensor, latest: &Tensor, fraction: f64) -> Result<()> {
    let latest = read_values(latest)?;
    modify_values(average, |average| {
        kernels::update_average(average, &latest, fraction as f32).map_err(Error::wrap)
    })
}

/// Makes the layers that have packed `weight` pack it again.
pub fn invalidate_packed_copies(weight: &Tensor) {
    // Only contiguous f32 weights on the CPU are ever packed.
    if weight.device().is_cpu()
        && let Ok(values) = read_values(weight)
    {
        invalidate_cached_weight(&values);
    }
}

use super::dispatch::can_use_cpu_kernel;
use super::update::{assign_if_finite, update_in_place};
use crate::cpu;
use crate::descriptors::MatrixUpdate;
use crate::profile::Timer;
use candle_core::{Result, Tensor, bail};
use detr_kernels::descriptors::MuonStep;
use std::collections::BTreeMap;

/// Updates every weight matrix and its momentum in place, unless the f32 scalar `gradient_norm` is
/// infinite or NaN. The gradients are already clipped, and the host does not wait for a GPU.
pub fn muon_step(updates: &[MatrixUpdate], step: MuonStep, gradient_norm: &Tensor) -> Result<()> {
    for MatrixUpdate { weight, momentum, gradient, .. } in updates {
        let shapes = [weight, momentum, gradient].map(|tensor| tensor.dims());
        if weight.rank() < 2 || shapes != [weight.dims(); 3] {
            bail!(
                "`weight`, `momentum` and `gradient` must be matrices of one shape, got {shapes:?}"
            );
        }
    }
    let _timer = Timer::start(|| "Muon".into(), 0);
    if updates.iter().all(|update| can_use_cpu_kernel(update.weight)) {
        if !gradient_norm.to_scalar::<f32>()?.is_finite() {
            return Ok(());
        }
        let weights: Vec<_> = updates.iter().map(|update| update.weight).collect();
        return update_in_place(&weights, || cpu::optimizer::run_muon(updates, step));
    }

    // Matrices of one shape and learning rate form a batch, which saves a GPU most of the launches.
    let mut batches = BTreeMap::<_, Vec<_>>::new();
    for update in updates {
        let key = (update.get_matrix_shape(), update.learning_rate.to_bits());
        batches.entry(key).or_default().push(update);
    }
    let mut assignments = Vec::new();
    for ((shape, _), batch) in batches {
        let stack = |select: for<'a> fn(&MatrixUpdate<'a>) -> &'a Tensor| {
            let matrices = batch.iter().map(|update| select(update).detach().reshape(&shape));
            Tensor::stack(&matrices.collect::<Result<Vec<_>>>()?, 0)
        };
        let gradient_term = (stack(|update| update.gradient)? * (1.0 - step.momentum))?;
        let momenta = ((stack(|update| update.momentum)? * step.momentum)? + &gradient_term)?;
        let directions = ((&momenta * step.momentum)? + gradient_term)?;
        let directions = orthogonalise(&directions, step.iteration_count)?;
        let [weight_factor, direction_factor] =
            step.get_update_factors(batch[0].learning_rate, shape);
        let weights =
            ((stack(|update| update.weight)? * weight_factor)? + (directions * direction_factor)?)?;
        for (index, update) in batch.iter().enumerate() {
            for (destination, values) in [(update.weight, &weights), (update.momentum, &momenta)] {
                assignments.push((destination, values.get(index)?.reshape(destination.shape())?));
            }
        }
    }
    let pairs: Vec<_> =
        assignments.iter().map(|(destination, source)| [*destination, source]).collect();
    assign_if_finite(&pairs, gradient_norm)
}

/// Moves the singular values of `[batch, rows, columns]` towards 1 by Newton-Schulz iteration.
fn orthogonalise(matrices: &Tensor, iteration_count: usize) -> Result<Tensor> {
    if matrices.dim(1)? > matrices.dim(2)? {
        return orthogonalise(&matrices.t()?.contiguous()?, iteration_count)?.t()?.contiguous();
    }
    let norms = matrices.sqr()?.flatten_from(1)?.sum_keepdim(1)?.sqrt()?.unsqueeze(2)?;
    // The maximum of the norm and its bound, without uploading a scalar.
    let norms = ((norms - MuonStep::MIN_NORM)?.relu()? + MuonStep::MIN_NORM)?;
    let (mut x, [a, b, c]) = (matrices.broadcast_div(&norms)?, MuonStep::COEFFICIENTS);
    for _ in 0..iteration_count {
        let gram = x.matmul(&x.t()?)?;
        let polynomial = ((&gram * b)? + (gram.matmul(&gram)? * c)?)?;
        x = ((&x * a)? + polynomial.matmul(&x)?)?;
    }
    Ok(x)
}

//! The optimiser's passes over one parameter.

use super::chunks::CHUNK_LENGTH;
use super::simd::{load, splat, store, vector_offsets, vectorise};
use crate::descriptors::AdamWStep;
use crate::error::{Result, ensure};
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// Returns the sum of the squares of `values`, for the gradient norm.
pub fn sum_squares(values: &[f32]) -> f64 {
    let sum_chunk = |chunk: &[f32]| {
        vectorise!(simd => {
            let mut sum = splat(simd, 0.0);
            for offset in vector_offsets(chunk.len()) {
                let vector = load(simd, chunk, offset);
                sum = vector.mul_add(vector, sum);
            }
            f64::from(sum.reduce_sum())
        })
    };
    let sums: Vec<_> = values.par_chunks(CHUNK_LENGTH).map(sum_chunk).collect();
    sums.iter().sum()
}

/// Updates `weight` and its first and second moments in place. This does not clip:
/// `step.gradient_scale` must already include the factor of [`AdamWStep::compute_clipping`].
pub fn apply_adamw(
    weight: &mut [f32],
    [first_moment, second_moment]: [&mut [f32]; 2],
    gradient: &[f32],
    learning_rate: f64,
    step: AdamWStep,
) -> Result<()> {
    let lengths = [weight.len(), first_moment.len(), second_moment.len(), gradient.len()];
    ensure!(
        lengths == [weight.len(); 4],
        "`weight`, its moments and `gradient` must have equal lengths, got {lengths:?}"
    );
    let [correction1, correction2] = step.get_bias_corrections();
    let [beta1, beta2] = step.betas.map(|beta| beta as f32);
    let [complement1, complement2] = step.betas.map(|beta| (1.0 - beta) as f32);
    let decay = (1.0 - learning_rate * step.weight_decay) as f32;
    let step_size = (learning_rate / correction1) as f32;
    let root_correction = correction2.sqrt().recip() as f32;
    let (gradient_scale, epsilon) = (step.gradient_scale as f32, step.epsilon as f32);

    let chunks = (
        weight.par_chunks_mut(CHUNK_LENGTH),
        first_moment.par_chunks_mut(CHUNK_LENGTH),
        second_moment.par_chunks_mut(CHUNK_LENGTH),
        gradient.par_chunks(CHUNK_LENGTH),
    );
    chunks.into_par_iter().for_each(|(weight, first_moment, second_moment, gradient)| {
        vectorise!(simd => for offset in vector_offsets(weight.len()) {
            let g = load(simd, gradient, offset) * gradient_scale;
            let m = load(simd, first_moment, offset).mul_add(beta1, g * complement1);
            let v = load(simd, second_moment, offset).mul_add(beta2, g * g * complement2);
            let direction = m / v.sqrt().mul_add(root_correction, epsilon);
            store(direction.mul_add(-step_size, load(simd, weight, offset) * decay), weight, offset);
            store(m, first_moment, offset);
            store(v, second_moment, offset);
        })
    });
    Ok(())
}

/// Computes `average += fraction * (latest - average)` in place.
pub fn update_average(average: &mut [f32], latest: &[f32], fraction: f32) -> Result<()> {
    let lengths = [average.len(), latest.len()];
    ensure!(
        lengths[0] == lengths[1],
        "`average` and `latest` must have equal lengths, got {lengths:?}"
    );
    let chunks = average.par_chunks_mut(CHUNK_LENGTH).zip(latest.par_chunks(CHUNK_LENGTH));
    chunks.for_each(|(average, latest)| {
        for (average, latest) in average.iter_mut().zip(latest) {
            *average += fraction * (latest - *average);
        }
    });
    Ok(())
}

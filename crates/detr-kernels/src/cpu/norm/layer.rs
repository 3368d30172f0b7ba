use super::sum_parameter_gradients;
use crate::cpu::buffer::allocate_uninit;
use crate::cpu::chunks::count_rows_per_chunk;
use crate::cpu::simd::{LANES, accumulate, load, splat, store, vector_offsets, vectorise};
use crate::error::{Result, check_length, count_rows};
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// Normalises each row of `x`, `[rows, channels]`. `weight` and `bias` are `[channels]`.
pub fn layer_norm(x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) -> Result<Vec<f32>> {
    let width = weight.len();
    check_length("bias", bias.len(), &[width])?;
    count_rows("x", x.len(), width)?;
    let (chunk_length, mut y) = (get_chunk_length(width), allocate_uninit(x.len()));
    y.par_chunks_mut(chunk_length).zip(x.par_chunks(chunk_length)).for_each(|(y, x)| {
        vectorise!(simd => for (y, x) in y.chunks_mut(width).zip(x.chunks(width)) {
            let (mean, inverse_std) = compute_statistics(simd, x, epsilon);
            for offset in vector_offsets(width) {
                let normalised = (load(simd, x, offset) - mean) * inverse_std;
                let (weight, bias) = (load(simd, weight, offset), load(simd, bias, offset));
                store(normalised.mul_add(weight, bias), y, offset);
            }
        })
    });
    Ok(y)
}

/// Turns `gradient` from `dy` into `dx` in place, and returns `[d_weight, d_bias]`.
pub fn layer_norm_backward(
    gradient: &mut [f32],
    x: &[f32],
    weight: &[f32],
    epsilon: f32,
) -> Result<[Vec<f32>; 2]> {
    let width = weight.len();
    check_length("gradient", gradient.len(), &[count_rows("x", x.len(), width)?, width])?;
    let chunk_length = get_chunk_length(width);
    let chunks = gradient.par_chunks_mut(chunk_length).zip(x.par_chunks(chunk_length));
    let partial_sums = chunks.map(|(gradient, x)| {
        let mut sums = vec![0.0; 2 * width];
        let (d_weight, d_bias) = sums.split_at_mut(width);
        vectorise!(simd => for (gradient, x) in gradient.chunks_mut(width).zip(x.chunks(width)) {
            let (mean, inverse_std) = compute_statistics(simd, x, epsilon);
            // With g = dy * weight: dx = (g - mean(g) - normalised * mean(g * normalised)) / std.
            let (mut sum, mut dot_product) = (splat(simd, 0.0), splat(simd, 0.0));
            for offset in vector_offsets(width) {
                let dy = load(simd, gradient, offset);
                let normalised = (load(simd, x, offset) - mean) * inverse_std;
                accumulate(dy * normalised, d_weight, offset);
                accumulate(dy, d_bias, offset);
                sum = dy.mul_add(load(simd, weight, offset), sum);
                dot_product = (dy * normalised).mul_add(load(simd, weight, offset), dot_product);
            }
            let mean_gradient = sum.reduce_sum() / width as f32;
            let mean_product = dot_product.reduce_sum() / width as f32;
            for offset in vector_offsets(width) {
                let normalised = (load(simd, x, offset) - mean) * inverse_std;
                let g = load(simd, gradient, offset) * load(simd, weight, offset);
                let dx = (g - mean_gradient - normalised * mean_product) * inverse_std;
                store(dx, gradient, offset);
            }
        });
        sums
    });
    Ok(sum_parameter_gradients(partial_sums.collect()))
}

fn get_chunk_length(width: usize) -> usize {
    count_rows_per_chunk(2 * width) * width
}

/// Returns the mean of `row`, and the reciprocal of its standard deviation.
#[inline(always)]
fn compute_statistics<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> (f32, f32) {
    let (mut sum, mut squares) = (splat(simd, 0.0), splat(simd, 0.0));
    for offset in vector_offsets(row.len()) {
        sum += load(simd, row, offset);
    }
    let mean = sum.reduce_sum() / row.len() as f32;
    let (vectors, tail) = row.split_at(row.len() / LANES * LANES);
    for offset in vector_offsets(vectors.len()) {
        let centred = load(simd, vectors, offset) - mean;
        squares = centred.mul_add(centred, squares);
    }
    let square_sum = squares.reduce_sum() + tail.iter().map(|x| (x - mean).powi(2)).sum::<f32>();
    (mean, (square_sum / row.len() as f32 + epsilon).sqrt().recip())
}

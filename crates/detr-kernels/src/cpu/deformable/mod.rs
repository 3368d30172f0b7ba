//! Multi-scale deformable attention (Zhu et al. 2021). The softmax, the sampling locations, the
//! padding mask and the bilinear interpolation are one pass, so no sampled value is stored.

mod backward;
mod sampling;

pub use backward::attend_backward;

use super::buffer::allocate_uninit;
use super::chunks::count_rows_per_chunk;
use super::simd::{exp, load, splat, store, vector_offsets, vectorise};
use crate::descriptors::DeformableSizes;
use crate::error::Result;
use fearless_simd::prelude::*;
use rayon::prelude::*;
use sampling::Sampler;

/// Returns the output, `[batch, queries, heads, head_width]`, and the softmax of `logits`.
///
/// `values` is `[batch, tokens, heads, head_width]`, `offsets` is
/// `[batch, queries, heads, levels, points, 2]`, `logits` is `[batch, queries, heads, levels, points]`
/// and `references` is `[batch, queries, 2 or 4]`.
pub fn attend(
    sizes: &DeformableSizes,
    inputs @ [values, offsets, logits, references]: [&[f32]; 4],
) -> Result<(Vec<f32>, Vec<f32>)> {
    sizes.check_lengths(inputs.map(<[f32]>::len))?;
    let &DeformableSizes { query_count, head_count, head_width, .. } = sizes;
    let (width, sample_count) = (head_count * head_width, sizes.count_samples());
    let weights = compute_softmax(logits, sample_count);
    let mut y = allocate_uninit(sizes.get_batch_size() * query_count * width);
    let queries_per_chunk = count_rows_per_chunk(width * sample_count);
    let images = y.par_chunks_mut(query_count * width);
    let images = images.zip(values.par_chunks(sizes.count_tokens() * width));
    images.enumerate().for_each(|(image, (y, values))| {
        y.par_chunks_mut(queries_per_chunk * width).enumerate().for_each(|(chunk, y)| {
            let mut sampler = Sampler::new(sizes, image, offsets, references);
            let (first_row, weights) =
                ((image * query_count + chunk * queries_per_chunk) * head_count, &weights[..]);
            vectorise!(simd => for (row, y) in (first_row..).zip(y.chunks_mut(head_width)) {
                let (samples, weights) = (sampler.locate_samples(row), &weights[row * sample_count..]);
                for offset in vector_offsets(head_width) {
                    // Lanes past the head's end are not stored.
                    let head_values = &values[row % head_count * head_width + offset..];
                    let mut sum = splat(simd, 0.0);
                    for (sample, &weight) in samples.iter().zip(weights) {
                        let mut value = splat(simd, 0.0);
                        for (token, factor) in sample.list_corners() {
                            let corner = load(simd, head_values, token * width);
                            value = corner.mul_add(splat(simd, factor), value);
                        }
                        sum = value.mul_add(splat(simd, weight), sum);
                    }
                    store(sum, y, offset);
                }
            })
        })
    });
    Ok((y, weights))
}

/// Returns the softmax of each row of `logits`, `[rows, row_length]`.
fn compute_softmax(logits: &[f32], row_length: usize) -> Vec<f32> {
    let mut weights = allocate_uninit(logits.len());
    let chunk_length = count_rows_per_chunk(4 * row_length) * row_length;
    let chunks = weights.par_chunks_mut(chunk_length).zip(logits.par_chunks(chunk_length));
    chunks.for_each(|(weights, logits)| {
        vectorise!(simd => {
            for (row, logits) in weights.chunks_mut(row_length).zip(logits.chunks(row_length)) {
                let maximum = logits.iter().copied().fold(f32::MIN, f32::max);
                row.iter_mut().zip(logits).for_each(|(value, logit)| *value = logit - maximum);
            }
            for offset in vector_offsets(weights.len()) {
                store(exp(load(simd, weights, offset)), weights, offset);
            }
            for row in weights.chunks_mut(row_length) {
                let factor = row.iter().sum::<f32>().recip();
                row.iter_mut().for_each(|value| *value *= factor);
            }
        })
    });
    weights
}

//! The backward pass. A task is one head of one image, so it alone adds to its values' gradient.

use super::sampling::{Sample, Sampler};
use crate::cpu::buffer::{allocate_uninit, sum_buffers};
use crate::cpu::chunks::count_rows_per_chunk;
use crate::cpu::simd::{LANES, accumulate, load, splat, vector_offsets, vectorise};
use crate::descriptors::DeformableSizes;
use crate::error::{Result, check_length};
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// The gradients of one head of one image, each with one row for each token or query.
struct HeadGradients {
    /// Its rows are padded to whole vectors.
    values: Vec<f32>,
    offsets: Vec<f32>,
    logits: Vec<f32>,
    references: Vec<f32>,
}

/// Returns the gradients of the values, offsets, logits and references of [`attend`](super::attend).
/// `inputs` are its own, with the softmax that it returned in place of the logits.
pub fn attend_backward(
    sizes: &DeformableSizes,
    inputs: [&[f32]; 4],
    dy: &[f32],
) -> Result<[Vec<f32>; 4]> {
    sizes.check_lengths(inputs.map(<[f32]>::len))?;
    check_length("dy", dy.len(), &sizes.get_output_shape())?;
    let &DeformableSizes { query_count, head_count, head_width, .. } = sizes;
    let mut heads: Vec<_> = (0..sizes.get_batch_size() * head_count)
        .into_par_iter()
        .map(|task| differentiate_head(sizes, [task / head_count, task % head_count], inputs, dy))
        .collect();
    let d_references = heads.chunks_mut(head_count).flat_map(|heads| {
        sum_buffers(heads.iter_mut().map(|head| std::mem::take(&mut head.references)).collect())
    });
    let d_references = d_references.collect();
    let interleave = |get_rows: fn(&HeadGradients) -> &[f32], row_count, row_length| {
        let heads: Vec<_> = heads.iter().map(get_rows).collect();
        interleave_heads(&heads, [head_count, row_count, row_length])
    };
    Ok([
        interleave(|head| &head.values, sizes.count_tokens(), head_width),
        interleave(|head| &head.offsets, query_count, 2 * sizes.count_samples()),
        interleave(|head| &head.logits, query_count, sizes.count_samples()),
        d_references,
    ])
}

fn differentiate_head(
    sizes: &DeformableSizes,
    [image, head]: [usize; 2],
    [values, offsets, weights, references]: [&[f32]; 4],
    dy: &[f32],
) -> HeadGradients {
    let &DeformableSizes { query_count, head_count, head_width, reference_width, .. } = sizes;
    let (token_count, sample_count) = (sizes.count_tokens(), sizes.count_samples());
    // Within all heads' rows, one head's values would occupy only a few cache sets.
    let stride = head_width.next_multiple_of(LANES);
    let mut head_values = vec![0.0; token_count * stride];
    let rows = values.chunks(head_width).skip(image * token_count * head_count + head);
    for (copy, row) in head_values.chunks_mut(stride).zip(rows.step_by(head_count)) {
        copy[..head_width].copy_from_slice(row);
    }
    let mut gradients = HeadGradients {
        values: vec![0.0; token_count * stride],
        offsets: allocate_uninit(query_count * sample_count * 2),
        logits: allocate_uninit(query_count * sample_count),
        references: vec![0.0; query_count * reference_width],
    };
    let mut sampler = Sampler::new(sizes, image, offsets, references);
    vectorise!(simd => {
        for query in 0..query_count {
            let row = (image * query_count + query) * head_count + head;
            let (dy, weights) = (&dy[row * head_width..][..head_width], &weights[row * sample_count..]);
            let d_logits = &mut gradients.logits[query * sample_count..][..sample_count];
            let d_offsets = &mut gradients.offsets.as_chunks_mut().0[query * sample_count..][..sample_count];
            let mut weighted_sum = 0.0;
            for (index, sample) in sampler.locate_samples(row).iter().enumerate() {
                let (weight, d_values) = (weights[index], &mut gradients.values[..]);
                let [d_weight, dx, dy] =
                    differentiate_sample(simd, sample, weight, dy, &head_values, d_values, stride);
                (d_logits[index], d_offsets[index]) = (d_weight, [weight * dx, weight * dy]);
                weighted_sum += weight * d_weight;
            }
            for (gradient, weight) in d_logits.iter_mut().zip(weights) {
                *gradient = weight * (*gradient - weighted_sum);
            }
            let d_reference = &mut gradients.references[query * reference_width..][..reference_width];
            differentiate_locations(sizes, &sampler, row, d_offsets, d_reference);
        }
        gradients
    })
}

/// Adds the sample's share to `d_values`. Returns the dot product of `dy` with the interpolated
/// value, and the derivatives of that by the sample's x and y. `stride` is the length of a token's row.
#[inline(always)]
fn differentiate_sample<S: Simd>(
    simd: S,
    sample: &Sample,
    weight: f32,
    dy: &[f32],
    values: &[f32],
    d_values: &mut [f32],
    stride: usize,
) -> [f32; 3] {
    let (corners, mut products) = (sample.list_corners(), [splat(simd, 0.0); 4]);
    for offset in vector_offsets(dy.len()) {
        let dy = load(simd, dy, offset);
        for (product, (token, factor)) in products.iter_mut().zip(corners) {
            *product = load(simd, values, token * stride + offset).mul_add(dy, *product);
            accumulate(dy * (weight * factor), d_values, token * stride + offset);
        }
    }
    let (Sample { x, y }, [a, b, c, d]) = (sample, products);
    let (top, bottom) = (a * x.weights[0] + b * x.weights[1], c * x.weights[0] + d * x.weights[1]);
    let (left, right) = (a * y.weights[0] + c * y.weights[1], b * y.weights[0] + d * y.weights[1]);
    [
        (top * y.weights[0] + bottom * y.weights[1]).reduce_sum(),
        (left * x.slopes[0] + right * x.slopes[1]).reduce_sum(),
        (top * y.slopes[0] + bottom * y.slopes[1]).reduce_sum(),
    ]
}

/// Turns `gradients` from those of the sampling locations of `row` into those of its offsets, and
/// adds their shares to `d_reference`.
#[inline(always)]
fn differentiate_locations(
    sizes: &DeformableSizes,
    sampler: &Sampler,
    row: usize,
    gradients: &mut [[f32; 2]],
    d_reference: &mut [f32],
) {
    let offsets = sampler.get_offsets(row).chunks(sizes.point_count);
    let levels = gradients.chunks_mut(sizes.point_count).zip(offsets).zip(&sampler.grids);
    for ((gradients, offsets), &grid) in levels {
        let units = sampler.get_offset_units(row, grid);
        for (axis, length) in [grid.size.width, grid.size.height].into_iter().enumerate() {
            let (mut sum, mut offset_product) = (0.0, 0.0);
            for (gradient, offset) in gradients.iter_mut().zip(offsets) {
                sum += gradient[axis];
                offset_product += gradient[axis] * offset[axis];
                gradient[axis] *= units[axis];
            }
            d_reference[axis] += sum * length as f32;
            if let Some(d_side) = d_reference.get_mut(2 + axis) {
                *d_side += offset_product * length as f32 * sizes.get_box_offset_scale() as f32;
            }
        }
    }
}

/// Converts one `[row_count, row_length or more]` buffer for each head of each image to
/// `[batch, row_count, head_count, row_length]`.
fn interleave_heads(heads: &[&[f32]], [head_count, row_count, row_length]: [usize; 3]) -> Vec<f32> {
    let (stride, width) = (heads[0].len() / row_count, head_count * row_length);
    let mut output = allocate_uninit(heads.len() * row_count * row_length);
    let rows = output.par_chunks_mut(width).enumerate().with_min_len(count_rows_per_chunk(width));
    rows.for_each(|(index, row)| {
        let image_heads = &heads[index / row_count * head_count..];
        for (destination, head) in row.chunks_mut(row_length).zip(image_heads) {
            destination.copy_from_slice(&head[index % row_count * stride..][..row_length]);
        }
    });
    output
}

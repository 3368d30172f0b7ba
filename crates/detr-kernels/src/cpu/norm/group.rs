use super::sum_parameter_gradients;
use crate::cpu::buffer::allocate_uninit;
use crate::cpu::chunks::split_range;
use crate::cpu::simd::{
    accumulate, load, relu, relu_backward, splat, store, vector_offsets, vectorise,
};
use crate::descriptors::NORM_EPSILON;
use crate::error::{Result, check_length, count_elements, count_rows, ensure};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// The locations that are summed before their sum joins the total, which limits rounding error.
const LOCATIONS_PER_SUM: usize = 256;

/// What [`group_norm`] saves for the backward pass.
pub struct GroupStatistics {
    images: Vec<ImageStatistics>,
    bias: Vec<f32>,
    group_count: usize,
    location_count: usize,
    has_relu: bool,
}

/// One image's norm, by channel: `y = (x - mean) * scale + bias`.
struct ImageStatistics {
    mean: Vec<f32>,
    inverse_std: Vec<f32>,
    /// `inverse_std * weight`.
    scale: Vec<f32>,
}

/// Returns the group norm of `x`, after a ReLU if `has_relu`, and its statistics. Each image is one
/// task. `x` is `[batch_size, locations, channels]`, and `weight` and `bias` are `[channels]`.
pub fn group_norm(
    x: &[f32],
    batch_size: usize,
    [weight, bias]: [&[f32]; 2],
    group_count: usize,
    has_relu: bool,
) -> Result<(Vec<f32>, GroupStatistics)> {
    let channel_count = weight.len();
    check_length("bias", bias.len(), &[channel_count])?;
    ensure!(
        channel_count.is_multiple_of(group_count),
        "`group_count` must divide the {channel_count} channels, got {group_count}"
    );
    let location_count =
        count_rows("x", x.len(), count_elements("x", &[batch_size, channel_count])?)?;
    let (image_length, mut y) = (location_count * channel_count, allocate_uninit(x.len()));
    let images = y.par_chunks_mut(image_length).zip(x.par_chunks(image_length));
    let images =
        images.map(|(y, x)| normalise_image(x, weight, bias, group_count, has_relu, y)).collect();
    Ok((y, GroupStatistics { images, bias: bias.to_vec(), group_count, location_count, has_relu }))
}

/// Turns `gradient` from `dy` into `dx` in place, and returns `[d_weight, d_bias]`.
pub fn group_norm_backward(
    gradient: &mut [f32],
    x: &[f32],
    statistics: &GroupStatistics,
) -> Result<[Vec<f32>; 2]> {
    let GroupStatistics { ref images, ref bias, group_count, location_count, has_relu } =
        *statistics;
    let shape = [images.len(), location_count, bias.len()];
    check_length("x", x.len(), &shape)?;
    check_length("gradient", gradient.len(), &shape)?;
    let image_length = location_count * bias.len();
    let tasks = gradient.par_chunks_mut(image_length).zip(x.par_chunks(image_length)).zip(images);
    let partial_sums = tasks.map(|((gradient, x), image)| {
        backward_image(gradient, x, image, bias, group_count, has_relu)
    });
    Ok(sum_parameter_gradients(partial_sums.collect()))
}

fn normalise_image(
    x: &[f32],
    weight: &[f32],
    bias: &[f32],
    group_count: usize,
    has_relu: bool,
    y: &mut [f32],
) -> ImageStatistics {
    let shape @ [location_count, channel_count] = [x.len() / weight.len(), weight.len()];
    vectorise!(simd => {
        let [sums] = sum_channels(simd, shape, #[inline(always)] |start, offset| {
            [load(simd, x, start + offset)]
        });
        let mean = average_groups(&sums, group_count, location_count);
        let [square_sums] = sum_channels(simd, shape, #[inline(always)] |start, offset| {
            let centred = load(simd, x, start + offset) - load(simd, &mean, offset);
            [centred * centred]
        });
        let variance = average_groups(&square_sums, group_count, location_count);
        let inverse_std: Vec<_> =
            variance.iter().map(|variance| (variance + NORM_EPSILON as f32).sqrt().recip()).collect();
        let scale: Vec<_> = inverse_std.iter().zip(weight).map(|(a, b)| a * b).collect();
        for start in (0..x.len()).step_by(channel_count) {
            for offset in vector_offsets(channel_count) {
                let centred = load(simd, x, start + offset) - load(simd, &mean, offset);
                let affine = centred.mul_add(load(simd, &scale, offset), load(simd, bias, offset));
                store(if has_relu { relu(affine) } else { affine }, &mut y[start..][..channel_count], offset);
            }
        }
        ImageStatistics { mean, inverse_std, scale }
    })
}

/// Turns `gradient` from `dy` into `dx`, and returns `[d_weight, d_bias]` concatenated.
fn backward_image(
    gradient: &mut [f32],
    x: &[f32],
    statistics: &ImageStatistics,
    bias: &[f32],
    group_count: usize,
    has_relu: bool,
) -> Vec<f32> {
    let (mean, inverse_std, scale) =
        (&statistics.mean[..], &statistics.inverse_std[..], &statistics.scale[..]);
    let shape @ [location_count, channel_count] = [x.len() / bias.len(), bias.len()];
    vectorise!(simd => {
        let [d_weight, d_bias] = sum_channels(simd, shape, #[inline(always)] |start, offset| {
            let centred = load(simd, x, start + offset) - load(simd, mean, offset);
            let affine = centred.mul_add(load(simd, scale, offset), load(simd, bias, offset));
            let dy = load(simd, gradient, start + offset);
            let dy = if has_relu { relu_backward(dy, affine) } else { dy };
            store(dy, &mut gradient[start..][..channel_count], offset);
            [dy * centred * load(simd, inverse_std, offset), dy]
        });
        // With g = dy * scale: dx = g - mean(g) - normalised * mean(g * normalised), by group.
        let average_scaled = |sums: &[f32]| {
            let scaled: Vec<_> = sums.iter().zip(scale).map(|(sum, scale)| sum * scale).collect();
            average_groups(&scaled, group_count, location_count)
        };
        let (mean_gradient, mean_product) = (average_scaled(&d_bias), average_scaled(&d_weight));
        for start in (0..x.len()).step_by(channel_count) {
            for offset in vector_offsets(channel_count) {
                let centred = load(simd, x, start + offset) - load(simd, mean, offset);
                let normalised = centred * load(simd, inverse_std, offset);
                let correction = normalised
                    .mul_add(load(simd, &mean_product, offset), load(simd, &mean_gradient, offset));
                let g = load(simd, gradient, start + offset) * load(simd, scale, offset);
                store(g - correction, &mut gradient[start..][..channel_count], offset);
            }
        }
        [d_weight, d_bias].concat()
    })
}

/// Returns `N` sums over all locations, each `[channel_count]`. `compute_terms` takes the index of
/// a location's first value, and the offset of a vector of channels.
#[inline(always)]
fn sum_channels<S: Simd, const N: usize>(
    simd: S,
    [location_count, channel_count]: [usize; 2],
    mut compute_terms: impl FnMut(usize, usize) -> [f32x16<S>; N],
) -> [Vec<f32>; N] {
    let mut totals = [(); N].map(|()| vec![0f32; channel_count]);
    for locations in split_range(0..location_count, LOCATIONS_PER_SUM) {
        for offset in vector_offsets(channel_count) {
            let mut sums = [splat(simd, 0.0); N];
            for location in locations.clone() {
                let terms = compute_terms(location * channel_count, offset);
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += term;
                }
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                accumulate(sum, total, offset);
            }
        }
    }
    totals
}

/// Takes each channel's sum over `location_count` locations, and returns the mean of its group.
fn average_groups(sums: &[f32], group_count: usize, location_count: usize) -> Vec<f32> {
    let group_size = sums.len() / group_count;
    let get_mean = |group: &[f32]| group.iter().sum::<f32>() / (group_size * location_count) as f32;
    sums.chunks(group_size)
        .flat_map(|group| std::iter::repeat_n(get_mean(group), group_size))
        .collect()
}

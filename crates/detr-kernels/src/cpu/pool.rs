//! Max pooling, forward only.

use super::buffer::allocate_uninit;
use super::simd::{load, splat, store, vector_offsets, vectorise};
use crate::descriptors::Window;
use crate::error::{Result, check_length, ensure};
use detr_core::Size;
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// Pools `x`, of `shape` `[batch, height, width, channels]`, over a `window` without dilation, to
/// `[batch, output height, output width, channels]`.
pub fn max_pool(x: &[f32], shape: [usize; 4], window: Window) -> Result<Vec<f32>> {
    check_length("x", x.len(), &shape)?;
    window.validate()?;
    ensure!(window.dilation == 1, "`window.dilation` must be 1, got {}", window.dilation);
    let [batch_size, height, width, channel_count] = shape;
    let (output_size, radius) =
        (window.get_output_size(Size { width, height }), window.kernel_size / 2);
    let get_input_range = |output_index: usize, input_length: usize| {
        let centre = output_index * window.stride;
        centre.saturating_sub(radius)..input_length.min(centre + radius + 1)
    };
    let mut y = allocate_uninit(batch_size * output_size.area() * channel_count);
    y.par_chunks_mut(output_size.width * channel_count).enumerate().for_each(|(scanline, y)| {
        let image = scanline / output_size.height;
        let rows = get_input_range(scanline % output_size.height, height);
        vectorise!(simd => for (output_column, y) in y.chunks_mut(channel_count).enumerate() {
            for offset in vector_offsets(channel_count) {
                let mut max = splat(simd, f32::NEG_INFINITY);
                for row in rows.clone() {
                    for column in get_input_range(output_column, width) {
                        let location = (image * height + row) * width + column;
                        max = max.max(load(simd, x, location * channel_count + offset));
                    }
                }
                store(max, y, offset);
            }
        })
    });
    Ok(y)
}

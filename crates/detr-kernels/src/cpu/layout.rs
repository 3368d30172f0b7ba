//! Conversion from PyTorch's memory layout.

use super::buffer::allocate_uninit;
use super::simd::transpose;
use crate::error::{Result, check_length};

/// Permutes `x`, of `shape` `[batch, channels, height, width]`, to
/// `[batch, height, width, channels]`.
pub fn permute_to_channels_last(x: &[f32], shape: [usize; 4]) -> Result<Vec<f32>> {
    check_length("x", x.len(), &shape)?;
    let [_, channel_count, height, width] = shape;
    let (area, mut y) = (height * width, allocate_uninit(x.len()));
    for (x, y) in x.chunks(channel_count * area).zip(y.chunks_mut(channel_count * area)) {
        transpose((x, area), (y, channel_count), channel_count, area);
    }
    Ok(y)
}

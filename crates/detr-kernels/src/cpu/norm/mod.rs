//! Layer normalisation and group normalisation.

mod group;
mod layer;

pub use group::{GroupStatistics, group_norm, group_norm_backward};
pub use layer::{layer_norm, layer_norm_backward};

use super::buffer::sum_buffers;

/// Adds the chunks' partial sums, each `[d_weight, d_bias]` concatenated, and splits the result.
fn sum_parameter_gradients(partial_sums: Vec<Vec<f32>>) -> [Vec<f32>; 2] {
    let mut d_weight = sum_buffers(partial_sums);
    let d_bias = d_weight.split_off(d_weight.len() / 2);
    [d_weight, d_bias]
}

//! Bicubic interpolation of the position embeddings, as PyTorch's `interpolate` computes it.

use candle_core::{Result, Tensor};
use detr_core::Size;
use detr_nn::runtime::upload;

/// Resizes `table`, `[side, side, width]`, to `[size.height, size.width, width]`.
pub fn interpolate_positions(table: &Tensor, size: Size, antialias: bool) -> Result<Tensor> {
    // Each call resizes the first axis, and then swaps it with the second.
    let resize_axis = |x: &Tensor, length: usize| {
        let (rows, columns, width) = x.dims3()?;
        let weights =
            (0..length).flat_map(|index| compute_weights(index, [rows, length], antialias));
        let weights = upload(weights.collect(), (length, rows), x.device())?.to_dtype(x.dtype())?;
        let resized = weights.matmul(&x.reshape((rows, columns * width))?)?;
        resized.reshape((length, columns, width))?.transpose(0, 1)
    };
    resize_axis(&resize_axis(table, size.height)?, size.width)
}

/// Returns the weight of each input in the output at `index`.
fn compute_weights(
    index: usize,
    [input_length, output_length]: [usize; 2],
    antialias: bool,
) -> Vec<f32> {
    let scale = input_length as f64 / output_length as f64;
    let (centre, mut weights) = ((index as f64 + 0.5) * scale - 0.5, vec![0.0; input_length]);
    if antialias {
        // The filter widens with the scale, and is renormalised at the borders.
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = evaluate_cubic((input as f64 - centre) / scale.max(1.0), -0.5);
        }
    } else {
        // The border's values are repeated.
        for input in [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset) {
            weights[(input as usize).min(input_length - 1)] +=
                evaluate_cubic(input - centre, -0.75);
        }
    }
    let sum: f64 = weights.iter().sum();
    weights.iter().map(|weight| (weight / sum) as f32).collect()
}

/// The cubic convolution kernel of Keys (1981) with the parameter `a`.
fn evaluate_cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        _ => 0.0,
    }
}

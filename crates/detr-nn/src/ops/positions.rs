use super::dispatch::select_gpu_for_device;
use crate::gpu::{self, GpuOp};
use candle_core::{Device, Result, Tensor};
use detr_kernels::descriptors::Padding;
use detr_kernels::descriptors::get_radians_per_token;

/// Returns DETR's sine position encoding: `[batch, height, width, 4 * frequencies.len()]`, with a
/// batch of 1 if all images have the same size.
///
/// A token has a sine and a cosine of its y coordinate at each frequency, and then those of x. A
/// frequency counts the periods over an image's own extent, without its padding. The tokens of an axis
/// have the coordinates 1, 2, ..., or 0.5, 1.5, ... if `is_centred`.
pub fn encode_sine_positions(
    padding: &Padding,
    frequencies: &[f64],
    is_centred: bool,
    device: &Device,
) -> Result<Tensor> {
    let first_coordinate = if is_centred { 0.5 } else { 1.0 };
    if let Some(gpu) = select_gpu_for_device(GpuOp::SinePositions, device)? {
        return gpu::input::encode_sine_positions(&gpu, padding, frequencies, first_coordinate);
    }

    let encode_axis = |length: usize, valid_length: usize| {
        let encode = |index: usize| -> Vec<f32> {
            let angle = (index as f64 + first_coordinate) * get_radians_per_token(valid_length);
            let get_pair =
                |frequency: &f64| <[f32; 2]>::from(((angle * frequency) as f32).sin_cos());
            frequencies.iter().flat_map(get_pair).collect()
        };
        (0..length).map(encode).collect::<Vec<_>>()
    };
    let (full, sizes, mut values) = (padding.full, padding.distinct(), Vec::new());
    for valid in sizes {
        let columns = encode_axis(full.width, valid.width);
        for row in encode_axis(full.height, valid.height) {
            for column in &columns {
                values.extend_from_slice(&row);
                values.extend_from_slice(column);
            }
        }
    }
    Tensor::from_vec(values, (sizes.len(), full.height, full.width, 4 * frequencies.len()), device)
}

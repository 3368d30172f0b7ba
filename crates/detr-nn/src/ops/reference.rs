//! Building blocks of the reference implementations, in plain candle ops.

use crate::runtime::upload;
use candle_core::{D, Device, Result, Tensor};
use detr_core::Size;
use detr_kernels::descriptors::Window;

/// Returns host `values` as a tensor of `shape`, with the device and the dtype of `like`.
pub fn create_constant(values: Vec<f32>, shape: &[usize], like: &Tensor) -> Result<Tensor> {
    upload(values, shape, like.device())?.to_dtype(like.dtype())
}

/// Returns `indices` as a one-dimensional u32 tensor.
pub fn create_indices(indices: impl Iterator<Item = usize>, device: &Device) -> Result<Tensor> {
    let indices: Vec<_> = indices.map(|index| index as u32).collect();
    let length = indices.len();
    upload(indices, length, device)
}

/// A ReLU whose gradient at zero is 0, as in PyTorch; candle's is 1.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    x * x.detach().gt(0.0)?.to_dtype(x.dtype())?
}

/// im2col: gathers each output's patch of `x`, `[batch, height, width, channels]`, into
/// `[batch, output height, output width, kernel_size², channels]`.
pub fn unfold_patches(x: &Tensor, window: Window, padding_value: f64) -> Result<Tensor> {
    let (batch_size, height, width, channel_count) = x.dims4()?;
    let output = window.get_output_size(Size { width, height });
    // The padding is one more row after all locations.
    let location_count = batch_size * height * width;
    let sources = (0..batch_size * output.area()).flat_map(|index| {
        let image = index / output.area();
        let (row, column) = (index % output.area() / output.width, index % output.width);
        window.get_offsets().map(move |(y_offset, x_offset)| {
            let y = (row * window.stride).wrapping_add_signed(y_offset);
            let x = (column * window.stride).wrapping_add_signed(x_offset);
            if y < height && x < width { (image * height + y) * width + x } else { location_count }
        })
    });
    let padding = (Tensor::zeros((1, channel_count), x.dtype(), x.device())? + padding_value)?;
    Tensor::cat(&[&x.reshape((location_count, channel_count))?, &padding], 0)?
        .index_select(&create_indices(sources, x.device())?, 0)?
        .reshape((
            batch_size,
            output.height,
            output.width,
            window.kernel_size.pow(2),
            channel_count,
        ))
}

/// Overwrites the contiguous `destination` with `source`.
pub fn copy_in_place(destination: &Tensor, source: &Tensor) -> Result<()> {
    destination.flatten_all()?.slice_set(&source.flatten_all()?, 0, 0)
}

/// The softmax over the last axis.
pub fn softmax(x: &Tensor) -> Result<Tensor> {
    let exponentials = x.broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)?.exp()?;
    exponentials.broadcast_div(&exponentials.sum_keepdim(D::Minus1)?)
}

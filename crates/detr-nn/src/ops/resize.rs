use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::reference::{create_constant, create_indices};
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor, bail};
use detr_core::Size;
use detr_kernels::descriptors::{Interpolation, get_nearest_indices};

/// Resizes each query's map by nearest neighbour to the features of its image, and adds the two.
///
/// `x` is `[queries, input height, input width, channels]`, `features` is
/// `[batch, height, width, channels]`, and `image_indices` has each query's index in the batch. The
/// result is `[queries, height, width, channels]`.
pub fn add_upsampled(x: &Tensor, features: &Tensor, image_indices: &[usize]) -> Result<Tensor> {
    let (query_count, input_height, input_width, channel_count) = x.dims4()?;
    let (batch_size, height, width, _) = features.dims4()?;
    if features.dim(3)? != channel_count {
        bail!("channel mismatch: `x` is {:?}, `features` is {:?}", x.shape(), features.shape());
    } else if image_indices.len() != query_count {
        bail!("`image_indices` has {} entries for {query_count} queries", image_indices.len());
    } else if let Some(index) = image_indices.iter().find(|&&index| index >= batch_size) {
        bail!("image index {index} is out of range for {batch_size} images");
    }
    if can_use_cpu_kernel(x) {
        return cpu::resize::add_upsampled(x, features, image_indices);
    } else if let Some(gpu) = select_gpu(GpuOp::AddUpsampled, x)? {
        return gpu::resize::add_upsampled(&gpu, x, features, image_indices);
    }
    let (x, features) = (to_full_precision(x)?, to_full_precision(features)?);
    let rows = create_indices(get_nearest_indices(input_height, height), x.device())?;
    let columns = create_indices(get_nearest_indices(input_width, width), x.device())?;
    let images = create_indices(image_indices.iter().copied(), x.device())?;
    let upsampled = x.contiguous()?.index_select(&rows, 1)?.index_select(&columns, 2)?;
    upsampled + features.contiguous()?.index_select(&images, 0)?
}

/// Resizes `x`, `[maps, height, width]`, to `[maps, size.height, size.width]` by bilinear
/// interpolation, with `align_corners=False`.
pub fn resize_bilinear(x: &Tensor, size: Size) -> Result<Tensor> {
    let (_, height, width) = x.dims3()?;
    if x.elem_count() == 0 || size.area() == 0 {
        bail!("`x` and `size` must not be empty, got {:?} and {size}", x.shape());
    }
    if can_use_cpu_kernel(x) {
        return cpu::resize::resize_bilinear(x, size);
    } else if let Some(gpu) = select_gpu(GpuOp::ResizeBilinear, x)? {
        return gpu::resize::resize_bilinear(&gpu, x, size);
    }
    let x = &to_full_precision(x)?;
    let build_matrix = |input_length: usize, output_length: usize| {
        let mut weights = vec![0.0; output_length * input_length];
        let interpolations = Interpolation::for_resize(input_length, output_length);
        for (row, interpolation) in weights.chunks_mut(input_length).zip(interpolations) {
            row[interpolation.low] += 1.0 - interpolation.high_weight;
            row[interpolation.high] += interpolation.high_weight;
        }
        create_constant(weights, &[output_length, input_length], x)
    };
    let resized_rows = x.broadcast_matmul(&build_matrix(width, size.width)?.t()?)?;
    build_matrix(height, size.height)?.broadcast_matmul(&resized_rows)
}

use super::dispatch::select_gpu_for_device;
use crate::gpu::{self, GpuOp};
use candle_core::{Device, Result, Tensor, bail};
use detr_core::Size;
use detr_kernels::descriptors::{IMAGE_DEVIATIONS, IMAGE_MEANS};
use rayon::prelude::*;

/// Normalises row-major RGB `images` with [`IMAGE_MEANS`] and [`IMAGE_DEVIATIONS`], and pads them
/// with zeros at the bottom and the right to their common size: `[batch, height, width, 3]`.
pub fn normalise_images(images: &[(&[u8], Size)], device: &Device) -> Result<Tensor> {
    if images.is_empty() {
        bail!("`images` must not be empty");
    }
    for (index, (bytes, size)) in images.iter().enumerate() {
        if size.area() == 0 || bytes.len() != 3 * size.area() {
            let length = bytes.len();
            bail!(
                "image {index} must be non-empty with 3 bytes per pixel, got {length} bytes for {size}"
            );
        }
    }
    let padded = images.iter().map(|&(_, size)| size).fold(Size::default(), Size::elementwise_max);
    if let Some(gpu) = select_gpu_for_device(GpuOp::NormaliseImages, device)? {
        return gpu::input::normalise_images(&gpu, images, padded);
    }

    let table: [[f32; 256]; 3] = std::array::from_fn(|channel| {
        std::array::from_fn(|byte| {
            (byte as f32 / 255.0 - IMAGE_MEANS[channel]) / IMAGE_DEVIATIONS[channel]
        })
    });
    let mut values = vec![0f32; images.len() * padded.area() * 3];
    let rows = values.par_chunks_mut(3 * padded.width).with_min_len(128);
    rows.enumerate().for_each(|(row, values)| {
        let (bytes, size) = images[row / padded.height];
        let bytes = bytes.chunks(3 * size.width).nth(row % padded.height).unwrap_or_default();
        for (pixel, rgb) in values.as_chunks_mut::<3>().0.iter_mut().zip(bytes.as_chunks::<3>().0) {
            *pixel = [0, 1, 2].map(|channel| table[channel][usize::from(rgb[channel])]);
        }
    });
    Tensor::from_vec(values, (images.len(), padded.height, padded.width, 3), device)
}

//! The model's inputs, built on the device.

use crate::descriptors::{IMAGE_DEVIATIONS, IMAGE_MEANS, Padding, get_radians_per_token};
use crate::gpu::Gpu;
use candle_core::{DType, Result, Tensor, bail};
use detr_core::Size;

/// Returns RGB `images`, normalised and zero-padded to `[batch, padded.height, padded.width, 3]`. They
/// are uploaded as bytes, a quarter of the size of the result.
pub fn normalise_images(gpu: &Gpu, images: &[(&[u8], Size)], padded: Size) -> Result<Tensor> {
    let (mut table, mut parts, mut offset) = (Vec::new(), Vec::new(), 0);
    for &(bytes, size) in images {
        if bytes.len() != size.area().saturating_mul(3) {
            bail!("an RGB image of {size} must have 3 bytes for each pixel, got {}", bytes.len());
        }
        table.extend([offset, size.height, size.width].map(|count| count as u64));
        parts.push(bytes);
        offset += bytes.len();
    }
    let (bytes, table) = (gpu.upload_concurrently(&parts)?, gpu.upload_words(&table)?);
    let output = gpu.allocate((images.len(), padded.height, padded.width, 3), DType::F32)?;
    let counts = [images.len(), padded.height, padded.width];
    let statistics = [IMAGE_MEANS, IMAGE_DEVIATIONS].map(|values| values.map(f64::from));
    let pixel_count = images.len() * padded.area();
    gpu.launch("normalise_images", pixel_count, &[&output, &bytes, &table, &counts, &statistics])?;
    Ok(output)
}

/// Returns the sine position encoding, `[padding.distinct().len(), height, width, 4 * frequencies.len()]`.
/// The first token of an axis has the coordinate `first_coordinate`.
pub fn encode_sine_positions(
    gpu: &Gpu,
    padding: &Padding,
    frequencies: &[f64],
    first_coordinate: f64,
) -> Result<Tensor> {
    let (sizes, Size { width, height }) = (padding.distinct(), padding.full);
    let steps = sizes.iter().flat_map(|size| [size.height, size.width].map(get_radians_per_token));
    let steps = gpu.upload(&steps.collect::<Vec<_>>(), (sizes.len(), 2))?;
    let counts = [sizes.len(), height, width, frequencies.len()];
    let output = gpu.allocate((sizes.len(), height, width, 4 * frequencies.len()), DType::F32)?;
    let frequencies = gpu.upload(frequencies, frequencies.len())?;
    gpu.launch(
        "sine_positions",
        output.elem_count() / 2,
        &[&output, &steps, &frequencies, &counts, &first_coordinate],
    )?;
    Ok(output)
}

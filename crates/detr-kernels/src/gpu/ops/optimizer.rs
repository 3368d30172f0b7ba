//! Clipping, AdamW and the weight average, for all parameters at once.

use crate::descriptors::AdamWStep;
use crate::gpu::Gpu;
use crate::gpu::launch::{BLOCK_SIZE, Parameter, WARP_SIZE};
use candle_core::{DType, Result, Tensor, bail};

/// The values of one parameter that one block takes.
const CHUNK_LENGTH: usize = 1 << 14;

/// Clips the gradients, and updates each parameter in place. A parameter is its weight, its two
/// moments and its gradient, all contiguous, with its learning rate.
///
/// Returns the gradients' norm, which stays on the device.
pub fn run_adamw<'a>(
    gpu: &Gpu,
    parameters: impl Iterator<Item = ([&'a Tensor; 4], f64)>,
    step: AdamWStep,
) -> Result<Tensor> {
    let (table, chunk_count) = upload_chunk_table(gpu, parameters)?;
    let square_sums = gpu.allocate(chunk_count * BLOCK_SIZE / WARP_SIZE, DType::F32)?;
    let norm = gpu.allocate((), DType::F32)?;
    let AdamWStep { gradient_scale, max_gradient_norm: clip, betas, epsilon, weight_decay, .. } =
        step;
    let settings =
        [[gradient_scale, clip], betas, step.get_bias_corrections(), [epsilon, weight_decay]];
    let parameters: [&dyn Parameter; _] = [&table, &chunk_count, &square_sums, &norm, &settings];
    gpu.launch("gradient_square_sums", chunk_count * BLOCK_SIZE, &parameters)?;
    gpu.launch("gradient_norm", BLOCK_SIZE, &parameters)?;
    gpu.launch("adamw", chunk_count * BLOCK_SIZE, &parameters)?;
    Ok(norm)
}

/// Each pair is an average and its latest value.
pub fn update_averages(gpu: &Gpu, pairs: &[[&Tensor; 2]], fraction: f64) -> Result<()> {
    let (table, chunk_count) = upload_chunk_table(gpu, pairs.iter().map(|&pair| (pair, fraction)))?;
    gpu.launch("update_averages", chunk_count * BLOCK_SIZE, &[&table, &chunk_count])
}

/// Splits each row's equally long tensors into chunks. Returns the table, where a chunk has its
/// addresses, its row's number and its length, and the chunk count.
fn upload_chunk_table<'a, const N: usize>(
    gpu: &Gpu,
    rows: impl Iterator<Item = ([&'a Tensor; N], f64)>,
) -> Result<(Tensor, usize)> {
    let mut words = Vec::new();
    for (tensors, number) in rows {
        let (length, mut addresses) = (tensors[0].elem_count(), [0; N]);
        for (address, tensor) in addresses.iter_mut().zip(tensors) {
            if tensor.dtype() != DType::F32 || tensor.elem_count() != length {
                bail!("expected an f32 tensor of {length} values, got {tensor:?}");
            }
            *address = gpu.driver.get_address(tensor)?;
        }
        for start in (0..length).step_by(CHUNK_LENGTH) {
            words.extend(addresses.map(|address| address + (start * size_of::<f32>()) as u64));
            words.extend([number.to_bits(), CHUNK_LENGTH.min(length - start) as u64]);
        }
    }
    Ok((gpu.upload_words(&words)?, words.len() / (N + 2)))
}

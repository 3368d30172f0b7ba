//! The focal and dice losses, in f32.

use crate::descriptors::MaskLoss;
use crate::gpu::launch::{NULL, WARP_SIZE};
use crate::gpu::{Gpu, Op};
use candle_core::{DType, Result, Tensor};
use detr_core::Scoring;

/// The values of one row that one warp sums.
const CHUNK_LENGTH: usize = 1 << 10;

/// The loss of each of `[masks, ...]` logits against targets of the same shape: `[masks]`.
pub fn mask_loss<'a>(
    gpu: &'a Gpu,
    loss: MaskLoss,
    logits: &'a Tensor,
    targets: &Tensor,
) -> Result<Op<'a, 1>> {
    gpu.check_operand("logits", logits, logits.elem_count(), DType::F32)?;
    gpu.check_operand("targets", targets, logits.elem_count(), DType::F32)?;
    let inputs = [logits.detach(), targets.detach()];
    let (row_count, row_length) = (logits.dim(0)?, logits.elem_count() / logits.dim(0)?);
    let (sums, chunk_count) =
        (gpu.allocate_zeros((row_count, 2))?, row_length.div_ceil(CHUNK_LENGTH));
    let counts = [row_count, row_length, chunk_count, (loss == MaskLoss::Dice).into()];
    let launch = move |gpu: &Gpu, name, thread_count, output: &Tensor, dy: &Option<Tensor>| {
        let alpha = f64::from(Scoring::FOCAL_ALPHA);
        gpu.launch(name, thread_count, &[output, &sums, &inputs, dy, &counts, &alpha])
    };
    Ok(Op::new(gpu, (&[row_count], DType::F32), move |losses| {
        launch(gpu, "mask_loss_sums", row_count * chunk_count * WARP_SIZE, &losses, &NULL)?;
        launch(gpu, "mask_loss", row_count, &losses, &NULL)?;
        let shape = logits.shape().clone();
        Ok(move |gpu: &Gpu, dy: Tensor, [logits_gradient]: [_; 1]| {
            let gradient = gpu.allocate(shape, DType::F32)?;
            launch(gpu, "mask_loss_backward", gradient.elem_count(), &gradient, &Some(dy))?;
            gpu.accumulate_gradient(&logits_gradient, gradient)
        })
    }))
}

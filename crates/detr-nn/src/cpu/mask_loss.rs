use crate::graph::{accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};

use detr_kernels::descriptors::MaskLoss;

/// Returns `[masks]` for `logits` and `targets` of shape `[masks, ...]`.
pub fn compute_loss(loss: MaskLoss, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (logits, targets) = (logits.contiguous()?, targets.detach().contiguous()?);
    let mask_count = logits.dim(0)?;
    let (y, sums) = loss
        .forward(&read_values(&logits)?, &read_values(&targets)?, logits.elem_count() / mask_count)
        .map_err(Error::wrap)?;
    record([Some(&logits)], y, &[mask_count], |_| {
        let logits = logits.detach();
        move |dy: Vec<f32>, [logits_slot]| {
            let dx = loss.backward(&read_values(&logits)?, &read_values(&targets)?, &sums, &dy);
            accumulate_gradient(&logits_slot, dx.map_err(Error::wrap)?);
            Ok(())
        }
    })
}

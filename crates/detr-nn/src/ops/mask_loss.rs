use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use crate::cpu::mask_loss as cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor, bail};
use candle_nn::ops::sigmoid;
use detr_core::Scoring;
use detr_kernels::descriptors::MaskLoss;

/// Returns the sigmoid focal loss (Lin et al. 2017) of each mask, averaged over its pixels.
/// `logits` and `targets` are `[masks, ...]`, and the result is `[masks]`.
pub fn focal_loss(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    check_shapes(logits, targets)?;
    if can_use_cpu_kernel(logits) {
        return cpu::compute_loss(MaskLoss::Focal, logits, targets);
    } else if let Some(gpu) = select_gpu(GpuOp::MaskLoss, logits)? {
        return gpu::elementwise::compute_mask_loss(&gpu, MaskLoss::Focal, logits, targets);
    }
    let (logits, targets) = (flatten_masks(logits)?, flatten_masks(&targets.detach())?);
    let cross_entropy = sigmoid_cross_entropy(&logits, &targets)?;
    // In the paper's notation, these are `1 - p_t` and `alpha_t`.
    let error = ((sigmoid(&logits)? * targets.affine(-2.0, 1.0)?)? + &targets)?;
    let alpha = f64::from(Scoring::FOCAL_ALPHA);
    let class_weight = targets.affine(2.0 * alpha - 1.0, 1.0 - alpha)?;
    (class_weight * cross_entropy * error.sqr()?)?.mean(1)
}

/// Returns the elementwise cross-entropy between `sigmoid(logits)` and the probabilities `targets`.
#[doc(alias = "binary_cross_entropy_with_logits")]
pub fn sigmoid_cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let softplus = (logits.relu()? + (logits.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
    softplus - (logits * targets)?
}

/// Returns one minus the smoothed dice coefficient (Milletari et al. 2016) of each mask.
/// `logits` and `targets` are `[masks, ...]`, and the result is `[masks]`.
pub fn dice_loss(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    check_shapes(logits, targets)?;
    if can_use_cpu_kernel(logits) {
        return cpu::compute_loss(MaskLoss::Dice, logits, targets);
    } else if let Some(gpu) = select_gpu(GpuOp::MaskLoss, logits)? {
        return gpu::elementwise::compute_mask_loss(&gpu, MaskLoss::Dice, logits, targets);
    }
    let (probabilities, targets) =
        (sigmoid(&flatten_masks(logits)?)?, flatten_masks(&targets.detach())?);
    let numerator = (&probabilities * &targets)?.sum(1)?.affine(2.0, 1.0)?;
    1.0 - (numerator / ((probabilities + targets)?.sum(1)? + 1.0)?)?
}

/// Returns `[masks, pixels]` at full precision.
fn flatten_masks(masks: &Tensor) -> Result<Tensor> {
    to_full_precision(masks)?.flatten_from(1)
}

fn check_shapes(logits: &Tensor, targets: &Tensor) -> Result<()> {
    if logits.shape() != targets.shape() {
        bail!(
            "shape mismatch: `logits` is {:?}, `targets` is {:?}",
            logits.shape(),
            targets.shape()
        );
    } else if logits.rank() < 2 {
        bail!("`logits` must have at least 2 axes, got {:?}", logits.shape());
    }
    Ok(())
}

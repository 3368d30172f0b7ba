//! Predicted and target masks for the mask losses.

use candle_core::{Result, Tensor, bail};
use detr_core::{Mask, Size};
use detr_nn::{Query, ops, runtime};

/// Computes mask logits on demand, so that the mask head runs only for matched queries.
pub struct MaskSource<'a> {
    /// The size that the batch's images were padded to.
    pub padded_size: Size,
    /// Returns `[queries, height, width]` logits that span the padded image, at any resolution.
    pub compute_logits: &'a dyn Fn(&[Query]) -> Result<Tensor>,
}

impl MaskSource<'_> {
    /// Returns the mask logits of `queries` and their target `masks`, each `[queries, height, width]`
    /// at the padded size. Padding is background.
    pub(crate) fn compute_logits_and_targets(
        &self,
        queries: &[Query],
        masks: &[Option<&Mask>],
    ) -> Result<(Tensor, Tensor)> {
        let padded_size @ Size { width, height } = self.padded_size;
        let mut targets = vec![0u8; queries.len() * width * height];
        for (target, mask) in targets.chunks_mut(width * height).zip(masks) {
            let Some(mask) = mask else {
                bail!("`target.masks` must have one mask per object when masks are trained")
            };
            if mask.size.elementwise_max(padded_size) != padded_size {
                bail!("the target mask size {} exceeds the padded size {padded_size}", mask.size);
            }
            for (row, pixels) in target.chunks_mut(width).zip(mask.pixels.chunks(mask.size.width)) {
                row[..pixels.len()].copy_from_slice(pixels);
            }
        }
        let logits = ops::resize_bilinear(&(self.compute_logits)(queries)?, padded_size)?;
        let targets =
            runtime::upload(targets, logits.shape(), logits.device())?.to_dtype(logits.dtype())?;
        Ok((logits, targets))
    }
}

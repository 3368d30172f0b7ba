use crate::{LossTerm, Matched};
use candle_core::{Result, Tensor, bail};
use detr_core::{Mask, Size};
use detr_nn::{Query, ops, runtime};
use serde::{Deserialize, Serialize};

/// How the criterion gets masks: on request, and only for the queries that were matched.
pub struct MaskSource<'a> {
    /// The size that the batch's pictures were padded to.
    pub padded: Size,
    /// Gives `[queries, height, width]` logits that span the padded size, at any resolution.
    pub logits: &'a dyn Fn(&[Query]) -> Result<Tensor>,
}

impl MaskSource<'_> {
    /// Logits and truth at the padded size, where padding counts as background.
    pub(crate) fn pairs(
        &self,
        queries: &[Query],
        masks: &[Option<&Mask>],
    ) -> Result<(Tensor, Tensor)> {
        let Size { width, height } = self.padded;
        let mut truth = vec![0u8; queries.len() * width * height];
        for (truth, mask) in truth.chunks_mut(width * height).zip(masks) {
            let Some(mask) = mask.filter(|mask| mask.size.enclosing(self.padded) == self.padded)
            else {
                bail!("to train masks, every object needs one of its picture's size")
            };
            for (truth, pixels) in truth.chunks_mut(width).zip(mask.pixels.chunks(mask.size.width))
            {
                truth[..pixels.len()].copy_from_slice(pixels);
            }
        }
        let logits = ops::resize_bilinear(&(self.logits)(queries)?, self.padded)?;
        let truth =
            runtime::upload(truth, logits.shape(), logits.device())?.to_dtype(logits.dtype())?;
        Ok((logits, truth))
    }
}

/// The focal loss of matched masks, averaged over pixels.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Focal {}

impl LossTerm for Focal {
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>> {
        let Some((logits, truth)) = &matched.masks else { return Ok(None) };
        matched.per_mask(&ops::focal_loss(logits, truth)?).map(Some)
    }

    fn needs_masks(&self) -> bool {
        true
    }

    fn trains_boxes(&self) -> bool {
        false
    }
}

/// The dice loss of matched masks, which counts a small object as much as a large one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Dice {}

impl LossTerm for Dice {
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>> {
        let Some((logits, truth)) = &matched.masks else { return Ok(None) };
        matched.per_mask(&ops::dice_loss(logits, truth)?).map(Some)
    }

    fn needs_masks(&self) -> bool {
        true
    }

    fn trains_boxes(&self) -> bool {
        false
    }
}

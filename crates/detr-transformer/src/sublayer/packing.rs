//! The key padding mask of several levels, in the form that the attention kernels take.
//!
//! The kernels take the mask of one rectangular map. Attention is invariant to a permutation of its
//! keys and values, so each image's valid tokens are moved to the front, which gives a map of one row.

use crate::tokens::iter_padding_mask;
use candle_core::{Result, Tensor};
use detr_core::Size;
use detr_nn::Padding;
use detr_nn::runtime::upload;

/// A permutation of each image's tokens that puts its padding last.
pub struct KeyPacking {
    /// `[batch, tokens]`, row-major: the source of each packed token, as an index into the batch.
    sources: Vec<u32>,
    /// The padding mask of the packed tokens.
    pub padding: Padding,
}

impl KeyPacking {
    /// Returns `None` for a single level or without padding, where no permutation is needed.
    pub fn new(levels: &[Padding]) -> Option<Self> {
        if levels.len() < 2 || !levels.iter().any(Padding::has_padding) {
            return None;
        }
        let token_count = levels.iter().map(|level| level.full.area()).sum();
        let (mut sources, mut valid) = (Vec::new(), Vec::new());
        for image in 0..levels[0].valid.len() {
            let tokens = ((image * token_count) as u32..).zip(iter_padding_mask(levels, image));
            let (padded, unpadded): (Vec<_>, Vec<_>) =
                tokens.partition(|&(_, is_padding)| is_padding);
            valid.push(Size::new(unpadded.len(), 1));
            sources.extend(unpadded.into_iter().chain(padded).map(|(index, _)| index));
        }
        Some(Self { sources, padding: Padding { full: Size::new(token_count, 1), valid } })
    }

    /// Permutes the tokens of `x`, `[batch, tokens, channels]`.
    pub fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let sources = upload(self.sources.clone(), self.sources.len(), x.device())?;
        x.flatten_to(1)?.contiguous()?.index_select(&sources, 0)?.reshape(x.shape())
    }

    /// Restores the original order of the keys in `weights`, `[batch, heads, queries, keys]`.
    pub fn unpack_weights(&self, weights: &Tensor) -> Result<Tensor> {
        let token_count = self.padding.full.area();
        let unpack_image = |(image, sources): (usize, &[u32])| {
            let mut inverse: Vec<_> = (0..token_count as u32).collect();
            inverse.sort_by_key(|&packed| sources[packed as usize]);
            weights.get(image)?.index_select(&upload(inverse, token_count, weights.device())?, 2)
        };
        let images = self.sources.chunks(token_count).enumerate().map(unpack_image);
        Tensor::stack(&images.collect::<Result<Vec<_>>>()?, 0)
    }
}

//! Two-stage queries (Zhu et al. 2021): each token proposes a box, and the top k become the anchors.

use super::queries::DecoderState;
use crate::heads::{BoxEncoding, Heads, inverse_sigmoid};
use crate::tokens::{Tokens, iter_padding_mask, iter_token_centres};
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::{Scoring, Size};
use detr_nn::{LayerNorm, Linear, Padding, PredictionSet, Query, ops};

/// The side of a token's initial box, in strides of its level.
const ANCHOR_SIZE: f32 = 2.0;
/// Added to the logits of padding tokens, which then add no loss and are never matched.
const PADDING_LOGIT_OFFSET: f32 = -100.0;

pub struct ProposalHead {
    projection: Linear,
    norm: LayerNorm,
    heads: Heads,
}

impl ProposalHead {
    pub fn new(width: usize, class_count: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            projection: Linear::new(width, width, vb.pp("projection"))?,
            norm: LayerNorm::new(width, vb.pp("norm"))?,
            heads: Heads::with_references(width, class_count, Scoring::Sigmoid, vb)?,
        })
    }

    fn embed_tokens(&self, tokens: &Tensor) -> Result<Tensor> {
        self.norm.forward(&self.projection.forward(tokens)?)
    }

    /// Returns the class logits of `tokens`, `[batch, tokens, width]`.
    pub fn predict_logits(&self, tokens: &Tensor) -> Result<Tensor> {
        self.heads.predict_logits(&self.embed_tokens(tokens)?)
    }

    /// Returns a prediction for each of `tokens`, whose box refines its row of `priors`, `[batch, tokens, 4]`.
    pub fn predict_from(
        &self,
        tokens: &Tensor,
        priors: &Tensor,
        encoding: BoxEncoding,
    ) -> Result<PredictionSet> {
        self.heads.predict_from(self.embed_tokens(tokens)?, priors, encoding)
    }

    /// Returns one prediction for each token of `memory`. Their loss supervises the encoder directly.
    pub fn forward(&self, Tokens { values, levels, .. }: &Tokens) -> Result<PredictionSet> {
        let embeddings = self.embed_tokens(values)?.flatten(1, values.rank() - 2)?;
        let token_count = embeddings.dim(1)?;
        let to_tensor = |elements, width| {
            Tensor::from_vec(elements, ((), token_count, width), values.device())?
                .to_dtype(values.dtype())
        };
        let (anchors, logit_offsets) = generate_anchors(levels);
        let anchor_logits = inverse_sigmoid(&to_tensor(anchors, 4)?, 1e-3)?;
        let mut proposals = self.heads.predict(embeddings, Some(&anchor_logits))?;
        if logit_offsets.contains(&PADDING_LOGIT_OFFSET) {
            proposals.logits = proposals.logits.broadcast_add(&to_tensor(logit_offsets, 1)?)?;
        }
        Ok(proposals)
    }
}

/// Initialises the queries from the top-k proposals by class score.
///
/// `rank_embedding` is `[queries, width]`. It keeps queries distinct when an image has fewer
/// tokens than queries and proposals repeat.
pub fn select_top_k(
    proposals: &PredictionSet,
    levels: &[Padding],
    rank_embedding: &Tensor,
) -> Result<DecoderState> {
    let (host, batch) = (proposals.to_host()?, proposals.logits.dim(0)?);
    let (query_count, mut selected) = (rank_embedding.dim(0)?, Vec::new());
    for image in 0..batch {
        let is_padding = iter_padding_mask(levels, image);
        let top_k = rank_tokens(host.logits(image), host.logit_count, is_padding, query_count);
        selected.extend(top_k.map(|index| Query { image, index }));
    }
    let gather =
        |values: &Tensor| Query::gather_rows(&selected, values)?.reshape((batch, query_count, ()));
    Ok(DecoderState {
        content: ops::add(&gather(&proposals.embeddings.detach())?, rank_embedding)?,
        embeddings: inverse_sigmoid(&gather(&proposals.boxes.detach())?, 1e-3)?,
        groups: 1,
    })
}

/// Returns the indices of the `count` tokens with the largest of their `logits`, `[tokens, logit_count]`,
/// in descending order. Masked tokens are skipped unless all are, and the others repeat if they are too few.
pub fn rank_tokens(
    logits: &[f32],
    logit_count: usize,
    is_masked: impl Iterator<Item = bool>,
    count: usize,
) -> impl Iterator<Item = usize> {
    let get_max = |logits: &[f32]| logits.iter().copied().fold(f32::MIN, f32::max);
    let scores = logits.chunks(logit_count).map(get_max).enumerate();
    let mut ranked: Vec<_> = scores.zip(is_masked).collect();
    if ranked.iter().any(|(_, is_masked)| !is_masked) {
        ranked.retain(|(_, is_masked)| !is_masked);
    }
    ranked.sort_by(|((_, a), _), ((_, b), _)| b.total_cmp(a));
    ranked.into_iter().map(|((index, _), _)| index).cycle().take(count)
}

/// Returns a box centred on each token, `[images, tokens, 4]`, and the offset of each token's logits,
/// `[images, tokens]`, both row-major. `images` is 1 if all images have the same valid sizes.
fn generate_anchors(levels: &[Padding]) -> (Vec<f32>, Vec<f32>) {
    let (mut boxes, mut logit_offsets) = (Vec::new(), Vec::new());
    for image in 0..levels.iter().map(|level| level.distinct().len()).max().unwrap_or(0) {
        for (level, centre) in iter_token_centres(levels, image) {
            let Size { width, height } = levels[level].valid[image];
            boxes.extend(centre);
            boxes.extend([width, height].map(|side| (ANCHOR_SIZE / side as f32).min(0.5)));
        }
        let get_offset = |is_padding| if is_padding { PADDING_LOGIT_OFFSET } else { 0.0 };
        logit_offsets.extend(iter_padding_mask(levels, image).map(get_offset));
    }
    (boxes, logit_offsets)
}

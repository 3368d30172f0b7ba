//! The first stage of a two-stage decoder: each token refines a prior box, and the best become references.

use crate::decoder::config::TransformerDecoderConfig;
use crate::decoder::proposals::{ProposalHead, rank_tokens};
use crate::tokens::{Tokens, iter_padding_mask, iter_token_centres};
use candle_core::{D, Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{PredictionSet, Query, runtime};

/// The side of a prior box on the first level, as a fraction of the image's. It doubles with each level.
const PRIOR_SIDE: f32 = 0.05;
/// A token is excluded if it is padding, or if a coordinate of its prior is outside this range.
const VALID_COORDINATES: std::ops::Range<f32> = 0.01..0.99;

pub struct FirstStage {
    /// One for each group of queries.
    heads: Vec<ProposalHead>,
    config: TransformerDecoderConfig,
}

/// The input of the first stage.
struct Candidates {
    /// `[batch, tokens, width]`: the memory, with zeros for the excluded tokens.
    memory: Tensor,
    /// `[batch, tokens, 4]`.
    priors: Tensor,
    /// `[batch, tokens]`, row-major.
    is_excluded: Vec<bool>,
}

impl FirstStage {
    pub fn new(
        config: TransformerDecoderConfig,
        width: usize,
        class_count: usize,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let (name, class_count) =
            if config.objectness { ("objectness", 1) } else { ("proposals", class_count) };
        let build_head =
            |group| ProposalHead::new(width, class_count, vb.pp("groups").pp(group).pp(name));
        Ok(Self { heads: (0..config.groups).map(build_head).collect::<Result<_>>()?, config })
    }

    /// Returns the detached top-k boxes of each of `groups`, `[batch, groups * queries, 4]`, and the
    /// predictions that train this stage: of every token for objectness, and otherwise of the top k.
    pub fn select_boxes(&self, memory: &Tokens, groups: usize) -> Result<(Tensor, PredictionSet)> {
        let Candidates { memory, priors, is_excluded } = list_candidates(memory)?;
        let (batch_size, token_count, _) = memory.dims3()?;
        let (heads, TransformerDecoderConfig { objectness, queries: query_count, .. }) =
            (&self.heads[..groups], self.config);
        let logits = heads.iter().map(|head| Ok(head.predict_logits(&memory.detach())?.detach()));
        let logits = logits.collect::<Result<Vec<_>>>()?;
        let (logit_count, logits) =
            (logits[0].dim(2)?, runtime::download(&Vec::from_iter(&logits))?);

        let (mut boxes, mut sets) = (Vec::new(), Vec::new());
        for (head, logits) in heads.iter().zip(logits.chunks(logits.len() / groups)) {
            let mut selected = Vec::new();
            for (image, logits) in logits.chunks(token_count * logit_count).enumerate() {
                // As in Deformable DETR, objectness learns to give the excluded tokens a low score.
                let is_masked = is_excluded[image * token_count..]
                    .iter()
                    .map(|&is_excluded| is_excluded && !objectness);
                selected.extend(
                    rank_tokens(logits, logit_count, is_masked, query_count)
                        .map(|index| Query { image, index }),
                );
            }
            let gather = |x: &Tensor| {
                Query::gather_rows(&selected, x)?.reshape((batch_size, query_count, ()))
            };
            let predict = |memory: &Tensor, priors: &Tensor| {
                head.predict_from(memory, priors, self.config.get_box_encoding())
            };
            let set = if objectness {
                predict(&memory, &priors)?
            } else {
                predict(&gather(&memory)?, &gather(&priors)?)?
            };
            boxes.push(if objectness { gather(&set.boxes.detach())? } else { set.boxes.detach() });
            sets.push(set);
        }
        let join = |get_field: fn(&PredictionSet) -> &Tensor| {
            Tensor::cat(&Vec::from_iter(sets.iter().map(get_field)), 1)
        };
        let set = PredictionSet::new(
            join(|set| &set.logits)?,
            join(|set| &set.boxes)?,
            join(|set| &set.embeddings)?,
            sets[0].scoring,
        );
        Ok((
            Tensor::cat(&boxes, 1)?,
            PredictionSet { groups, is_class_agnostic: objectness, ..set },
        ))
    }
}

fn list_candidates(Tokens { values, levels, .. }: &Tokens) -> Result<Candidates> {
    let (batch_size, mut priors, mut is_excluded) = (values.dim(0)?, Vec::new(), Vec::new());
    for image in 0..batch_size {
        for ((level, [x, y]), is_padding) in
            iter_token_centres(levels, image).zip(iter_padding_mask(levels, image))
        {
            let side = PRIOR_SIDE * 2f32.powi(level as i32);
            let is_valid = !is_padding
                && [x, y, side].iter().all(|value| {
                    *value > VALID_COORDINATES.start && *value < VALID_COORDINATES.end
                });
            priors.extend(if is_valid { [x, y, side, side] } else { [1.0; 4] });
            is_excluded.push(!is_valid);
        }
    }
    let token_count = is_excluded.len() / batch_size;
    let upload = |elements, width| {
        runtime::upload(elements, (batch_size, token_count, width), values.device())?
            .to_dtype(values.dtype())
    };
    let mut memory = values.reshape((batch_size, token_count, values.dim(D::Minus1)?))?;
    if is_excluded.contains(&true) {
        let mask = is_excluded.iter().map(|&is_excluded| f32::from(!is_excluded)).collect();
        memory = memory.broadcast_mul(&upload(mask, 1)?)?;
    }
    Ok(Candidates { memory, priors: upload(priors, 4)?, is_excluded })
}

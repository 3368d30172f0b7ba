//! Query denoising (Li et al. 2022): queries from noised targets, whose assignment is known.

use super::config::TransformerDecoderConfig;
use super::queries::DecoderState;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::{Assignment, Centered, Corners, Pair, Seed, Target};
use detr_nn::{Pass, PredictionSet, init};
use rand::{Rng, RngExt};

/// The probability that a label is replaced by a random one.
const LABEL_NOISE: f64 = 0.2;
/// The maximum change of a box's size, and twice the maximum shift of its centre, relative to its size.
const BOX_NOISE: f32 = 0.4;

pub struct Denoising {
    groups: usize,
    is_contrastive: bool,
    /// `[classes + 1, width]`: the content query of each class, and last that of a padding query.
    label_embedding: Tensor,
}

impl Denoising {
    /// Returns `None` if `config` has no denoising groups.
    pub fn new(
        config: &TransformerDecoderConfig,
        class_count: usize,
        width: usize,
        vb: &VarBuilder,
    ) -> Result<Option<Self>> {
        if config.denoising == 0 {
            return Ok(None);
        }
        let label_embedding =
            vb.get_with_hints((class_count + 1, width), "training.classes.table", init::NORMAL)?;
        Ok(Some(Self {
            groups: config.denoising,
            is_contrastive: config.contrastive,
            label_embedding,
        }))
    }

    /// In training, calls `decode` on the noised queries, and returns its sets with their assignment.
    pub fn decode_noised_targets(
        &self,
        pass: &mut Pass,
        decode: impl FnOnce(DecoderState, &mut Pass) -> Result<Vec<PredictionSet>>,
    ) -> Result<Option<Vec<PredictionSet>>> {
        let Some(seed) = pass.draw() else { return Ok(None) };
        let (state, assignment) = self.create_noised_queries(pass.targets(), seed)?;
        let assign = |set| PredictionSet { assignment: Some(assignment.clone()), ..set };
        Ok(Some(decode(state, pass)?.into_iter().map(assign).collect()))
    }

    /// Creates a noised query for each object in each group, and returns them with each image's
    /// assignment. A group is padded to the largest object count of the batch. A contrastive group
    /// then has as many negative queries, which are assigned no object.
    fn create_noised_queries(
        &self,
        targets: &[Target],
        seed: Seed,
    ) -> Result<(DecoderState, Vec<Assignment>)> {
        let (table, batch, mut rng) = (&self.label_embedding, targets.len(), seed.create_rng());
        let slot_count = targets.iter().map(Target::len).max().unwrap_or(0).max(1);
        let group_size = if self.is_contrastive { 2 * slot_count } else { slot_count };
        let (class_count, query_count) = (table.dim(0)? - 1, self.groups * group_size);
        let (mut labels, mut anchor_logits) = (Vec::new(), Vec::new());
        let mut assignments = vec![Vec::new(); batch];
        for (target, assignment) in targets.iter().zip(&mut assignments) {
            for (query, object) in (0..query_count).map(|query| (query, query % slot_count)) {
                let Some((&class, &bbox)) =
                    target.classes.get(object).zip(target.boxes.get(object))
                else {
                    labels.push(class_count as u32);
                    anchor_logits.extend([0.0; 4]);
                    continue;
                };
                let is_negative = query % group_size >= slot_count;
                assignment.extend((!is_negative).then_some(Pair { query, object }));
                let is_replaced = rng.random_bool(LABEL_NOISE);
                labels.push(if is_replaced { rng.random_range(0..class_count) } else { class } as u32);
                let noised = match self.is_contrastive {
                    true => jitter_corners(bbox, is_negative, &mut rng),
                    false => jitter_box(bbox, &mut rng),
                };
                let noised = noised.map(|value| value.clamp(1e-3, 1.0 - 1e-3));
                anchor_logits.extend(noised.map(|value| (value / (1.0 - value)).ln()));
            }
        }
        let labels = Tensor::new(labels, table.device())?;
        let content = table.index_select(&labels, 0)?.reshape((batch, query_count, ()))?;
        let embeddings = Tensor::from_vec(anchor_logits, (batch, query_count, 4), table.device())?
            .to_dtype(table.dtype())?;
        Ok((DecoderState { content, embeddings, groups: self.groups }, assignments))
    }
}

/// Returns `(cx, cy, w, h)` with DN-DETR's noise.
fn jitter_box(Centered { cx, cy, w, h }: Centered, rng: &mut impl Rng) -> [f32; 4] {
    [(cx, w / 2.0), (cy, h / 2.0), (w, w), (h, h)]
        .map(|(value, scale)| value + BOX_NOISE * scale * rng.random_range(-1.0..1.0))
}

/// Returns `(cx, cy, w, h)` with DINO's noise: each side of the box moves by up to half its size,
/// or for a negative query by a half to the whole of it.
fn jitter_corners(bbox: Centered, is_negative: bool, rng: &mut impl Rng) -> [f32; 4] {
    let Corners { x0, y0, x1, y1 } = bbox.into();
    let [x0, y0, x1, y1] =
        [(x0, bbox.w), (y0, bbox.h), (x1, bbox.w), (y1, bbox.h)].map(|(value, side)| {
            let fraction: f32 = rng.random_range(-0.5..0.5);
            let margin = if is_negative { 0.5f32.copysign(fraction) } else { 0.0 };
            (value + (fraction + margin) * side).clamp(0.0, 1.0)
        });
    Centered::from(Corners { x0: x0.min(x1), y0: y0.min(y1), x1: x0.max(x1), y1: y0.max(y1) })
        .into()
}

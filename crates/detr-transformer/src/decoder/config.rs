use crate::dimensions::AddedAt;
use crate::heads::BoxEncoding;
use crate::tokens::Tokens;
use candle_core::{Result, bail};
use detr_core::Scoring;
use detr_nn::ops;
use serde::{Deserialize, Serialize};

const MAX_GROUP_COUNT: usize = 100;

/// The transformer decoder. The default is the paper's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TransformerDecoderConfig {
    /// The number of layers, at least 1.
    pub layers: usize,
    /// The number of learned object queries.
    pub queries: usize,
    /// Where the object queries, the paper's output position encodings, are added.
    pub query_positions: AddedAt,
    /// Whether the spatial position encoding applies to the keys of cross-attention.
    pub memory_positions: bool,
    /// Whether the class logits go through a softmax or a sigmoid.
    pub scoring: Scoring,
    /// Conditional cross-attention (Meng et al. 2021): each query has a reference point, and its
    /// content and spatial parts are concatenated.
    pub conditional: bool,
    /// Whether each conditional query is an anchor box that every layer refines (Liu et al. 2022).
    pub anchors: bool,
    /// Two-stage queries (Zhu et al. 2021): the anchors are the encoder's top-k proposals.
    pub proposals: bool,
    /// The temperature of the sine encoding of reference points and anchors.
    pub temperature: f64,
    /// The number of query groups in training, each matched independently (Chen et al. 2023).
    /// Inference uses one.
    pub groups: usize,
    /// The number of denoising groups: noised target boxes that training adds as anchors (Li et al. 2022).
    pub denoising: usize,
    /// Whether each denoising group also has negative queries, with more noise (Zhang et al. 2023).
    pub contrastive: bool,
    /// Whether this is the decoder of Deformable DETR (Zhu et al. 2021), whose queries have the
    /// reference points or boxes that deformable cross-attention needs. The keys below apply to it.
    pub deformable: bool,
    /// Whether each layer's boxes become the next layer's references.
    pub refine_boxes: bool,
    /// Whether a layer's box loss also trains the previous layer's offsets (Zhang et al. 2023).
    pub look_forward_twice: bool,
    /// Whether all layers share one pair of prediction heads.
    pub shared_heads: bool,
    /// Whether a norm precedes the heads.
    pub final_norm: bool,
    /// Whether proposals predict objectness, with a loss on every token. Otherwise they predict
    /// classes, with a loss on the top k.
    pub objectness: bool,
    /// Mixed query selection (Zhang et al. 2023): proposals give only the boxes, and the content
    /// queries are learned.
    pub mixed_queries: bool,
    /// Whether a box is predicted in units of its reference's size, as in LW-DETR and RF-DETR, and not
    /// as an offset of logits. Mixed queries then each learn an offset from their proposal too.
    pub relative_boxes: bool,
}

impl Default for TransformerDecoderConfig {
    fn default() -> Self {
        Self {
            layers: 6,
            queries: 100,
            query_positions: AddedAt::Attention,
            memory_positions: true,
            scoring: Scoring::Softmax,
            conditional: false,
            anchors: false,
            proposals: false,
            temperature: 10_000.0,
            groups: 1,
            denoising: 0,
            contrastive: false,
            deformable: false,
            refine_boxes: false,
            look_forward_twice: false,
            shared_heads: true,
            final_norm: true,
            objectness: false,
            mixed_queries: false,
            relative_boxes: false,
        }
    }
}

impl TransformerDecoderConfig {
    /// Returns an error for a setting that is out of range, or that needs another one.
    pub(super) fn check(&self) -> Result<()> {
        let Self { groups, denoising, .. } = *self;
        if self.layers == 0 {
            bail!("`model.decoder.layers` must be at least 1, got 0");
        } else if self.query_positions == AddedAt::Nowhere {
            bail!(
                "`model.decoder.query_positions` must be `attention` or `input`, got `nowhere`: all queries would be identical"
            );
        } else if !(1..=MAX_GROUP_COUNT).contains(&groups) {
            bail!("`model.decoder.groups` must be from 1 to {MAX_GROUP_COUNT}, got {groups}");
        } else if denoising > MAX_GROUP_COUNT {
            bail!("`model.decoder.denoising` must be at most {MAX_GROUP_COUNT}, got {denoising}");
        } else if self.deformable && self.conditional {
            bail!("`model.decoder.deformable` and `model.decoder.conditional` cannot both be true");
        } else if self.deformable && self.query_positions != AddedAt::Attention {
            bail!("a deformable decoder needs `model.decoder.query_positions` to be `attention`");
        }
        let (deformable, proposals) =
            (("deformable", self.deformable), ("proposals", self.proposals));
        let anchors = ("anchors", self.anchors);
        let prerequisites = [
            ("anchors", self.anchors, ("conditional", self.conditional)),
            ("proposals", self.proposals, if self.deformable { deformable } else { anchors }),
            ("denoising", denoising > 0, if self.deformable { proposals } else { anchors }),
            ("contrastive", self.contrastive, ("denoising", denoising > 0)),
            ("look_forward_twice", self.look_forward_twice, ("refine_boxes", self.refine_boxes)),
        ];
        let proposal_keys = [
            ("objectness", self.objectness),
            ("mixed_queries", self.mixed_queries),
            ("relative_boxes", self.relative_boxes),
        ];
        let deformable_keys = [
            ("refine_boxes", self.refine_boxes),
            ("shared_heads = false", !self.shared_heads),
            ("final_norm = false", !self.final_norm),
        ];
        let all_deformable_keys = deformable_keys.into_iter().chain(proposal_keys);
        let unmet = (prerequisites.into_iter())
            .chain(all_deformable_keys.map(|(key, is_set)| (key, is_set, deformable)))
            .chain(proposal_keys.map(|(key, is_set)| (key, is_set, proposals)))
            .find(|&(_, is_set, (_, is_met))| is_set && !is_met);
        match unmet {
            Some((key, _, (other, _))) => {
                bail!("`model.decoder.{key}` needs `model.decoder.{other}`, which is off")
            }
            None => Ok(()),
        }
    }

    pub(super) fn get_box_encoding(&self) -> BoxEncoding {
        if self.relative_boxes { BoxEncoding::Relative } else { BoxEncoding::Logit }
    }

    /// Returns `memory` in the compute dtype, without its positions unless `memory_positions` is set.
    pub(super) fn prepare_memory(&self, memory: &Tokens) -> Result<Tokens> {
        let mut memory = memory.with_values(ops::to_compute_dtype(&memory.values)?);
        if !self.memory_positions {
            (memory.positions, memory.transform) = (None, None);
        }
        Ok(memory)
    }
}

//! The decoder layer of Carion et al. (2020).

use crate::sublayer::{AttentionSublayer, FeedForwardSublayer, LayerConfig};
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{AttentionSite, Branch, Pass};

pub struct DecoderLayer {
    self_attention: AttentionSublayer,
    cross_attention: AttentionSublayer,
    feed_forward: FeedForwardSublayer,
}

/// What a layer's attentions take beside the content queries.
#[derive(Clone, Copy)]
pub struct LayerInputs<'a> {
    /// The positional queries, `[batch or 1, queries, width]`.
    pub query_positions: Option<&'a Tensor>,
    /// Each query's reference point or box, `[batch or 1, queries, 2 or 4]`.
    pub references: Option<&'a Tensor>,
    /// The number of equal groups that the queries form.
    pub groups: usize,
    /// The memory plus its positions.
    pub keys: &'a Tensor,
    pub memory: &'a Tokens,
}

impl DecoderLayer {
    pub fn new(config: &LayerConfig, index: usize, stack: &VarBuilder) -> Result<Self> {
        let vb = stack.pp("layers").pp(index);
        let build_attention = |site, name| AttentionSublayer::new(config, site, vb.pp(name));
        Ok(Self {
            self_attention: build_attention(AttentionSite::Queries(index), "self_attn")?,
            cross_attention: build_attention(AttentionSite::Cross(index), "cross_attn")?,
            feed_forward: FeedForwardSublayer::new(config, &stack.prefix(), vb.pp("ffn"))?
                .with_branch(Branch::DecoderFfn(index)),
        })
    }

    /// Updates the content queries `x`, `[batch, queries, width]`.
    pub fn forward(&self, x: &Tensor, inputs: LayerInputs, pass: &mut Pass) -> Result<Tensor> {
        let LayerInputs { query_positions: positions, references, groups, keys, memory } = inputs;
        let x = self.self_attention.attend_to_queries(x, positions, groups, pass)?;
        let x =
            self.cross_attention.attend_to_memory(&x, positions, references, keys, memory, pass)?;
        self.feed_forward.forward(&x, pass)
    }
}

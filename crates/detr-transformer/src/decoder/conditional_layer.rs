//! The decoder layer of Conditional DETR, which projects content and positions separately.

use crate::sublayer::{
    AttentionContext, FeedForwardSublayer, LayerConfig, Residual, apply_per_group, apply_transform,
};
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{AttentionSite, Branch, Linear, Padding, Pass, init, ops, with_shared_init};

/// The parameters of one attention sublayer.
struct ConditionalAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    /// In cross-attention, only the first layer has it.
    query_position: Option<Linear>,
    key_position: Linear,
    output: Linear,
    residual: Residual,
}

fn build_projection(width: usize, vb: VarBuilder) -> Result<Linear> {
    Linear::with_init(width, width, init::xavier(width, width), init::ZEROS, vb)
}

/// Builds the projection of the spatial queries or of the spatial keys. Unlike the authors', both
/// have the same initial weights, so that attention peaks at the reference point from the first step.
fn build_spatial_projection(width: usize, name: &str, vb: &VarBuilder) -> Result<Linear> {
    let initialiser = init::uniform((12.0 / width as f64).sqrt());
    let get_weight = || vb.pp(name).get_with_hints((width, width), "weight", initialiser);
    let weight = with_shared_init(vb.prefix(), get_weight)?;
    Ok(Linear::from_tensors(weight, vb.pp(name).get_with_hints(width, "bias", init::ZEROS)?))
}

impl ConditionalAttention {
    fn new(
        config: &LayerConfig,
        site: AttentionSite,
        key_position: Linear,
        vb: VarBuilder,
    ) -> Result<Self> {
        let has_query_position = !matches!(site, AttentionSite::Cross(1..));
        let build = |name| build_projection(config.dimensions.width, vb.pp(name));
        Ok(Self {
            query: build("q_proj")?,
            key: build("k_proj")?,
            value: build("v_proj")?,
            query_position: has_query_position.then(|| build("q_pos_proj")).transpose()?,
            key_position,
            output: build("out_proj")?,
            residual: Residual::new(config, Some(Branch::Attention(site)), &vb)?,
        })
    }

    fn project_queries(&self, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let content = self.query.forward(x)?;
        let Some(projection) = &self.query_position else { return Ok(content) };
        ops::add(&content, &projection.forward(positions)?)
    }
}

/// The keys and values of one layer's cross-attention.
pub struct ProjectedMemory<'a> {
    /// `[batch, ..., 2 * width]`: each head's content key, followed by its spatial key.
    keys: Tensor,
    /// `[batch, ..., width]`.
    values: Tensor,
    levels: &'a [Padding],
}

/// The positional inputs of one layer's queries.
pub struct QueryPositions {
    /// The positional queries, `[batch or 1, queries, width]`.
    pub embeddings: Tensor,
    /// The conditional spatial queries, `[batch or 1, queries, width]`.
    pub spatial: Tensor,
    /// The number of equal groups that the queries form.
    pub groups: usize,
}

pub struct ConditionalLayer {
    self_attention: ConditionalAttention,
    cross_attention: ConditionalAttention,
    spatial_query: Linear,
    feed_forward: FeedForwardSublayer,
    heads: usize,
    index: usize,
}

impl ConditionalLayer {
    pub fn new(config: &LayerConfig, index: usize, stack: &VarBuilder) -> Result<Self> {
        let (vb, width) = (stack.pp("layers").pp(index), config.dimensions.width);
        let (self_vb, cross_vb) = (vb.pp("self_attn"), vb.pp("cross_attn"));
        Ok(Self {
            self_attention: ConditionalAttention::new(
                config,
                AttentionSite::Queries(index),
                build_projection(width, self_vb.pp("k_pos_proj"))?,
                self_vb,
            )?,
            spatial_query: build_spatial_projection(width, "q_sine_proj", &cross_vb)?,
            cross_attention: ConditionalAttention::new(
                config,
                AttentionSite::Cross(index),
                build_spatial_projection(width, "k_pos_proj", &cross_vb)?,
                cross_vb,
            )?,
            feed_forward: FeedForwardSublayer::new(config, &stack.prefix(), vb.pp("ffn"))?
                .with_branch(Branch::DecoderFfn(index)),
            heads: config.dimensions.heads,
            index,
        })
    }

    /// Projects `memory` and its additive `positions` once, for all groups of queries.
    pub fn project_memory<'a>(
        &self,
        memory: &'a Tokens,
        positions: &Tensor,
    ) -> Result<ProjectedMemory<'a>> {
        let attention = &self.cross_attention;
        let mut content = attention.key.forward(&memory.values)?;
        let spatial = attention.key_position.forward(positions)?;
        if self.index == 0 {
            content = ops::add(&content, &spatial)?;
        }
        let content = apply_transform(memory.transform.as_ref(), &content, self.heads)?;
        Ok(ProjectedMemory {
            keys: ops::concat_heads(&content, &spatial, self.heads)?,
            values: attention.value.forward(&memory.values)?,
            levels: &memory.levels,
        })
    }

    /// Updates the content queries `x`, `[batch, queries, width]`.
    pub fn forward(
        &self,
        x: &Tensor,
        positions: &QueryPositions,
        memory: &ProjectedMemory,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let x = self.attend_to_queries(x, positions, pass)?;
        let x = self.attend_to_memory(&x, positions, memory, pass)?;
        self.feed_forward.forward(&x, pass)
    }

    fn attend_to_queries(
        &self,
        x: &Tensor,
        positions: &QueryPositions,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let (attention, site) = (&self.self_attention, AttentionSite::Queries(self.index));
        let context =
            AttentionContext { site, levels: &[], transform: None, references: None, groups: 1 };
        attention.residual.forward(x, pass, |x, epilogue, pass| {
            let content_keys = attention.key.forward(x)?;
            let keys =
                ops::add(&content_keys, &attention.key_position.forward(&positions.embeddings)?)?;
            let queries = attention.project_queries(x, &positions.embeddings)?;
            let inputs = [&queries, &keys, &attention.value.forward(x)?];
            let heads = apply_per_group(positions.groups, inputs, |inputs| {
                context.compute_attention(inputs, self.heads, attention.residual.dropout_rate, pass)
            })?;
            attention.output.forward_fused(&heads, epilogue)
        })
    }

    fn attend_to_memory(
        &self,
        x: &Tensor,
        positions: &QueryPositions,
        ProjectedMemory { keys, values, levels }: &ProjectedMemory,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let (attention, site) = (&self.cross_attention, AttentionSite::Cross(self.index));
        let context =
            AttentionContext { site, levels, transform: None, references: None, groups: 1 };
        attention.residual.forward(x, pass, |x, epilogue, pass| {
            let content = attention.project_queries(x, &positions.embeddings)?;
            let spatial = self.spatial_query.forward(&positions.spatial)?;
            let inputs = [&ops::concat_heads(&content, &spatial, self.heads)?, keys, values];
            let heads = context.compute_attention(
                inputs,
                self.heads,
                attention.residual.dropout_rate,
                pass,
            )?;
            attention.output.forward_fused(&heads, epilogue)
        })
    }
}

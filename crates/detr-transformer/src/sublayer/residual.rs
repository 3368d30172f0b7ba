//! Sublayers: a module with its residual connection, dropout and norm.

use super::attention::{Attention, AttentionContext};
use super::config::LayerConfig;
use super::feed_forward::FeedForward;
use super::norm::Norm;
use crate::dimensions::{Dimensions, NormPlacement};
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Epilogue};
use detr_nn::{AblationSite, AttentionSite, Branch, Pass};

/// Returns `x + positions`, or `x` if there are none.
#[doc(alias = "with_pos_embed")]
pub fn add_positions(x: &Tensor, positions: Option<&Tensor>) -> Result<Tensor> {
    positions.map_or_else(|| Ok(x.clone()), |positions| ops::add(x, positions))
}

/// A residual connection with dropout and a norm.
pub struct Residual {
    norm: Box<dyn Norm>,
    placement: NormPlacement,
    /// The name of the branch, if zero ablation can select it.
    branch: Option<Branch>,
    pub dropout_rate: f32,
}

impl Residual {
    pub fn new(config: &LayerConfig, branch: Option<Branch>, vb: &VarBuilder) -> Result<Self> {
        let Dimensions { width, norm: placement, dropout, .. } = config.dimensions;
        let norm = config.norm.build(width, vb.pp("norm"))?;
        Ok(Self { norm, placement, branch, dropout_rate: dropout as f32 })
    }

    /// Computes `norm(x + dropout(branch(x)))`, or `x + dropout(branch(norm(x)))` under pre-norm.
    /// `branch` receives the dropout and the addition as an epilogue, to fuse into its last op.
    pub fn forward(
        &self,
        x: &Tensor,
        pass: &mut Pass,
        branch: impl FnOnce(&Tensor, Epilogue, &mut Pass) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let dropout = pass.dropout(self.dropout_rate);
        let epilogue = Epilogue { dropout, skip: Some(x), relu: false };
        let is_zeroed =
            self.branch.is_some_and(|branch| pass.visit_site(AblationSite { branch, head: None }));
        // A zeroed branch still runs, so that its attention weights can be recorded.
        let add_branch = |input: &Tensor| {
            branch(input, epilogue, pass).map(|sum| if is_zeroed { x.clone() } else { sum })
        };
        match self.placement {
            NormPlacement::Post => self.norm.forward_mixed_precision(&add_branch(x)?),
            NormPlacement::Pre => add_branch(&self.norm.forward_mixed_precision(x)?),
        }
    }
}

/// An [`Attention`] with its residual connection and norm. Each output has the shape of its input.
pub struct AttentionSublayer {
    attention: Box<dyn Attention>,
    residual: Residual,
    site: AttentionSite,
}

impl AttentionSublayer {
    /// Builds the attention that `config` has for `site`.
    pub fn new(config: &LayerConfig, site: AttentionSite, vb: VarBuilder) -> Result<Self> {
        let residual = Residual::new(config, Some(Branch::Attention(site)), &vb)?;
        let (attention, level_count) = match site {
            AttentionSite::Encoder(_) => (&config.encoder_self_attention, config.level_count),
            AttentionSite::Queries(_) => (&config.decoder_self_attention, 0),
            AttentionSite::Cross(_) => (&config.cross_attention, config.level_count),
        };
        Ok(Self {
            attention: attention.build(&config.dimensions, level_count, vb)?,
            residual,
            site,
        })
    }

    /// The encoder's self-attention. The positions are added to the queries and the keys.
    pub fn attend_to_tokens(&self, tokens: &Tokens, pass: &mut Pass) -> Result<Tensor> {
        let context = &self.create_context(tokens);
        self.residual.forward(&tokens.values, pass, |x, epilogue, pass| {
            let queries = &add_positions(x, tokens.positions.as_ref())?;
            self.attention.forward_fused([queries, queries, x], context, epilogue, pass)
        })
    }

    /// The decoder's self-attention on `x`, `[batch, queries, width]`, within each of `groups`
    /// equal groups. `query_positions` are added to the queries and the keys.
    pub fn attend_to_queries(
        &self,
        x: &Tensor,
        query_positions: Option<&Tensor>,
        groups: usize,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let context = &AttentionContext {
            site: self.site,
            levels: &[],
            transform: None,
            references: None,
            groups,
        };
        self.residual.forward(x, pass, |x, epilogue, pass| {
            let queries = &add_positions(x, query_positions)?;
            self.attention.forward_fused([queries, queries, x], context, epilogue, pass)
        })
    }

    /// The decoder's cross-attention from `x`, `[batch, queries, width]`, to `memory`. `keys` is the
    /// memory plus its positions, which all layers share. `references` become
    /// [`AttentionContext::references`].
    pub fn attend_to_memory(
        &self,
        x: &Tensor,
        query_positions: Option<&Tensor>,
        references: Option<&Tensor>,
        keys: &Tensor,
        memory: &Tokens,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let context = &AttentionContext { references, ..self.create_context(memory) };
        self.residual.forward(x, pass, |x, epilogue, pass| {
            let queries = &add_positions(x, query_positions)?;
            self.attention.forward_fused([queries, keys, &memory.values], context, epilogue, pass)
        })
    }

    fn create_context<'a>(&self, keys: &'a Tokens) -> AttentionContext<'a> {
        let (levels, transform) = (&keys.levels, keys.transform.as_ref());
        AttentionContext { site: self.site, levels, transform, references: None, groups: 1 }
    }
}

/// A [`FeedForward`] with its residual connection and norm, or the identity if
/// [`Dimensions::feed_forward`] is 0.
pub struct FeedForwardSublayer(Option<(Box<dyn FeedForward>, Residual)>);

impl FeedForwardSublayer {
    /// Builds the sublayer of one layer of the encoder or decoder with the parameter prefix `stack`.
    pub fn new(config: &LayerConfig, stack: &str, vb: VarBuilder) -> Result<Self> {
        if config.dimensions.feed_forward == 0 {
            return Ok(Self(None));
        }
        let network = config.ffn.build(&config.dimensions, stack, vb.clone())?;
        Ok(Self(Some((network, Residual::new(config, None, &vb)?))))
    }

    /// Names the sublayer's branch, which makes it a site for zero ablation.
    pub fn with_branch(mut self, branch: Branch) -> Self {
        if let Some((_, residual)) = &mut self.0 {
            residual.branch = Some(branch);
        }
        self
    }

    /// Transforms each token of `x`, `[batch, ..., width]`. The output has the same shape.
    pub fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let Some((network, residual)) = &self.0 else { return Ok(x.clone()) };
        residual.forward(x, pass, |x, epilogue, pass| network.forward_fused(x, epilogue, pass))
    }
}

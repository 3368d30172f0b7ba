use crate::graph::run_checkpointed;
use crate::ops::{Dropout, count_multiply_adds};
use crate::runtime::{get_precision, with_precision};
use candle_core::{Result, Tensor};
use detr_core::{Seed, Target};
use std::fmt;
use std::sync::Arc;

/// An attention module whose weights can be recorded, with the index of its layer, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionSite {
    /// The encoder's self-attention, among image tokens.
    Encoder(usize),
    /// The decoder's self-attention, among object queries.
    Queries(usize),
    /// The decoder's cross-attention, from object queries to image tokens.
    Cross(usize),
}

/// A residual branch of the transformer, with the index of its layer, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Branch {
    /// An attention module.
    Attention(AttentionSite),
    /// The feed-forward network of an encoder layer.
    EncoderFfn(usize),
    /// The feed-forward network of a decoder layer.
    DecoderFfn(usize),
}

impl Branch {
    /// Returns the three components of its name, such as `("decoder", 0, "self_attention")`.
    pub fn split_name(self) -> (&'static str, usize, &'static str) {
        match self {
            Self::Attention(AttentionSite::Encoder(layer)) => ("encoder", layer, "attention"),
            Self::Attention(AttentionSite::Queries(layer)) => ("decoder", layer, "self_attention"),
            Self::Attention(AttentionSite::Cross(layer)) => ("decoder", layer, "cross_attention"),
            Self::EncoderFfn(layer) => ("encoder", layer, "ffn"),
            Self::DecoderFfn(layer) => ("decoder", layer, "ffn"),
        }
    }

    /// Whether it is in the encoder, and so can change the memory.
    pub fn is_in_encoder(self) -> bool {
        matches!(self, Self::Attention(AttentionSite::Encoder(_)) | Self::EncoderFfn(_))
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stack, layer, module) = self.split_name();
        write!(f, "{stack}.{layer}.{module}")
    }
}

/// An activation that zero ablation can set to zero. It is displayed as `encoder.5.ffn` or
/// `decoder.0.cross_attention.head.3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AblationSite {
    /// The branch.
    pub branch: Branch,
    /// The index of an attention head, for its slice of the output projection's input; or `None`,
    /// for the branch's output after its last linear layer.
    pub head: Option<usize>,
}

impl fmt::Display for AblationSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.branch)?;
        self.head.map_or(Ok(()), |head| write!(f, ".head.{head}"))
    }
}

/// The context of one forward pass: training or inference mode, the random state, the targets,
/// what to set to zero, and what to record. Every part receives it.
#[derive(Default)]
pub struct Pass<'a> {
    seed: Option<Seed>,
    draw_count: u64,
    targets: &'a [Target],
    attention_weights: Vec<(AttentionSite, Option<Tensor>)>,
    multiply_adds: Vec<(&'static str, u64)>,
    uses_checkpointing: bool,
    zeroed_sites: Vec<AblationSite>,
    /// `None` unless their recording was requested.
    visited_sites: Option<Vec<AblationSite>>,
}

impl<'a> Pass<'a> {
    /// A pass in inference mode, without dropout.
    #[doc(alias = "eval")]
    pub fn inference() -> Self {
        Self::default()
    }

    /// A pass in training mode, with one target for each image. `seed` determines its randomness.
    pub fn training(seed: Seed, targets: &'a [Target]) -> Self {
        Self { seed: Some(seed), targets, ..Self::default() }
    }

    /// Sets whether [`Pass::run_block`] recomputes activations instead of storing them.
    pub fn with_gradient_checkpointing(self, uses_checkpointing: bool) -> Self {
        Self { uses_checkpointing, ..self }
    }

    /// Runs one block of a model. Under gradient checkpointing, only the tensors that `block`
    /// captures are stored, and the backward pass runs it again, with the same random numbers. The
    /// gradients are the same either way. `block` must not read [`Pass::targets`], or update state
    /// such as batch norm's running statistics.
    #[doc(alias = "checkpoint")]
    pub fn run_block(
        &mut self,
        block: impl Fn(&mut Pass) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !std::mem::take(&mut self.uses_checkpointing) {
            return block(self);
        }
        let (block, seed, draw_count) = (Arc::new(block), self.seed, self.draw_count);
        let (shared_block, forward_precision) = (block.clone(), get_precision());
        let zeroed_sites = self.zeroed_sites.clone();
        let recompute = move || {
            let pass =
                &mut Pass { seed, draw_count, ..Pass::default() }.with_zero_ablation(&zeroed_sites);
            with_precision(forward_precision, || shared_block(pass))
        };
        let output = run_checkpointed(|| block(self), recompute);
        self.uses_checkpointing = true;
        output
    }

    /// Runs `forward`, and records its multiply-add count under `name`.
    #[doc(alias = "record_function")]
    pub fn profile<T>(&mut self, name: &'static str, forward: impl FnOnce(&mut Self) -> T) -> T {
        let (output, count) = count_multiply_adds(|| forward(self));
        self.multiply_adds.push((name, count));
        output
    }

    /// Returns the counts that [`Pass::profile`] recorded, in order of completion.
    pub fn get_multiply_adds(&self) -> &[(&'static str, u64)] {
        &self.multiply_adds
    }

    /// Whether the pass is in training mode.
    pub fn is_training(&self) -> bool {
        self.seed.is_some()
    }

    /// The target of each image; empty in inference mode.
    pub fn targets(&self) -> &'a [Target] {
        self.targets
    }

    /// Returns the next random seed, or `None` in inference mode.
    #[doc(alias = "next_seed")]
    pub fn draw(&mut self) -> Option<Seed> {
        self.draw_count += 1;
        self.seed.map(|seed| seed.fold_in(self.draw_count))
    }

    /// Returns a new dropout mask, or `None` in inference mode or if `rate` is 0.
    pub fn dropout(&mut self, rate: f32) -> Option<Dropout> {
        self.draw().filter(|_| rate > 0.0).map(|seed| Dropout { rate, seed })
    }

    /// Requests that the attention weights at `sites` be recorded.
    pub fn with_attention_recording(mut self, sites: &[AttentionSite]) -> Self {
        self.attention_weights.extend(sites.iter().map(|&site| (site, None)));
        self
    }

    /// Stores the result of `compute_weights`, `[batch, heads, queries, keys]`, if `site` was
    /// requested. Otherwise `compute_weights` is not called.
    pub fn record_attention_weights(
        &mut self,
        site: AttentionSite,
        compute_weights: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        let mut entries = self.attention_weights.iter_mut();
        if let Some((_, weights)) = entries.find(|(requested, _)| *requested == site) {
            *weights = Some(compute_weights()?.detach());
        }
        Ok(())
    }

    /// Returns the weights recorded at `site`, `[batch, heads, queries, keys]`, if the model has it.
    pub fn get_attention_weights(&self, site: AttentionSite) -> Option<&Tensor> {
        self.attention_weights.iter().find(|(requested, _)| *requested == site)?.1.as_ref()
    }

    /// Requests that the activations at `sites` be set to zero.
    pub fn with_zero_ablation(mut self, sites: &[AblationSite]) -> Self {
        self.zeroed_sites.extend(sites);
        self
    }

    /// Requests that the arguments of [`Pass::visit_site`] be recorded.
    pub fn with_site_recording(self) -> Self {
        Self { visited_sites: Some(Vec::new()), ..self }
    }

    /// Declares that the model has `site`, and returns whether the caller must set it to zero.
    #[must_use]
    pub fn visit_site(&mut self, site: AblationSite) -> bool {
        if let Some(sites) = &mut self.visited_sites
            && !sites.contains(&site)
        {
            sites.push(site);
        }
        self.zeroed_sites.contains(&site)
    }

    /// Returns the sites that were recorded, in the order of their first visits.
    pub fn get_visited_sites(&self) -> &[AblationSite] {
        self.visited_sites.as_deref().unwrap_or_default()
    }
}

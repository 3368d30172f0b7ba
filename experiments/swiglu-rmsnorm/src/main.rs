//! Other modules inside the built-in layers, in plain candle ops: a SwiGLU feed-forward network
//! (Shazeer 2020), RMSNorm (Zhang and Sennrich 2019), and attention with normalised queries and keys.
//!
//! `cargo run -p swiglu-rmsnorm -- --ablation swiglu --ablation rms-norm --ablation qk-norm`

use candle_core::{D, Result, Tensor};
use candle_nn::{Init, Linear, Module, VarBuilder, linear};
use detr_nn::Pass;
use detr_train::Lab;
use detr_transformer::{
    Attention, AttentionConfig, AttentionContext, Dimensions, FeedForward, FeedForwardConfig, Norm,
    NormConfig,
};
use serde::{Deserialize, Serialize};

/// The `[model.sublayers.ffn]` table of a recipe.
#[derive(Serialize, Deserialize)]
struct SwiGluConfig {}

impl FeedForwardConfig for SwiGluConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        _: &str,
        vb: VarBuilder,
    ) -> Result<Box<dyn FeedForward>> {
        // Three matrices of two thirds the hidden width have as many weights as the paper's two.
        let (width, hidden_width) = (dimensions.width, (2 * dimensions.feed_forward).div_ceil(3));
        Ok(Box::new(SwiGlu {
            gate: linear(width, hidden_width, vb.pp("gate"))?,
            up: linear(width, hidden_width, vb.pp("up"))?,
            down: linear(hidden_width, width, vb.pp("down"))?,
            dropout_rate: dimensions.dropout as f32,
        }))
    }
}

struct SwiGlu {
    gate: Linear,
    up: Linear,
    down: Linear,
    dropout_rate: f32,
}

impl FeedForward for SwiGlu {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let mut hidden = (self.gate.forward(x)?.silu()? * self.up.forward(x)?)?;
        if let Some(dropout) = pass.dropout(self.dropout_rate) {
            hidden = dropout.apply(&hidden)?;
        }
        self.down.forward(&hidden)
    }
}

/// The `[model.sublayers.norm]` table of a recipe.
#[derive(Serialize, Deserialize)]
struct RmsNormConfig {}

impl NormConfig for RmsNormConfig {
    fn build(&self, width: usize, vb: VarBuilder) -> Result<Box<dyn Norm>> {
        Ok(Box::new(RmsNorm { weight: vb.get_with_hints(width, "weight", Init::Const(1.0))? }))
    }
}

/// `candle_nn::RmsNorm` has no backward pass.
struct RmsNorm {
    weight: Tensor,
}

impl Norm for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let root_mean_square = (x.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?;
        x.broadcast_div(&root_mean_square)?.broadcast_mul(&self.weight)
    }
}

/// The table of one attention under `[model.sublayers]`.
#[derive(Serialize, Deserialize)]
struct QkNormConfig {}

impl AttentionConfig for QkNormConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        _: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Attention>> {
        let &Dimensions { width, heads, dropout, .. } = dimensions;
        Ok(Box::new(QkNormAttention {
            projections: detr_nn::Attention::new(width, heads, vb.clone())?,
            query_norm: RmsNormConfig {}.build(width / heads, vb.pp("q_norm"))?,
            key_norm: RmsNormConfig {}.build(width / heads, vb.pp("k_norm"))?,
            dropout_rate: dropout as f32,
        }))
    }

    /// All of its matrix products are `detr_nn`'s.
    fn is_fully_counted(&self) -> bool {
        true
    }
}

/// Multi-head attention with an RMSNorm on each head's queries and keys.
struct QkNormAttention {
    projections: detr_nn::Attention,
    query_norm: Box<dyn Norm>,
    key_norm: Box<dyn Norm>,
    dropout_rate: f32,
}

impl Attention for QkNormAttention {
    fn forward(
        &self,
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let heads = self.projections.heads;
        let normalise_heads = |norm: &dyn Norm, x: &Tensor| {
            norm.forward(&x.reshape(((), x.dim(2)? / heads))?)?.reshape(x.shape())
        };
        let [queries, keys, values] = self.projections.project_inputs(inputs)?;
        let queries = normalise_heads(&*self.query_norm, &queries)?;
        let keys = normalise_heads(&*self.key_norm, &keys)?;
        let y = context.compute_attention(
            [&queries, &keys, &values],
            heads,
            self.dropout_rate,
            pass,
        )?;
        self.projections.output.forward(&y)
    }
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut lab = Lab::default();
    lab.parts.ffns.register::<SwiGluConfig>("swiglu", |config| Box::new(config));
    lab.parts.norms.register::<RmsNormConfig>("rms-norm", |config| Box::new(config));
    lab.parts.attentions.register::<QkNormConfig>("qk-norm", |config| Box::new(config));
    lab.add_ablation(
        "swiglu",
        "SwiGLU feed-forward networks",
        &["model.sublayers.ffn.kind=swiglu"],
    )?;
    lab.add_ablation(
        "rms-norm",
        "RMSNorm for layer norm",
        &["model.sublayers.norm.kind=rms-norm"],
    )?;
    let settings = [
        "model.sublayers.encoder_self_attention.kind=qk-norm",
        "model.sublayers.decoder_self_attention.kind=qk-norm",
        "model.sublayers.cross_attention.kind=qk-norm",
    ];
    lab.add_ablation("qk-norm", "RMSNorm on each head's queries and keys", &settings)?;
    Ok(lab.run())
}

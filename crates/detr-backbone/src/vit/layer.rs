//! One pre-norm transformer layer with LayerScale.

use super::{INITIALISER, VitConfig, build_norm};
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, AttentionOptions};
use detr_nn::{Attention, LayerNorm, Linear, init};

pub struct Layer {
    attention_norm: LayerNorm,
    attention: Attention,
    attention_scale: Tensor,
    ffn_norm: LayerNorm,
    fc1: Linear,
    /// The gate of a SwiGLU. Without one, the activation is a GELU.
    gate: Option<Linear>,
    fc2: Linear,
    ffn_scale: Tensor,
    /// The number of windows whose tokens attend to each other.
    joined_window_count: usize,
}

impl Layer {
    pub fn new(config: &VitConfig, index: usize, vb: VarBuilder) -> Result<Self> {
        let (width, mut hidden_width) = (config.width, config.mlp_ratio * config.width);
        if config.swiglu {
            hidden_width = (hidden_width * 2 / 3).next_multiple_of(8);
        }
        let build_linear = |name, inputs, outputs| {
            Linear::with_init(inputs, outputs, INITIALISER, init::ZEROS, vb.pp(name))
        };
        let is_global = config.outputs.contains(&index);
        Ok(Self {
            attention_norm: build_norm(width, vb.pp("attn.norm"))?,
            attention: Attention::new(width, width / config.head_width, vb.pp("attn"))?,
            attention_scale: vb.get_with_hints(width, "attn.scale", init::ONES)?,
            ffn_norm: build_norm(width, vb.pp("ffn.norm"))?,
            fc1: build_linear("ffn.fc1", width, hidden_width)?,
            gate: config
                .swiglu
                .then(|| build_linear("ffn.gate", width, hidden_width))
                .transpose()?,
            fc2: build_linear("ffn.fc2", hidden_width, width)?,
            ffn_scale: vb.get_with_hints(width, "ffn.scale", init::ONES)?,
            joined_window_count: if is_global { config.windows.pow(2) } else { 1 },
        })
    }

    /// Transforms `x`, `[batch * windows², tokens, width]` in f32.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let normalised = ops::to_compute_dtype(&self.attention_norm.forward(x)?)?;
        let x = ops::add_scaled(x, &self.attend(&normalised)?, &self.attention_scale)?;
        let normalised = ops::to_compute_dtype(&self.ffn_norm.forward(&x)?)?;
        let hidden = self.fc1.forward(&normalised)?;
        let hidden = match &self.gate {
            Some(gate) => {
                let gate = ops::silu(&gate.forward(&normalised)?)?;
                (ops::to_full_precision(&gate)? * ops::to_full_precision(&hidden)?)?
            }
            None => ops::gelu(&hidden)?,
        };
        ops::add_scaled(&x, &self.fc2.forward(&hidden)?, &self.ffn_scale)
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let attend =
            |x| self.attention.forward([x; 3], AttentionOptions::default(), Default::default());
        if self.joined_window_count == 1 {
            return attend(x);
        }
        let (window_count, _, width) = x.dims3()?;
        attend(&x.reshape((window_count / self.joined_window_count, (), width))?)?
            .reshape(x.shape())
    }
}

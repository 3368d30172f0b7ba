use super::mixed_precision::run_in_full_precision;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::LayerNorm;
use serde::{Deserialize, Serialize};

/// The normalisation of each sublayer, and of the output of the encoder and the decoder.
pub trait Norm: Send + Sync {
    /// Normalises `x`, `[batch, ..., width]` in f32. The output has the same shape.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;

    /// Like [`Norm::forward`], but `x` may be bf16, and the output has the dtype of `x`.
    fn forward_mixed_precision(&self, x: &Tensor) -> Result<Tensor> {
        run_in_full_precision("norm", x, |x| self.forward(x))
    }
}

/// The settings of a [`Norm`].
pub trait NormConfig {
    /// Builds a norm over `width` channels.
    fn build(&self, width: usize, vb: VarBuilder) -> Result<Box<dyn Norm>>;
}

/// The paper's norm: layer normalisation.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LayerNormConfig {}

impl NormConfig for LayerNormConfig {
    fn build(&self, width: usize, vb: VarBuilder) -> Result<Box<dyn Norm>> {
        Ok(Box::new(LayerNorm::new(width, vb)?))
    }
}

impl Norm for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        LayerNorm::forward(self, x)
    }

    fn forward_mixed_precision(&self, x: &Tensor) -> Result<Tensor> {
        LayerNorm::forward(self, x)
    }
}

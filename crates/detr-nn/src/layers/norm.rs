use crate::{init, ops};
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

fn get_affine_parameters(channels: usize, vb: &VarBuilder) -> Result<(Tensor, Tensor)> {
    let weight = vb.get_with_hints(channels, "weight", init::ONES)?;
    Ok((weight, vb.get_with_hints(channels, "bias", init::ZEROS)?))
}

/// Layer normalisation over the last axis. Unlike candle's, it has a backward pass.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f64,
}

impl LayerNorm {
    /// Creates a layer with a `weight` of ones and a `bias` of zeros, each `[channels]`.
    pub fn new(channels: usize, vb: VarBuilder) -> Result<Self> {
        let (weight, bias) = get_affine_parameters(channels, &vb)?;
        Ok(Self { weight, bias, epsilon: ops::NORM_EPSILON })
    }

    /// Sets the term that is added to the variance, which is [`ops::NORM_EPSILON`] by default.
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises `x`, `[..., channels]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm_with_epsilon(x, &self.weight, &self.bias, self.epsilon)
    }
}

/// Group normalisation of a channels-last feature map (Wu and He 2018).
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    groups: usize,
}

impl GroupNorm {
    /// Creates a layer with a `weight` of ones and a `bias` of zeros, each `[channels]`.
    pub fn new(channels: usize, groups: usize, vb: VarBuilder) -> Result<Self> {
        get_affine_parameters(channels, &vb).map(|(weight, bias)| Self { weight, bias, groups })
    }

    /// Normalises `x`, `[batch, height, width, channels]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::group_norm(x, &self.weight, &self.bias, self.groups)
    }

    /// Like [`GroupNorm::forward`], followed by a ReLU.
    pub fn forward_relu(&self, x: &Tensor) -> Result<Tensor> {
        ops::group_norm_relu(x, &self.weight, &self.bias, self.groups)
    }
}

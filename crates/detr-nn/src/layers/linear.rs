use crate::init;
use crate::ops::{Epilogue, LayerCache, LinearOp};
use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};

/// A linear layer over the last axis. On a feature map, that is a 1x1 convolution.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Tensor,
    cache: LayerCache,
    allows_bf16_output: bool,
}

impl Linear {
    /// Creates a layer with PyTorch's default initialisation.
    pub fn new(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Self> {
        Self::with_init(inputs, outputs, init::by_fan_in(inputs), init::by_fan_in(inputs), vb)
    }

    /// Creates a layer with these initialisers for `weight`, `[outputs, inputs]`, and `bias`.
    pub fn with_init(
        inputs: usize,
        outputs: usize,
        weight: Init,
        bias: Init,
        vb: VarBuilder,
    ) -> Result<Self> {
        let weight = vb.get_with_hints((outputs, inputs), "weight", weight)?;
        Ok(Self::from_tensors(weight, vb.get_with_hints(outputs, "bias", bias)?))
    }

    /// Creates a layer from `weight`, `[outputs, inputs]`, and `bias`, `[outputs]`.
    pub fn from_tensors(weight: Tensor, bias: Tensor) -> Self {
        Self { weight, bias, cache: LayerCache::default(), allows_bf16_output: false }
    }

    /// See [`Conv2d::feeding_layers`](crate::Conv2d::feeding_layers).
    #[doc(alias = "with_bf16_output")]
    pub fn feeding_layers(self, allows_bf16_output: bool) -> Self {
        Self { allows_bf16_output, ..self }
    }

    /// Computes `x Wᵀ + b`, from `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_fused(x, Epilogue::default())
    }

    /// Like [`Linear::forward`], with `epilogue` fused into the same kernel.
    pub fn forward_fused(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        let op = LinearOp::linear(x, &self.weight, Some(&self.bias), epilogue)?;
        LinearOp { cache: Some(&self.cache), allows_bf16_output: self.allows_bf16_output, ..op }
            .run()
    }
}

use crate::init;
use crate::ops::{self, Epilogue, LayerCache, LinearOp, Window};
use crate::params::{as_channels_last_kernel, frozen};
use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};

/// A channels-last convolution with "same" zero padding.
#[derive(Clone, Debug)]
pub struct Conv2d {
    weight: Tensor,
    scale: Option<Tensor>,
    bias: Option<Tensor>,
    cache: LayerCache,
    allows_bf16_output: bool,
    window: Window,
}

impl Conv2d {
    /// Creates a convolution without bias. Its `weight` is `[outputs, kernel, kernel, inputs]`.
    pub fn new(
        inputs: usize,
        outputs: usize,
        window: Window,
        init: Init,
        vb: VarBuilder,
    ) -> Result<Self> {
        let shape = (outputs, window.kernel_size, window.kernel_size, inputs);
        let weight = as_channels_last_kernel(|| vb.get_with_hints(shape, "weight", init))?;
        Ok(Self {
            weight,
            scale: None,
            bias: None,
            window,
            cache: LayerCache::default(),
            allows_bf16_output: false,
        })
    }

    /// Allows a bf16 output on a CPU under bf16 precision. Only convolutions and linear layers of
    /// this crate may then read the output, as their input or their residual.
    #[doc(alias = "with_bf16_output")]
    pub fn feeding_layers(self, allows_bf16_output: bool) -> Self {
        Self { allows_bf16_output, ..self }
    }

    /// Adds a trainable `bias`.
    pub fn with_bias(self, init: Init, vb: VarBuilder) -> Result<Self> {
        Ok(Self { bias: Some(vb.get_with_hints(self.weight.dim(0)?, "bias", init)?), ..self })
    }

    /// Folds a batch norm with frozen statistics and frozen affine parameters into the convolution.
    #[doc(alias = "FrozenBatchNorm2d")]
    pub fn with_frozen_norm(self, vb: VarBuilder) -> Result<Self> {
        let (vb, channels) = (frozen(vb), self.weight.dim(0)?);
        let get_vector = |name, init| vb.get_with_hints(channels, name, init);
        let std = (get_vector("running_var", init::ONES)? + ops::NORM_EPSILON)?.sqrt()?;
        let scale = (get_vector("weight", init::ONES)? / std)?;
        let bias = (get_vector("bias", init::ZEROS)?
            - (get_vector("running_mean", init::ZEROS)? * &scale)?)?;
        Ok(Self { scale: Some(scale), bias: Some(bias), ..self })
    }

    /// Maps `[batch, height, width, inputs]` to `[batch, height / stride, width / stride, outputs]`,
    /// rounded up.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_fused(x, Epilogue::default())
    }

    /// Like [`Conv2d::forward`], with `epilogue` fused into the same kernel.
    pub fn forward_fused(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        let (scale, bias) = (self.scale.as_ref(), self.bias.as_ref());
        let op = LinearOp::conv2d(x, &self.weight, self.window, scale, bias, epilogue)?;
        LinearOp { cache: Some(&self.cache), allows_bf16_output: self.allows_bf16_output, ..op }
            .run()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::params::Params;
    use candle_core::Device;
    use detr_core::Seed;

    #[test]
    fn pytorch_kernel_is_permuted_only_for_channels_last_convolution() -> Result<()> {
        // All four axes have the same length, so a shape check cannot detect a wrong layout.
        let kernel = Tensor::arange(0f32, 81.0, &Device::Cpu)?.reshape((3, 3, 3, 3))?;
        let values = ["stock.weight", "fused.weight"].map(|name| (name.into(), kernel.clone()));
        let params = Params::new(Seed(0), &Device::Cpu).with_pytorch_values(values.into());
        Conv2d::new(3, 3, Window::new(3, 1), init::ZEROS, frozen(params.builder()).pp("fused"))?;
        candle_nn::conv2d_no_bias(3, 3, 3, Default::default(), params.builder().pp("stock"))?;
        let flatten = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
        let values = params.values();
        assert_eq!(flatten(&values["stock.weight"])?, flatten(&kernel)?);
        assert_eq!(flatten(&values["fused.weight"])?, flatten(&kernel.permute((0, 2, 3, 1))?)?);
        Ok(())
    }
}

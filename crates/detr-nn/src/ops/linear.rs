//! Linear layers and convolutions.

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::flops::record_multiply_adds;
use super::reference::{relu, unfold_patches};
use crate::cpu;
use crate::descriptors::{Epilogue, LinearOp};
use crate::gpu::{self, GpuOp};
use candle_core::{D, DType, Error, Result, Tensor, bail};
use detr_core::Size;
use detr_kernels::cpu::linear::uses_bf16;
use detr_kernels::descriptors::Window;
use detr_kernels::runtime::get_precision;

/// Returns `epilogue(x Wᵀ + bias)`.
///
/// `x` is `[..., in_channels]`, `weight` is `[out_channels, in_channels]` and `bias` is
/// `[out_channels]`. The result is `[..., out_channels]`.
pub fn linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    epilogue: Epilogue,
) -> Result<Tensor> {
    LinearOp::linear(x, weight, bias, epilogue)?.run()
}

/// Returns `epilogue(conv(x) * scale + bias)`,
/// `[batch, output height, output width, out_channels]`.
///
/// `x` is `[batch, height, width, in_channels]` and `weight` is
/// `[out_channels, kernel_size, kernel_size, in_channels]`. `scale` and `bias` are
/// `[out_channels]`. `scale` is that of a frozen batch norm, and gets no gradient.
pub fn conv2d(
    x: &Tensor,
    weight: &Tensor,
    window: Window,
    scale: Option<&Tensor>,
    bias: Option<&Tensor>,
    epilogue: Epilogue,
) -> Result<Tensor> {
    LinearOp::conv2d(x, weight, window, scale, bias, epilogue)?.run()
}

/// Returns `x` as the input of several linear layers or convolutions, and of no other op. If each
/// would save it in bf16 for its backward pass on the CPU, they then share one copy.
pub fn share_bf16_copy(x: &Tensor) -> Result<Tensor> {
    if can_use_cpu_kernel(x) && uses_bf16(get_precision()) && x.dim(D::Minus1)?.is_multiple_of(2) {
        return cpu::linear::cast_to_bf16(x);
    }
    Ok(x.clone())
}

impl<'a> LinearOp<'a> {
    /// Describes a call of [`linear`].
    pub fn linear(
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: Option<&'a Tensor>,
        epilogue: Epilogue<'a>,
    ) -> Result<Self> {
        let (out_channels, _) = weight.dims2()?;
        let output_shape = [&x.dims()[..x.rank().saturating_sub(1)], &[out_channels]].concat();
        Ok(Self::new(x, weight, bias, epilogue, output_shape))
    }

    /// Describes a call of [`conv2d`].
    pub fn conv2d(
        x: &'a Tensor,
        weight: &'a Tensor,
        window: Window,
        scale: Option<&'a Tensor>,
        bias: Option<&'a Tensor>,
        epilogue: Epilogue<'a>,
    ) -> Result<Self> {
        window.validate().map_err(Error::wrap)?;
        let (batch_size, height, width, _) = x.dims4()?;
        let (out_channels, kernel_height, kernel_width, _) = weight.dims4()?;
        if [kernel_height, kernel_width] != [window.kernel_size; 2] {
            bail!("kernel size mismatch: `weight` is {:?}, `window` is {window:?}", weight.shape());
        }
        let Size { width, height } = window.get_output_size(Size { width, height });
        let output_shape = vec![batch_size, height, width, out_channels];
        let window = (window.kernel_size > 1 || window.stride > 1).then_some(window);
        Ok(Self { window, scale, ..Self::new(x, weight, bias, epilogue, output_shape) })
    }

    fn new(
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: Option<&'a Tensor>,
        epilogue: Epilogue<'a>,
        output_shape: Vec<usize>,
    ) -> Self {
        Self {
            x,
            weight,
            window: None,
            scale: None,
            bias,
            epilogue,
            output_shape,
            cache: None,
            allows_bf16_output: false,
        }
    }

    /// Computes the output, and records it in the graph.
    pub fn run(self) -> Result<Tensor> {
        self.check_shapes()?;
        let (Self { x, weight, window, scale, bias, .. }, epilogue) = (&self, self.epilogue);
        let out_channels = weight.dim(0)?;
        let patch_length = weight.elem_count() / out_channels;
        record_multiply_adds(self.output_shape.iter().product::<usize>() * patch_length);
        let gpu_op = if window.is_some() { GpuOp::Convolution } else { GpuOp::Linear };
        // This is the one CPU kernel that also reads bf16.
        if can_use_cpu_kernel(if x.dtype() == DType::BF16 { weight } else { x }) {
            return cpu::linear::run_layer(self);
        } else if let Some(gpu) = select_gpu(gpu_op, x)? {
            return gpu::linear::run_layer(&gpu, self);
        }

        let mut patches = to_full_precision(x)?;
        if let Some(window) = *window {
            patches = unfold_patches(&patches, window, 0.0)?;
        }
        let weight = weight.reshape((out_channels, patch_length))?;
        let mut y = patches.reshape(((), patch_length))?.matmul(&weight.t()?)?;
        if let Some(scale) = scale {
            y = y.broadcast_mul(&scale.detach())?;
        }
        if let Some(bias) = bias {
            y = y.broadcast_add(bias)?;
        }
        y = y.reshape(&self.output_shape[..])?;
        if let Some(dropout) = epilogue.dropout {
            y = dropout.apply(&y)?;
        }
        if let Some(skip) = epilogue.skip {
            y = (y + to_full_precision(skip)?)?;
        }
        if epilogue.relu { relu(&y) } else { Ok(y) }
    }

    fn check_shapes(&self) -> Result<()> {
        let Self { x, weight, .. } = self;
        if weight.elem_count() == 0 {
            bail!("`weight` must not be empty, got {:?}", weight.shape());
        } else if x.dim(D::Minus1)? != weight.dim(D::Minus1)? {
            bail!(
                "input channel mismatch: `x` is {:?}, `weight` is {:?}",
                x.shape(),
                weight.shape()
            );
        }
        let optional_inputs = [
            ("scale", self.scale, &weight.dims()[..1]),
            ("bias", self.bias, &weight.dims()[..1]),
            ("skip", self.epilogue.skip, &self.output_shape),
        ];
        for (name, tensor, expected) in optional_inputs {
            if let Some(actual) = tensor.map(Tensor::dims).filter(|&actual| actual != expected) {
                bail!("shape mismatch: `{name}` is {actual:?}, expected {expected:?}");
            }
        }
        Ok(())
    }
}

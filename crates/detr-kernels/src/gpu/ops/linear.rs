//! Linear layers and convolutions, with their epilogues.
//!
//! cuDNN needs a plan for each input shape, which takes longer than many training steps of a layer.
//! So it gets only the shapes that recur, and any other convolution is a GEMM over im2col patches.

use super::window::SlidingWindow;
use crate::descriptors::{DropoutMask, Window};
use crate::gpu::conversion::Conversion;
use crate::gpu::driver::{Convolution, ConvolutionOperands, Direction, Matmul, MatmulOperands};
use crate::gpu::{ALIGNMENT, Epilogue, Gpu, GradientBuffer, LayerCache, Op};
use candle_core::{D, DType, Result, Shape, Tensor, bail};

/// The operands of `epilogue(scale * (x weightᵀ) + bias)`.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// `[..., inputs]`, or `[batch, height, width, inputs]` with a window.
    pub x: &'a Tensor,
    /// `[outputs, inputs]`, or `[outputs, kernel size, kernel size, inputs]`, in f32.
    pub weight: &'a Tensor,
    /// `None` for a linear layer.
    pub window: Option<Window>,
    /// `[outputs]`, in f32: the factors of a frozen norm.
    pub scale: Option<&'a Tensor>,
    /// `[outputs]`, in f32.
    pub bias: Option<&'a Tensor>,
    /// What follows the bias.
    pub epilogue: Epilogue<'a>,
    /// Where the layer keeps compute copies of `weight` and `bias`.
    pub cache: Option<&'a LayerCache>,
}

/// A linear layer or a convolution, whose differentiable inputs are x, the weight, the bias and the skip.
pub fn linear<'a>(gpu: &'a Gpu, operands: Operands<'a>) -> Result<Op<'a, 4>> {
    let Operands { x, weight, window, scale, bias, epilogue, cache } = operands;
    gpu.check_input("x", x)?;
    let window = window.map(|window| SlidingWindow::new(x, window)).transpose()?;
    let (dtype, output_count, channel_count) = (x.dtype(), weight.dim(0)?, x.dim(D::Minus1)?);
    let tap_count = window.map_or(1, |window| window.window.kernel_size.pow(2));
    let mut shape =
        window.map_or_else(|| x.dims().to_vec(), |window| window.get_output_shape().into());
    shape[x.rank() - 1] = output_count;
    if weight.dim(D::Minus1)? != channel_count {
        bail!("channel mismatch: `x` is {:?}, `weight` is {:?}", x.shape(), weight.shape());
    }
    for (name, operand, length, dtype) in [
        ("weight", Some(weight), output_count * tap_count * channel_count, DType::F32),
        ("scale", scale, output_count, DType::F32),
        ("bias", bias, output_count, DType::F32),
        ("skip", epilogue.skip, shape.iter().product(), dtype),
    ] {
        operand.map_or(Ok(()), |operand| gpu.check_operand(name, operand, length, dtype))?;
    }
    let input_count = window.map_or(channel_count, SlidingWindow::get_patch_length);

    Ok(Op::new(gpu, (&shape, dtype), move |y| {
        let layer = Layer {
            x: x.detach(),
            weight: gpu.get_weight_copy(
                (weight, scale),
                ([output_count, input_count], dtype),
                cache.map(|cache| &cache.weight),
            )?,
            weight_shape: weight.shape().clone(),
            scale: scale.map(Tensor::detach),
            window,
            uses_cudnn: window.zip(cache).is_some_and(|(window, cache)| {
                window.window.kernel_size > 1
                    && [channel_count, output_count].iter().all(|count| count.is_multiple_of(8))
                    && cache.record_input_shape(window.input_shape)
            }),
            row_count: y.elem_count() / output_count,
            input_count,
            output_count,
        };
        layer.run_forward(gpu, &y, bias, epilogue, cache)?;
        let (relu_output, dropout) = (epilogue.relu.then_some(y), epilogue.dropout);
        Ok(move |gpu: &Gpu, dy, buffers| layer.run_backward(gpu, dy, relu_output, dropout, buffers))
    }))
}

/// `y[row_count, output_count] = patches[row_count, input_count] weightᵀ`.
struct Layer {
    x: Tensor,
    /// The compute copy.
    weight: Tensor,
    /// That of the parameter, whose rows are not padded.
    weight_shape: Shape,
    scale: Option<Tensor>,
    /// `None` if `x` is its own matrix of patches.
    window: Option<SlidingWindow>,
    uses_cudnn: bool,
    row_count: usize,
    input_count: usize,
    output_count: usize,
}

impl Layer {
    fn get_patches(&self, gpu: &Gpu) -> Result<Tensor> {
        self.window.map_or_else(|| Ok(self.x.clone()), |window| window.run_im2col(gpu, &self.x))
    }

    /// A row-major matrix is the column-major form of its transpose, so the factors swap.
    fn run_matmul(
        &self,
        gpu: &Gpu,
        (direction, has_relu): (Direction, bool),
        operands: MatmulOperands,
    ) -> Result<()> {
        let (rows, inputs, outputs) = (self.row_count, self.input_count, self.output_count);
        let ([m, n, k], transposes_a, transposes_b) = match direction {
            Direction::Forward => ([outputs, rows, inputs], true, false),
            Direction::InputGradient => ([inputs, rows, outputs], false, false),
            Direction::WeightGradient => ([inputs, outputs, rows], false, true),
        };
        let math = gpu.get_math(self.x.dtype());
        gpu.context.counters.count_launch();
        gpu.driver
            .run_matmul(&Matmul { m, n, k, transposes_a, transposes_b, math, has_relu }, operands)
    }

    /// Returns whether cuDNN has run the call.
    fn try_cudnn(
        &self,
        gpu: &Gpu,
        direction: Direction,
        operands: ConvolutionOperands,
    ) -> Result<bool> {
        let Some(SlidingWindow { window, input_shape }) = self.window.filter(|_| self.uses_cudnn)
        else {
            return Ok(false);
        };
        let math = gpu.get_math(self.x.dtype());
        let call = Convolution::new(input_shape, self.output_count, window, math, direction);
        let has_run = gpu.driver.try_convolution(&call, operands)?;
        if has_run {
            gpu.context.counters.count_cudnn_call();
        }
        Ok(has_run)
    }

    fn run_forward(
        &self,
        gpu: &Gpu,
        y: &Tensor,
        bias: Option<&Tensor>,
        epilogue: Epilogue,
        cache: Option<&LayerCache>,
    ) -> Result<()> {
        // cuBLASLt has few kernels with an epilogue for rows that are not aligned.
        let is_aligned =
            |count: usize| (count * y.dtype().size_in_bytes()).is_multiple_of(ALIGNMENT as usize);
        let is_fused = epilogue.dropout.is_none()
            && is_aligned(self.input_count)
            && is_aligned(self.output_count);
        let copy_bias = |bias| {
            let layout = ([1, self.output_count], y.dtype());
            gpu.get_weight_copy((bias, None), layout, cache.map(|cache| &cache.bias))
        };
        let fused_bias = bias.filter(|_| is_fused).map(copy_bias).transpose()?;
        let (fused, fused_bias) =
            (if is_fused { epilogue } else { Epilogue::default() }, fused_bias.as_ref());

        let plain = ConvolutionOperands { x: &self.x, w: &self.weight, y, bias_and_skip: None };
        let bias_and_skip = fused_bias.filter(|_| fused.relu).map(|bias| (bias, fused.skip));
        if bias_and_skip.is_some()
            && self.try_cudnn(
                gpu,
                Direction::Forward,
                ConvolutionOperands { bias_and_skip, ..plain },
            )?
        {
            return Ok(());
        } else if !self.try_cudnn(gpu, Direction::Forward, plain)? {
            let (a, b) = (&self.weight, &self.get_patches(gpu)?);
            let operands = MatmulOperands { a, b, c: fused.skip, bias: fused_bias, d: y };
            self.run_matmul(gpu, (Direction::Forward, fused.relu), operands)?;
            if is_fused {
                return Ok(());
            }
        }
        gpu.run_epilogue(y, y, bias, epilogue)
    }

    fn run_backward(
        self,
        gpu: &Gpu,
        mut dy: Tensor,
        mut relu_output: Option<Tensor>,
        dropout: Option<DropoutMask>,
        [x_buffer, weight_buffer, bias_buffer, mut skip_buffer]: [Option<GradientBuffer>; 4],
    ) -> Result<()> {
        if dropout.is_some() && skip_buffer.is_some() {
            // The skip is added after the dropout, so its gradient branches off before.
            dy = gpu.run_epilogue_backward(dy, relu_output.take().as_ref(), None, None)?;
            gpu.accumulate_gradient(&skip_buffer.take(), dy.clone())?;
        }
        let bias_gradient = gpu.get_accumulator(&bias_buffer, self.output_count)?;
        dy = gpu.run_epilogue_backward(
            dy,
            relu_output.take().as_ref(),
            dropout,
            bias_gradient.as_ref(),
        )?;
        gpu.accumulate_gradient(&skip_buffer, dy.clone())?;
        gpu.update_gradient(&weight_buffer, (&self.weight_shape, DType::F32), |sum| {
            self.add_weight_gradient(gpu, &dy, sum)
        })?;
        gpu.update_gradient(&x_buffer, (self.x.shape(), dy.dtype()), |sum| {
            self.add_input_gradient(gpu, &dy, sum)
        })
    }

    fn add_input_gradient(
        &self,
        gpu: &Gpu,
        dy: &Tensor,
        partial_sum: Option<&Tensor>,
    ) -> Result<Tensor> {
        let multiply = |d: Tensor, c| {
            let operands = MatmulOperands { a: &self.weight, b: dy, c, bias: None, d: &d };
            self.run_matmul(gpu, (Direction::InputGradient, false), operands).map(|()| d)
        };
        let Some(window) = self.window else {
            return multiply(gpu.allocate_like(&self.x)?, partial_sum);
        };
        if self.uses_cudnn {
            let dx = gpu.allocate_like(&self.x)?;
            let operands =
                ConvolutionOperands { x: &dx, w: &self.weight, y: dy, bias_and_skip: None };
            if self.try_cudnn(gpu, Direction::InputGradient, operands)? {
                return gpu.add_partial_sum(dx, partial_sum);
            }
        }
        let patches =
            multiply(gpu.allocate((self.row_count, self.input_count), dy.dtype())?, None)?;
        window.run_col2im(gpu, &patches, partial_sum)
    }

    fn add_weight_gradient(
        &self,
        gpu: &Gpu,
        dy: &Tensor,
        partial_sum: Option<&Tensor>,
    ) -> Result<Tensor> {
        let gradient = gpu.allocate(&self.weight_shape, DType::F32)?;
        // From the gradient of the compute copy to that of the parameter.
        let unfold = |source: &Tensor| {
            let conversion = Conversion::new(&gradient, source, self.output_count);
            conversion.with_row_scales(self.scale.as_ref()).run(gpu)?;
            gpu.add_partial_sum(gradient.clone(), partial_sum)
        };
        let multiply = |d: &Tensor, c| {
            let operands = MatmulOperands { a: &self.get_patches(gpu)?, b: dy, c, bias: None, d };
            self.run_matmul(gpu, (Direction::WeightGradient, false), operands)
        };
        if self.uses_cudnn {
            let dw = gpu.allocate_like(&self.weight)?;
            let operands = ConvolutionOperands { x: &self.x, w: &dw, y: dy, bias_and_skip: None };
            if self.try_cudnn(gpu, Direction::WeightGradient, operands)? {
                return unfold(&dw);
            }
        }
        if self.scale.is_none() && self.weight.elem_count() == gradient.elem_count() {
            return multiply(&gradient, partial_sum).map(|()| gradient.clone());
        }
        let dw = gpu.allocate(self.weight.shape(), DType::F32)?;
        multiply(&dw, None).and_then(|()| unfold(&dw))
    }
}

//! Linear layers and convolutions, with their epilogues.

use crate::descriptors::{Dropout, LinearOp};
use crate::graph::{Slot, accumulate_gradient, record_storage};
use crate::profile::Timer;
use crate::storage::{ActivationsGuard, into_storage, read_activations, read_values};
use candle_core::{CpuStorage, D, Error, Result, Storage, Tensor};
use detr_kernels::cpu::bf16::{DataType, convert_to_bf16};
use detr_kernels::cpu::buffer::copy_buffer;
use detr_kernels::cpu::linear::{self as kernels, ForwardOptions, Layer, ReluMask};
use detr_kernels::descriptors::DropoutMask;
use detr_kernels::runtime::get_precision;

pub fn run_layer(op: LinearOp) -> Result<Tensor> {
    let make_contiguous = |tensor: Option<&Tensor>| tensor.map(Tensor::contiguous).transpose();
    let (x, weight) = (op.x.contiguous()?, op.weight.contiguous()?);
    let (bias, skip) = (make_contiguous(op.bias)?, make_contiguous(op.epilogue.skip)?);
    let inputs = [Some(&x), Some(&weight), bias.as_ref(), skip.as_ref()];
    let needs_relu_mask = op.epilogue.relu && inputs.iter().flatten().any(|input| input.track_op());

    let layer = describe_layer(&op)?;
    let _timer = start_timer(&layer, "forward", 1);
    let relu_mask = needs_relu_mask.then(|| ReluMask::new(layer.get_output_shape()));
    let context = Context {
        layer,
        // Only the weight's gradient reads the input again.
        x: weight
            .track_op()
            .then(|| convert_tensor(&x, layer.get_saved_input_type()))
            .transpose()?,
        weight: weight.detach(),
        scale: make_contiguous(op.scale)?.as_ref().map(Tensor::detach),
        dropout: op.epilogue.dropout.map(Dropout::to_mask),
        relu_mask: relu_mask.transpose().map_err(Error::wrap)?,
    };
    let y = context.run_forward(&op, &x, bias.as_ref(), skip.as_ref())?;
    record_storage(inputs, y, &op.output_shape, |_| {
        move |dy, slots| context.run_backward(dy, slots)
    })
}

/// Returns the f32 tensor `x` in bf16. Its gradient stays f32.
pub fn cast_to_bf16(x: &Tensor) -> Result<Tensor> {
    let x = x.contiguous()?;
    let y = convert_to_bf16(&read_values(&x)?).map_err(Error::wrap)?;
    record_storage([Some(&x)], CpuStorage::BF16(y), x.dims(), |_| {
        |dy, [x_slot]| {
            accumulate_gradient(&x_slot, dy);
            Ok(())
        }
    })
}

/// What the forward pass saves for the backward pass. The tensors are contiguous and detached.
struct Context {
    layer: Layer,
    /// `None` if the weight needs no gradient.
    x: Option<Tensor>,
    weight: Tensor,
    scale: Option<Tensor>,
    dropout: Option<DropoutMask>,
    relu_mask: Option<ReluMask>,
}

impl Context {
    fn run_forward(
        &self,
        op: &LinearOp,
        x: &Tensor,
        bias: Option<&Tensor>,
        skip: Option<&Tensor>,
    ) -> Result<CpuStorage> {
        // The saved copy may be in bf16 already, which spares a GEMM the conversion.
        let x =
            read_activations(self.x.as_ref().filter(|_| !self.layer.uses_winograd()).unwrap_or(x))?;
        let scale = self.scale.as_ref().map(read_values).transpose()?;
        let (bias, skip) =
            (bias.map(read_values).transpose()?, skip.map(read_activations).transpose()?);
        let epilogue = kernels::Epilogue {
            scale: scale.as_deref(),
            bias: bias.as_deref(),
            dropout: self.dropout,
            skip: skip.as_ref().map(ActivationsGuard::as_slice),
            relu: op.epilogue.relu,
        };
        let options = ForwardOptions {
            weight_cache: op.cache.filter(|_| !op.weight.track_op()).map(|cache| &cache.cpu),
            relu_mask: self.relu_mask.as_ref(),
            allows_bf16_output: op.allows_bf16_output,
        };
        let y = self.layer.forward(x.as_slice(), &read_values(&self.weight)?, epilogue, options);
        y.map(into_storage).map_err(Error::wrap)
    }

    fn run_backward(
        self,
        mut dy: Vec<f32>,
        [x_slot, weight_slot, bias_slot, mut skip_slot]: [Option<Slot>; 4],
    ) -> Result<()> {
        let Self { layer, x, weight, scale, dropout, mut relu_mask } = self;
        let _timer = start_timer(&layer, "backward", x_slot.iter().chain(&weight_slot).count());
        if let Some(skip_slot) = skip_slot.take_if(|_| dropout.is_some()) {
            // The skip is added after the dropout, so its gradient branches off before.
            layer
                .backward_epilogue(&mut dy, relu_mask.take().as_ref(), None, false)
                .map_err(Error::wrap)?;
            skip_slot.add_values(copy_buffer(&dy));
        }
        let d_bias =
            layer.backward_epilogue(&mut dy, relu_mask.as_ref(), dropout, bias_slot.is_some());
        accumulate_gradient(&bias_slot, d_bias.map_err(Error::wrap)?);

        let (weight, scale) = (read_values(&weight)?, scale.as_ref().map(read_values).transpose()?);
        let (weight, scale) = (&*weight, scale.as_deref());
        let add_input_gradient = |slot: Slot| {
            let dx = layer.compute_input_gradient(&dy, weight, scale, slot.take_values());
            dx.map(|dx| slot.add_values(dx)).map_err(Error::wrap)
        };
        let compute_weight_gradient = |x: Tensor| {
            layer
                .compute_weight_gradient(&dy, read_activations(&x)?.as_slice(), scale)
                .map_err(Error::wrap)
        };
        let (input_result, d_weight) = rayon::join(
            || x_slot.map_or(Ok(()), add_input_gradient),
            || x.map_or(Ok(Vec::new()), compute_weight_gradient),
        );
        input_result?;
        accumulate_gradient(&weight_slot, d_weight?);
        accumulate_gradient(&skip_slot, dy);
        Ok(())
    }
}

fn describe_layer(op: &LinearOp) -> Result<Layer> {
    let (in_channels, out_channels) = (op.weight.dim(D::Minus1)?, op.weight.dim(0)?);
    let layer = match op.window {
        Some(window) => Layer::conv2d(op.x.dims4()?.into(), out_channels, window, get_precision()),
        None => Layer::linear(
            op.x.elem_count() / in_channels,
            [in_channels, out_channels],
            get_precision(),
        ),
    };
    layer.map_err(Error::wrap)
}

/// Returns the contiguous tensor `x` in `data_type`, detached.
fn convert_tensor(x: &Tensor, data_type: DataType) -> Result<Tensor> {
    Ok(match read_activations(x)?.as_slice().convert_to(data_type).map_err(Error::wrap)? {
        Some(buffer) => Tensor::from((Storage::Cpu(into_storage(buffer)), x.shape())),
        None => x.detach(),
    })
}

fn start_timer(layer: &Layer, direction: &str, gemm_count: usize) -> Option<Timer> {
    Timer::start(|| format!("{layer}, {direction}"), gemm_count * layer.count_multiply_adds())
}

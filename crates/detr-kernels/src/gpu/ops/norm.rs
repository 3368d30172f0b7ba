//! Layer norm and group norm.

use crate::descriptors::NORM_EPSILON;
use crate::gpu::launch::{ColumnReduction, NULL, Parameter, VectorWidth, WARP_SIZE};
use crate::gpu::{Gpu, GradientBuffer, Op};
use candle_core::{DType, Result, Tensor, bail};

/// `NormOperands` in `norm.cuh`.
struct Operands {
    output: Option<Tensor>,
    /// x, the weight and the bias.
    inputs: [Tensor; 3],
    dy: Option<Tensor>,
    statistics: Tensor,
    parameter_gradients: [Option<Tensor>; 2],
    columns: ColumnReduction,
    width: VectorWidth,
    epsilon: f64,
}

impl Parameter for Operands {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        let Self { output, inputs, dy, statistics, parameter_gradients, columns, epsilon, .. } =
            self;
        let fields: [&dyn Parameter; _] =
            [output, inputs, dy, statistics, parameter_gradients, &columns.fields, epsilon];
        gpu.encode_parameters(&fields, words)
    }
}

/// Checks the operands of a norm over the last axis of `x`.
fn check_operands(gpu: &Gpu, [x, weight, bias]: [&Tensor; 3]) -> Result<()> {
    gpu.check_input("x", x)?;
    let channel_count = x.dims().last().copied().unwrap_or(1);
    gpu.check_operand("weight", weight, channel_count, DType::F32)?;
    gpu.check_operand("bias", bias, channel_count, DType::F32)
}

/// A norm over `matrix_count` matrices of `[rows, channels]`. `launch` runs the forward pass, or the
/// backward pass if the operands have `dy`.
fn create_op<'a>(
    gpu: &'a Gpu,
    inputs @ [x, weight, _]: [&'a Tensor; 3],
    (matrix_count, statistics): (usize, Tensor),
    epsilon: f64,
    launch: impl Fn(&Gpu, &Operands) -> Result<()> + Send + 'static,
) -> Op<'a, 3> {
    let channel_count = weight.elem_count();
    let (row_count, width) =
        (x.elem_count() / channel_count / matrix_count, VectorWidth::dividing(&[channel_count]));
    Op::new(gpu, (x.dims(), x.dtype()), move |y| {
        let mut operands = Operands {
            output: Some(y),
            inputs: inputs.map(Tensor::detach),
            dy: None,
            statistics,
            parameter_gradients: [NULL; 2],
            columns: ColumnReduction::new(matrix_count, row_count, channel_count / width.0)?,
            width,
            epsilon,
        };
        launch(gpu, &operands)?;
        operands.output = None;
        Ok(
            move |gpu: &Gpu,
                  dy: Tensor,
                  [x_buffer, weight_buffer, bias_buffer]: [Option<GradientBuffer>; 3]| {
                let dx = gpu.allocate_like(&dy)?;
                let [dw, db] = [weight_buffer, bias_buffer]
                    .map(|buffer| gpu.get_accumulator(&buffer, channel_count));
                let (output, dy, parameter_gradients) = (Some(dx.clone()), Some(dy), [dw?, db?]);
                launch(gpu, &Operands { output, dy, parameter_gradients, ..operands })?;
                gpu.accumulate_gradient(&x_buffer, dx)
            },
        )
    })
}

/// Layer norm over the last axis. The inputs are x, and the f32 weight and bias of `[channels]`.
pub fn layer_norm<'a>(
    gpu: &'a Gpu,
    inputs @ [x, weight, _]: [&'a Tensor; 3],
    epsilon: f64,
) -> Result<Op<'a, 3>> {
    check_operands(gpu, inputs)?;
    let row_count = x.elem_count() / weight.elem_count();
    let statistics = gpu.allocate((row_count, 2), DType::F32)?;
    Ok(create_op(gpu, inputs, (1, statistics), epsilon, move |gpu, operands| {
        let name = if operands.dy.is_some() { "layer_norm_backward" } else { "layer_norm" };
        gpu.launch(&operands.width.select_kernel(name), row_count * WARP_SIZE, &[operands])
    }))
}

/// Group norm and an optional ReLU over `[batch, ..., channels]`, with the inputs of [`layer_norm`].
pub fn group_norm<'a>(
    gpu: &'a Gpu,
    inputs @ [x, weight, _]: [&'a Tensor; 3],
    group_count: usize,
    has_relu: bool,
) -> Result<Op<'a, 3>> {
    check_operands(gpu, inputs)?;
    if x.rank() < 2 || !weight.elem_count().is_multiple_of(group_count) {
        bail!("`x` must be [batch, ..., a multiple of {group_count} groups], got {:?}", x.shape());
    }
    let (batch_size, groups) = (x.dim(0)?, [group_count, weight.elem_count() / group_count]);
    let allocate_means = move |gpu: &Gpu| gpu.allocate_zeros((batch_size, group_count, 2));
    Ok(create_op(
        gpu,
        inputs,
        (batch_size, allocate_means(gpu)?),
        NORM_EPSILON,
        move |gpu, operands| {
            let (reduction, map, gradient_means) = match operands.dy {
                None => ("group_norm_statistics", "group_norm", None),
                Some(_) => {
                    ("group_norm_gradient_sums", "group_norm_backward", Some(allocate_means(gpu)?))
                }
            };
            let Operands { width, columns, inputs: [x, ..], .. } = operands;
            let parameters: [&dyn Parameter; _] =
                [operands, &gradient_means, &groups, &usize::from(has_relu)];
            gpu.launch(&width.select_kernel(reduction), columns.thread_count, &parameters)?;
            gpu.launch(&width.select_kernel(map), width.count_vectors(x), &parameters)
        },
    ))
}

//! cuBLASLt and cuDNN as the formulas that define them, with their rounding and their rules on operands.

use crate::gpu::driver::{
    Convolution, ConvolutionOperands, Direction, Math, Matmul, MatmulOperands,
};
use candle_core::{DType, Device, Result, Tensor, bail};

pub fn run_matmul(
    call: &Matmul,
    MatmulOperands { a, b, c, bias, d }: MatmulOperands,
) -> Result<()> {
    let Matmul { m, n, k, transposes_a, transposes_b, math, has_relu } = *call;
    // The row-major form of a column-major matrix is its transpose, so this computes Dᵀ = Bᵀ Aᵀ.
    let read_transpose = |tensor, rows: usize, columns: usize, is_transposed: bool| {
        let values = Tensor::new(read_factor(tensor, math)?, &Device::Cpu)?;
        if is_transposed {
            values.reshape((rows, columns))?.t()
        } else {
            values.reshape((columns, rows))
        }
    };
    let product =
        read_transpose(b, k, n, transposes_b)?.matmul(&read_transpose(a, m, k, transposes_a)?)?;
    write_result(d, product, [c, bias], has_relu)
}

pub fn run_convolution(call: &Convolution, operands: ConvolutionOperands) -> Result<()> {
    let Convolution { shapes, padding, stride, dilation, math, direction } = *call;
    let [
        [batch_size, inputs, height, width],
        [outputs, _, rows, columns],
        [_, _, y_height, y_width],
    ] = shapes;
    let ConvolutionOperands { x, w, y, bias_and_skip } = operands;
    let (destination, shape) = match direction {
        Direction::Forward => (y, shapes[2]),
        Direction::InputGradient => (x, shapes[0]),
        Direction::WeightGradient => (w, shapes[1]),
    };
    let (x, w, y) = (read_factor(x, math)?, read_factor(w, math)?, read_factor(y, math)?);
    let mut result = vec![0.0; shape.iter().product()];
    for pixel in 0..batch_size * y_height * y_width {
        for tap in 0..rows * columns {
            let row = (pixel / y_width % y_height * stride + tap / columns * dilation)
                .wrapping_sub(padding);
            let column =
                (pixel % y_width * stride + tap % columns * dilation).wrapping_sub(padding);
            for output in (0..outputs).filter(|_| row < height && column < width) {
                let x_start =
                    ((pixel / y_width / y_height * height + row) * width + column) * inputs;
                let (w_start, y_index) =
                    ((output * rows * columns + tap) * inputs, pixel * outputs + output);
                (x_start..).zip(w_start..w_start + inputs).for_each(|(x_index, w_index)| {
                    match direction {
                        Direction::Forward => result[y_index] += x[x_index] * w[w_index],
                        Direction::InputGradient => result[x_index] += y[y_index] * w[w_index],
                        Direction::WeightGradient => result[w_index] += y[y_index] * x[x_index],
                    }
                });
            }
        }
    }
    let (bias, skip) = bias_and_skip.unzip();
    let result = Tensor::from_vec(result, ((), shape[1]), &Device::Cpu)?;
    write_result(destination, result, [skip.flatten(), bias], bias.is_some())
}

/// Returns the values as the multiplier sees them. The libraries trust the dtype, so it is checked.
fn read_factor(tensor: &Tensor, math: Math) -> Result<Vec<f32>> {
    if (tensor.dtype() == DType::BF16) != (math == Math::Bf16) || !tensor.is_contiguous() {
        bail!("a call with {math:?} math cannot take {tensor:?}");
    }
    let values = tensor.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    let to_tf32 = |value: f32| f32::from_bits(value.to_bits() & !0x1fff);
    Ok(if math == Math::Tf32 { values.into_iter().map(to_tf32).collect() } else { values })
}

/// Writes `relu(product + addends)`, where `product` is `[rows, channels]`.
fn write_result(
    destination: &Tensor,
    mut product: Tensor,
    addends: [Option<&Tensor>; 2],
    has_relu: bool,
) -> Result<()> {
    if destination.elem_count() != product.elem_count() {
        bail!("shape mismatch: the result is {product:?}, the destination {destination:?}");
    }
    for addend in addends.into_iter().flatten() {
        if addend.dtype() != destination.dtype() {
            bail!("dtype mismatch: the addend is {addend:?}, the destination {destination:?}");
        }
        let addend = addend.detach().to_dtype(DType::F32)?.reshape(((), product.dim(1)?))?;
        product = product.broadcast_add(&addend)?;
    }
    let result = if has_relu { product.relu()? } else { product };
    destination.flatten_all()?.slice_set(
        &result.to_dtype(destination.dtype())?.flatten_all()?,
        0,
        0,
    )
}

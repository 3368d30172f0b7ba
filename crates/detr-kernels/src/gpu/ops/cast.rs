//! Casts, which may also truncate or pad rows.

use crate::gpu::conversion::Conversion;
use crate::gpu::{Gpu, Op};
use candle_core::{DType, Result, Tensor, bail};

/// Truncates or zero-pads each of the `row_count` rows of `x`, so that they fill the `output`'s shape,
/// and converts them to its dtype.
pub fn resize_rows<'a>(
    gpu: &'a Gpu,
    x: &'a Tensor,
    row_count: usize,
    output @ (output_shape, _): (&[usize], DType),
) -> Result<Op<'a, 1>> {
    gpu.check_input("x", x)?;
    let lengths = [x.elem_count(), output_shape.iter().product()];
    if !lengths.iter().all(|length| length.is_multiple_of(row_count)) {
        bail!(
            "`row_count` must divide the input's and the output's lengths {lengths:?}, got {row_count}"
        );
    }
    Ok(Op::new(gpu, output, move |y| {
        Conversion::new(&y, x, row_count).run(gpu)?;
        let (shape, dtype) = (x.shape().clone(), x.dtype());
        Ok(move |gpu: &Gpu, dy: Tensor, [x_gradient]: [_; 1]| {
            let dx = gpu.allocate(shape, dtype)?;
            Conversion::new(&dx, &dy, row_count).run(gpu)?;
            gpu.accumulate_gradient(&x_gradient, dx)
        })
    }))
}

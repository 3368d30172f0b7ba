use crate::graph::{accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::conditional as kernels;

pub fn concat_heads(
    a: &Tensor,
    b: &Tensor,
    head_width: usize,
    output_shape: &[usize],
) -> Result<Tensor> {
    let (a, b, b_length) = (a.contiguous()?, b.contiguous()?, b.elem_count());
    let y = kernels::concat_rows(&read_values(&a)?, &read_values(&b)?, head_width)
        .map_err(Error::wrap)?;
    record([Some(&a), Some(&b)], y, output_shape, |_| {
        move |dy: Vec<f32>, [a_slot, b_slot]| {
            let [da, db] =
                kernels::concat_rows_backward(&dy, b_length, head_width).map_err(Error::wrap)?;
            accumulate_gradient(&a_slot, da);
            accumulate_gradient(&b_slot, db);
            Ok(())
        }
    })
}

pub fn encode_sinusoids(x: &Tensor, frequencies: &[f32], output_shape: &[usize]) -> Result<Tensor> {
    let (x, frequencies) = (x.contiguous()?, frequencies.to_vec());
    let y = kernels::compute_sinusoids(&read_values(&x)?, &frequencies);
    record([Some(&x)], y, output_shape, |y| {
        move |dy: Vec<f32>, [x_slot]| {
            let dx = kernels::compute_sinusoids_backward(&dy, &read_values(&y)?, &frequencies);
            accumulate_gradient(&x_slot, dx.map_err(Error::wrap)?);
            Ok(())
        }
    })
}

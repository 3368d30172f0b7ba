use crate::graph::{accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::add::{self as kernels, add_broadcast, sum_rows};

/// Returns `a + b`, where the shape of `a` ends with that of `b`.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (a, b, b_length) = (a.contiguous()?, b.contiguous()?, b.elem_count());
    let y = add_broadcast(&read_values(&a)?, &read_values(&b)?).map_err(Error::wrap)?;
    record([Some(&a), Some(&b)], y, a.dims(), |_| {
        move |dy: Vec<f32>, [a_slot, b_slot]| {
            if let Some(b_slot) = b_slot {
                b_slot.add_values(sum_rows(&dy, b_length).map_err(Error::wrap)?);
            }
            accumulate_gradient(&a_slot, dy);
            Ok(())
        }
    })
}

pub fn add_scaled([skip, x, scale]: [&Tensor; 3]) -> Result<Tensor> {
    let (skip, x, scale) = (skip.contiguous()?, x.contiguous()?, scale.contiguous()?);
    let y = kernels::add_scaled(&read_values(&skip)?, &read_values(&x)?, &read_values(&scale)?)
        .map_err(Error::wrap)?;
    record([Some(&skip), Some(&x), Some(&scale)], y, x.dims(), |_| {
        let (x, scale) = (x.detach(), scale.detach());
        move |dy: Vec<f32>, [skip_slot, x_slot, scale_slot]| {
            let [dx, d_scale] =
                kernels::add_scaled_backward(&dy, &read_values(&x)?, &read_values(&scale)?)
                    .map_err(Error::wrap)?;
            accumulate_gradient(&scale_slot, d_scale);
            accumulate_gradient(&x_slot, dx);
            accumulate_gradient(&skip_slot, dy);
            Ok(())
        }
    })
}

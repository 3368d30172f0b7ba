use crate::graph::{Slot, accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::norm as kernels;

pub fn layer_norm([x, weight, bias]: [&Tensor; 3], epsilon: f32) -> Result<Tensor> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    let y = kernels::layer_norm(
        &read_values(&x)?,
        &read_values(&weight)?,
        &read_values(&bias)?,
        epsilon,
    )
    .map_err(Error::wrap)?;
    record([Some(&x), Some(&weight), Some(&bias)], y, x.dims(), |_| {
        let (x, weight) = (x.detach(), weight.detach());
        move |mut gradient: Vec<f32>, slots| {
            let parameter_gradients = kernels::layer_norm_backward(
                &mut gradient,
                &read_values(&x)?,
                &read_values(&weight)?,
                epsilon,
            );
            accumulate_gradients(slots, gradient, parameter_gradients.map_err(Error::wrap)?);
            Ok(())
        }
    })
}

pub fn group_norm(
    [x, weight, bias]: [&Tensor; 3],
    group_count: usize,
    has_relu: bool,
) -> Result<Tensor> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    let parameters = [&*read_values(&weight)?, &*read_values(&bias)?];
    let (y, statistics) =
        kernels::group_norm(&read_values(&x)?, x.dim(0)?, parameters, group_count, has_relu)
            .map_err(Error::wrap)?;
    record([Some(&x), Some(&weight), Some(&bias)], y, x.dims(), |_| {
        let x = x.detach();
        move |mut gradient: Vec<f32>, slots| {
            let parameter_gradients =
                kernels::group_norm_backward(&mut gradient, &read_values(&x)?, &statistics);
            accumulate_gradients(slots, gradient, parameter_gradients.map_err(Error::wrap)?);
            Ok(())
        }
    })
}

fn accumulate_gradients(
    [x_slot, weight_slot, bias_slot]: [Option<Slot>; 3],
    dx: Vec<f32>,
    [d_weight, d_bias]: [Vec<f32>; 2],
) {
    accumulate_gradient(&bias_slot, d_bias);
    accumulate_gradient(&weight_slot, d_weight);
    accumulate_gradient(&x_slot, dx);
}

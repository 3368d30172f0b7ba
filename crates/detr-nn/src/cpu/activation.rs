use crate::graph::{accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::activation as kernels;
use detr_kernels::descriptors::Activation;

pub fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    let x = x.contiguous()?;
    let y = kernels::activate(&read_values(&x)?, activation);
    record([Some(&x)], y, x.dims(), |_| {
        let x = x.detach();
        move |mut gradient: Vec<f32>, [x_slot]| {
            kernels::activate_backward(&mut gradient, &read_values(&x)?, activation)
                .map_err(Error::wrap)?;
            accumulate_gradient(&x_slot, gradient);
            Ok(())
        }
    })
}

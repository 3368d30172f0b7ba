use super::Gpu;
use crate::descriptors::ParameterUpdate;
use candle_core::{Result, Tensor};
use detr_kernels::descriptors::AdamWStep;
use detr_kernels::gpu::ops::optimizer;

pub use optimizer::update_averages;

/// Returns the gradients' norm, which stays on the device.
pub fn run_adamw(gpu: &Gpu, updates: &[ParameterUpdate], step: AdamWStep) -> Result<Tensor> {
    let gradients = updates.iter().map(|update| update.gradient.detach().contiguous());
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    let parameters = updates.iter().zip(&gradients).map(|(update, gradient)| {
        let [first_moment, second_moment] = update.moments;
        ([update.weight, first_moment, second_moment, gradient], update.learning_rate)
    });
    optimizer::run_adamw(gpu, parameters, step)
}

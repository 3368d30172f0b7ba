//! The paper's optimiser.

use super::optimizer::compute_update_by_step;
use super::{Optimizer, Parameter, StepOptions, Update};
use candle_core::{Result, Tensor, bail};
use detr_nn::ops;
use serde::{Deserialize, Serialize};

/// AdamW (Loshchilov and Hutter 2019), as `torch.optim.AdamW` computes it.
///
/// Another optimiser may delegate some of its parameters to this one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdamW {
    /// The decay rates of the first and second moment estimates.
    pub betas: [f64; 2],
    /// Added to the square root of the second moment.
    pub epsilon: f64,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], epsilon: 1e-8 }
    }
}

impl Optimizer for AdamW {
    fn check_settings(&self) -> Result<()> {
        let Self { betas, epsilon } = *self;
        if !betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            bail!("`optimizer.betas` must be at least 0 and below 1, got {betas:?}");
        }
        if epsilon <= 0.0 {
            bail!("`optimizer.epsilon` must be above 0, got {epsilon}");
        }
        Ok(())
    }

    /// The state is the first and the second moment: PyTorch's `exp_avg` and `exp_avg_sq`.
    fn create_state(&self, _: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
        Ok(vec![("mean", weight.zeros_like()?), ("square", weight.zeros_like()?)])
    }

    fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update> {
        compute_update_by_step(self, parameter, options)
    }

    /// One fused op clips the gradients and updates all parameters.
    fn step(&self, parameters: &[Parameter], options: &StepOptions) -> Result<Tensor> {
        let mut updates = Vec::with_capacity(parameters.len());
        for &Parameter { name, weight, gradient, state, learning_rate } in parameters {
            let Some(moments) = state.as_array() else {
                bail!("AdamW needs 2 state tensors for `{name}`, got {}", state.len());
            };
            updates.push(ops::ParameterUpdate { weight, moments, gradient, learning_rate });
        }
        let step = ops::AdamWStep {
            step_number: options.step_number,
            betas: self.betas,
            epsilon: self.epsilon,
            weight_decay: options.weight_decay,
            gradient_scale: options.gradient_scale,
            max_gradient_norm: options.max_gradient_norm,
        };
        ops::adamw_step(&updates, step)
    }
}

//! Muon for the hidden weight matrices, and AdamW for all other parameters.

use super::adamw::AdamW;
use super::optimizer::{Optimizer, Parameter, StepOptions, Update, compute_update_by_step};
use candle_core::{Result, Tensor, bail};
use detr_nn::ops;
use serde::{Deserialize, Serialize};

/// More iterations no longer change the update, and only cost time.
const MAX_ITERATION_COUNT: usize = 20;

/// Muon (Jordan et al. 2024): Nesterov momentum, orthogonalised by Newton-Schulz iteration.
///
/// It updates each `weight` of two or more axes. Vectors, embedding tables, the convolution that
/// reads the image and the `adamw_groups` are updated by [`AdamW`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Muon {
    /// The learning rate of a hidden matrix is that of its group times this.
    pub matrix_rate_factor: f64,
    /// The decay rate of the gradients' moving average.
    pub momentum: f64,
    /// The number of Newton-Schulz iterations.
    pub iterations: usize,
    /// A parameter whose dotted name has one of these segments is not a hidden matrix.
    pub adamw_groups: Vec<String>,
    /// The settings for all other parameters.
    #[serde(flatten)]
    pub adamw: AdamW,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            matrix_rate_factor: 3.0,
            momentum: 0.95,
            iterations: 5,
            adamw_groups: vec!["class_head".into(), "box_head".into()],
            adamw: AdamW::default(),
        }
    }
}

impl Muon {
    fn is_hidden_matrix(&self, name: &str, weight: &Tensor) -> bool {
        let is_hidden = match *weight.dims() {
            [] | [_] | [1, ..] => false,
            // The third axis is a side of the kernel in both layouts, and an image has 3 channels.
            [outputs, _, side, _] => weight.elem_count() != outputs * side * side * 3,
            _ => true,
        };
        let is_excluded = |segment| self.adamw_groups.iter().any(|group| group == segment);
        is_hidden && name.ends_with("weight") && !name.split('.').any(is_excluded)
    }
}

impl Optimizer for Muon {
    fn check_settings(&self) -> Result<()> {
        let Self { matrix_rate_factor, momentum, iterations, .. } = *self;
        if !(matrix_rate_factor > 0.0 && matrix_rate_factor.is_finite()) {
            bail!("`optimizer.matrix_rate_factor` must be above 0, got {matrix_rate_factor}");
        } else if !(0.0..1.0).contains(&momentum) {
            bail!("`optimizer.momentum` must be at least 0 and below 1, got {momentum}");
        } else if !(1..=MAX_ITERATION_COUNT).contains(&iterations) {
            bail!(
                "`optimizer.iterations` must be from 1 to {MAX_ITERATION_COUNT}, got {iterations}"
            );
        }
        self.adamw.check_settings()
    }

    fn create_state(&self, name: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
        if self.is_hidden_matrix(name, weight) {
            return Ok(vec![("momentum", weight.zeros_like()?)]);
        }
        self.adamw.create_state(name, weight)
    }

    fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update> {
        compute_update_by_step(self, parameter, options)
    }

    fn step(&self, parameters: &[Parameter], options: &StepOptions) -> Result<Tensor> {
        let gradients: Vec<_> =
            parameters.iter().map(|parameter| parameter.gradient.clone()).collect();
        let (gradients, gradient_norm) =
            ops::clip_gradient_norm(&gradients, options.gradient_scale, options.max_gradient_norm)?;
        let (mut matrices, mut others) = (Vec::new(), Vec::new());
        for (parameter, gradient) in parameters.iter().zip(&gradients) {
            let learning_rate = parameter.learning_rate * self.matrix_rate_factor;
            match parameter.state {
                [momentum] => matrices.push(ops::MatrixUpdate {
                    weight: parameter.weight,
                    momentum,
                    gradient,
                    learning_rate,
                }),
                _ => others.push(Parameter { gradient, ..*parameter }),
            }
        }
        // If the norm is not finite, all clipped gradients are NaN, and so AdamW changes nothing either.
        if !others.is_empty() {
            self.adamw.step(&others, &options.for_clipped_gradients())?;
        }
        let step = ops::MuonStep {
            momentum: self.momentum,
            iteration_count: self.iterations,
            weight_decay: options.weight_decay,
        };
        ops::muon_step(&matrices, step, &gradient_norm).map(|()| gradient_norm)
    }
}

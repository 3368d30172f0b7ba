//! The interface of an optimiser.

use candle_core::{Result, Tensor, bail};
use detr_nn::ops;

/// An update rule. Its serde fields are its settings in a recipe's `[optimizer]` table.
///
/// Weights and gradients are f32 at every precision, and no autograd graph is recorded.
pub trait Optimizer: Send + Sync {
    /// Returns an error if a setting is out of range. It is called when a recipe is resolved.
    fn check_settings(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the initial state tensors of the parameter `name`, each with a key.
    ///
    /// Their number and shapes may differ between parameters. A checkpoint stores each as
    /// `KEY.NAME`, so keys must be distinct, contain no dot, and not be `weight` or `average`.
    fn create_state(&self, name: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>>;

    /// Returns the new weight and state of `parameter`, and changes nothing in place.
    ///
    /// The gradient is already scaled and clipped. Applying `options.weight_decay` is up to the rule.
    fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update>;

    /// Scales and clips the gradients, and updates all `parameters` in place.
    ///
    /// Returns the gradient norm before clipping, as an f32 scalar on the device. If that is not
    /// finite, nothing has changed. Override this only to fuse the step into fewer kernels, and
    /// then change weights inside [`ops::update_in_place`].
    fn step(&self, parameters: &[Parameter], options: &StepOptions) -> Result<Tensor> {
        let gradients: Vec<_> =
            parameters.iter().map(|parameter| parameter.gradient.clone()).collect();
        let (gradients, gradient_norm) =
            ops::clip_gradient_norm(&gradients, options.gradient_scale, options.max_gradient_norm)?;

        let mut assignments = Vec::new();
        for (parameter, gradient) in parameters.iter().zip(gradients) {
            let Parameter { name, weight, state, .. } = *parameter;
            let update =
                self.compute_update(&Parameter { gradient: &gradient, ..*parameter }, options)?;
            let destinations: Vec<_> = [weight].into_iter().chain(state).collect();
            let sources: Vec<_> = [update.weight].into_iter().chain(update.state).collect();
            let describe = |tensor: &Tensor| (tensor.dtype(), tensor.shape().clone());
            let expected: Vec<_> = destinations.iter().copied().map(describe).collect();
            let actual: Vec<_> = sources.iter().map(describe).collect();
            if actual != expected {
                bail!(
                    "the update of `{name}` must have the weight and state {expected:?}, got {actual:?}"
                );
            }
            for (destination, source) in destinations.into_iter().zip(sources) {
                // A copy, because `source` may be a view of a tensor that is overwritten before it.
                assignments.push((destination, source.detach().force_contiguous()?));
            }
        }
        let pairs: Vec<_> =
            assignments.iter().map(|(destination, source)| [*destination, source]).collect();
        ops::assign_if_finite(&pairs, &gradient_norm)?;
        Ok(gradient_norm)
    }
}

/// Implements [`Optimizer::compute_update`] for an optimiser with its own in-place [`Optimizer::step`].
pub(super) fn compute_update_by_step(
    optimizer: &impl Optimizer,
    parameter: &Parameter,
    options: &StepOptions,
) -> Result<Update> {
    let weight = parameter.weight.force_contiguous()?;
    let state = parameter.state.iter().map(Tensor::force_contiguous).collect::<Result<Vec<_>>>()?;
    let parameter = Parameter { weight: &weight, state: &state, ..*parameter };
    optimizer.step(&[parameter], &options.for_clipped_gradients())?;
    Ok(Update { weight, state })
}

/// One trainable parameter in an optimiser step.
#[derive(Clone, Copy, Debug)]
pub struct Parameter<'a> {
    /// The dotted name, such as `decoder.class_head.weight`.
    pub name: &'a str,
    /// The current value.
    pub weight: &'a Tensor,
    /// The gradient, with the shape of `weight`.
    pub gradient: &'a Tensor,
    /// The state tensors, in the order of [`Optimizer::create_state`].
    pub state: &'a [Tensor],
    /// The learning rate of the parameter's group, multiplied by the schedule's factor.
    pub learning_rate: f64,
}

/// The values that all parameters share in one optimiser step.
#[derive(Clone, Copy, Debug)]
pub struct StepOptions {
    /// The number of this step, from 1.
    pub step_number: usize,
    /// The schedule's factor. Multiply a learning rate in the optimiser's own settings by it.
    pub schedule_factor: f64,
    /// The recipe's `optimizer.weight_decay`.
    pub weight_decay: f64,
    /// The factor by which [`Optimizer::step`] turns accumulated gradients into their mean.
    pub gradient_scale: f64,
    /// The global norm to which [`Optimizer::step`] clips the gradients; 0 disables clipping.
    pub max_gradient_norm: f64,
}

impl StepOptions {
    /// Returns the options of a step whose gradients are already scaled and clipped.
    pub(super) fn for_clipped_gradients(&self) -> Self {
        Self { gradient_scale: 1.0, max_gradient_norm: 0.0, ..*self }
    }
}

/// The values of one parameter after a step.
#[derive(Clone, Debug)]
pub struct Update {
    /// The new weight.
    pub weight: Tensor,
    /// The new state tensors, with the order, shapes and dtypes of [`Parameter::state`].
    pub state: Vec<Tensor>,
}

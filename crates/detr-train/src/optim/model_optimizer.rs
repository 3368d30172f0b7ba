//! An optimiser bound to a model's parameters.

use super::{Optimizer, Parameter, StepOptions};
use crate::recipe::{OptimizerConfig, Recipe};
use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_core::backprop::GradStore;
use detr::Parts;
use detr_core::format_truncated_list;
use detr_nn::{Params, ops};
use std::collections::{BTreeMap, BTreeSet};

/// The key under which a checkpoint stores a parameter's value, beside its state tensors.
pub const WEIGHT_KEY: &str = "weight";
/// The key under which it stores the parameter's exponential moving average (EMA).
const EMA_KEY: &str = "average";

/// Holds each trainable parameter's learning rate, optimiser state and EMA.
pub struct ModelOptimizer {
    optimizer: Box<dyn Optimizer>,
    config: OptimizerConfig,
    entries: Vec<Entry>,
    ema_decay: f64,
    /// The number of steps taken so far.
    pub step_count: usize,
}

struct Entry {
    name: String,
    /// The tensor that autograd tracks.
    variable: Tensor,
    /// The same memory, detached from autograd.
    weight: Tensor,
    state_keys: Vec<&'static str>,
    state: Vec<Tensor>,
    ema: Option<Tensor>,
    base_learning_rate: f64,
}

impl ModelOptimizer {
    /// Creates the state of `optimizer` for each trainable parameter in `params`.
    pub fn new(
        optimizer: Box<dyn Optimizer>,
        recipe: &Recipe,
        parts: &Parts,
        params: &Params,
    ) -> Result<Self> {
        let (config, ema_decay) = (recipe.optimizer.clone(), recipe.train.ema_decay);
        check_group_names(&config, params)?;
        let mut entries = Vec::new();
        for (name, variable) in params.trainable() {
            let weight = variable.detach();
            let (state_keys, state): (Vec<_>, Vec<_>) =
                optimizer.create_state(&name, &weight)?.into_iter().unzip();
            check_state_keys(&state_keys)?;
            // The state is updated in place, so each tensor needs memory of its own.
            let state = state.iter().map(|tensor| tensor.detach().force_contiguous());
            let depth = recipe.model.count_later_backbone_layers(&name, parts)?;
            entries.push(Entry {
                state: state.collect::<Result<_, _>>()?,
                ema: (ema_decay > 0.0).then(|| weight.copy()).transpose()?,
                base_learning_rate: config.get_learning_rate(&name)
                    * config.layer_decay.powi(depth as i32),
                name,
                variable,
                weight,
                state_keys,
            });
        }
        ensure!(!entries.is_empty(), "every parameter is frozen, so nothing would train");
        Ok(Self { optimizer, config, entries, ema_decay, step_count: 0 })
    }

    /// Returns the gradients of the trainable parameters, in the order of their names.
    /// A missing gradient is an error, because its parameter would silently stay untrained.
    pub fn collect_gradients(&self, mut store: GradStore) -> Result<Vec<Tensor>> {
        let (mut gradients, mut missing) = (Vec::new(), Vec::new());
        for entry in &self.entries {
            match store.remove(&entry.variable) {
                Some(gradient) => gradients.push(gradient.detach()),
                None => missing.push(&entry.name),
            }
        }
        ensure!(
            missing.is_empty(),
            "no gradient reaches {}: they are unused, or precede an op without a backward pass, such as candle_nn's LayerNorm",
            format_truncated_list(&missing, 8)
        );
        Ok(gradients)
    }

    /// Updates the weights and their EMA from `gradient_sums`, which are summed over
    /// `micro_batch_count` micro-batches. Returns the norm of the mean gradient before clipping.
    pub fn step(
        &mut self,
        gradient_sums: &[Tensor],
        micro_batch_count: usize,
        schedule_factor: f64,
    ) -> Result<Tensor> {
        let options = StepOptions {
            step_number: self.step_count + 1,
            schedule_factor,
            weight_decay: self.config.weight_decay,
            gradient_scale: 1.0 / micro_batch_count as f64,
            max_gradient_norm: self.config.max_gradient_norm,
        };
        let parameters =
            self.entries.iter().zip(gradient_sums).map(|(entry, gradient)| Parameter {
                name: &entry.name,
                weight: &entry.weight,
                gradient,
                state: &entry.state,
                learning_rate: entry.base_learning_rate * schedule_factor,
            });
        let gradient_norm = self.optimizer.step(&parameters.collect::<Vec<_>>(), &options)?;
        self.step_count += 1;
        self.update_ema()?;
        Ok(gradient_norm)
    }

    fn update_ema(&self) -> Result<()> {
        // The decay warms up, so that the EMA spans about the last tenth of the steps at first.
        let fraction = (1.0 - self.ema_decay).max(9.0 / (9.0 + self.step_count as f64));
        let pairs =
            self.entries.iter().filter_map(|entry| Some([entry.ema.as_ref()?, &entry.weight]));
        Ok(ops::update_averages(&pairs.collect::<Vec<_>>(), fraction)?)
    }

    /// Returns the EMA of each trainable parameter by name, or nothing if the recipe keeps none.
    pub fn get_ema_weights(&self) -> impl Iterator<Item = (String, Tensor)> {
        self.entries.iter().filter_map(|entry| Some((entry.name.clone(), entry.ema.clone()?)))
    }

    /// Returns all state tensors and EMAs, each named `KEY.PARAMETER`. They are not copies.
    pub fn get_state_dict(&self) -> BTreeMap<String, Tensor> {
        let mut state_dict = BTreeMap::new();
        for entry in &self.entries {
            let state = entry.state_keys.iter().copied().zip(&entry.state);
            for (key, tensor) in state.chain(entry.ema.iter().map(|ema| (EMA_KEY, ema))) {
                state_dict.insert(format!("{key}.{}", entry.name), tensor.clone());
            }
        }
        state_dict
    }

    /// Restores what [`ModelOptimizer::get_state_dict`] returned after `step_count` steps.
    pub fn load_state_dict(
        &mut self,
        state_dict: &BTreeMap<String, Tensor>,
        step_count: usize,
    ) -> Result<()> {
        for (name, tensor) in self.get_state_dict() {
            let saved =
                state_dict.get(&name).with_context(|| format!("the checkpoint lacks `{name}`"))?;
            ensure!(
                saved.shape() == tensor.shape(),
                "`{name}` has the shape {:?} in the checkpoint, expected {:?}",
                saved.shape(),
                tensor.shape()
            );
            let saved = saved.flatten_all()?.to_device(tensor.device())?;
            tensor.flatten_all()?.slice_set(&saved, 0, 0)?;
        }
        self.step_count = step_count;
        Ok(())
    }
}

/// Rejects a key of `optimizer.rates` that selects no parameter, since it is probably misspelt.
/// The prefix of an optional part is always valid: an ablation may leave it without parameters.
fn check_group_names(config: &OptimizerConfig, params: &Params) -> Result<()> {
    let names: Vec<_> = params.values().into_keys().collect();
    for group in config.group_learning_rates.keys() {
        let is_matched = names.iter().any(|name| name.split('.').any(|segment| segment == group));
        ensure!(
            is_matched || detr::OPTIONAL_PREFIXES.contains(&group.as_str()),
            "`optimizer.rates.{group}` matches no parameter; expected a segment of a parameter's dotted name, such as: {}",
            format_truncated_list(
                names.iter().map(|name| detr::get_part_prefix(name)).collect::<BTreeSet<_>>(),
                usize::MAX
            )
        );
    }
    Ok(())
}

fn check_state_keys(keys: &[&str]) -> Result<()> {
    let mut used = BTreeSet::from([WEIGHT_KEY, EMA_KEY]);
    ensure!(
        keys.iter().all(|key| !key.contains('.') && used.insert(key)),
        "an optimiser's state keys must be distinct, contain no dot, and not be `{WEIGHT_KEY}` or `{EMA_KEY}`; got {keys:?}"
    );
    Ok(())
}

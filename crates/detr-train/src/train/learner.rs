//! The training step: forward pass, loss, backward pass and optimiser update.

use super::batch::Batch;
use super::lab::Lab;
use crate::optim::ModelOptimizer;
use crate::process::ProcessGroup;
use crate::recipe::Recipe;
use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use detr::{Blueprint, Detr, Initialisation, Output, Weights};
use detr_core::{Assignment, Category, Seed};
use detr_loss::{Criterion, Loss, MaskSource};
use detr_nn::{Params, Pass, Query, ops, runtime};
use serde::Serialize;
use std::collections::BTreeMap;

/// A model with its criterion and optimiser. [`Learner::step`] is one training step.
#[doc(alias = "TrainState")]
pub struct Learner {
    /// The model.
    pub model: Detr,
    /// The model's parameters, by name.
    pub params: Params,
    /// Messages on which pretrained weights were loaded, and which were reinitialised.
    pub initialization_messages: Vec<String>,
    pub(crate) optimizer: ModelOptimizer,
    pub(crate) process_group: ProcessGroup,
    blueprint: Blueprint,
    criterion: Criterion,
    dropout_seed: Seed,
    pending_metrics: Option<PendingMetrics>,
    uses_bf16: bool,
    uses_gradient_checkpointing: bool,
}

/// The metrics of one training step, measured before its weight update.
#[derive(Clone, Debug, Default, Serialize)]
pub struct StepMetrics {
    /// The weighted sum of all loss terms, including the auxiliary losses.
    pub loss: f64,
    /// The unweighted loss terms of the final predictions, by name.
    pub terms: BTreeMap<String, f64>,
    /// The global L2 norm of the gradients before clipping.
    pub gradient_norm: f64,
}

/// The metrics of a step, while they are being copied from the device to the host.
struct PendingMetrics {
    /// The gradient norm, followed by the loss and each term, summed over the micro-batches.
    values: runtime::Download,
    term_names: Vec<String>,
    micro_batch_count: usize,
}

/// The error of a step whose loss or gradient is infinite or NaN.
#[derive(Debug, thiserror::Error)]
#[error("the loss or its gradient is not finite")]
pub struct DivergenceError;

impl Learner {
    /// Builds the model, criterion and optimiser of `recipe` for `categories`, on `device`.
    /// `initialization` selects the initial weights.
    pub fn new(
        lab: &Lab,
        recipe: &Recipe,
        categories: &[Category],
        initialization: Initialisation,
        device: &Device,
    ) -> Result<Self> {
        let blueprint = recipe.to_blueprint(categories);
        let params = Self::create_params(recipe, device);
        let initialized = initialization.build(&blueprint, &lab.parts, &params)?;
        let optimizer = lab.optimizers.parse_config(&recipe.optimizer.to_part())?;
        Ok(Self {
            optimizer: ModelOptimizer::new(optimizer, recipe, &lab.parts, &params)?,
            criterion: recipe
                .loss
                .build(lab.matchers.parse_config(&recipe.matcher)?, &lab.loss_terms)?,
            dropout_seed: Seed(recipe.seed).named("dropout"),
            process_group: ProcessGroup::SINGLE_PROCESS,
            pending_metrics: None,
            uses_bf16: recipe.train.bf16,
            uses_gradient_checkpointing: recipe.train.gradient_checkpointing,
            model: initialized.model,
            initialization_messages: initialized.notes,
            params,
            blueprint,
        })
    }

    /// Like [`Learner::new`], with all weights randomly initialised.
    pub fn from_scratch(
        lab: &Lab,
        recipe: &Recipe,
        categories: &[Category],
        device: &Device,
    ) -> Result<Self> {
        Self::new(lab, recipe, categories, Initialisation::Scratch, device)
    }

    /// Returns an empty parameter store, in which the parameters that `recipe` freezes get no gradient.
    pub(crate) fn create_params(recipe: &Recipe, device: &Device) -> Params {
        let config = recipe.optimizer.clone();
        let is_detector_frozen = recipe.train.freeze_detector == Some(true);
        let requires_gradient = move |name: &str| {
            config.get_learning_rate(name) > 0.0
                && (!is_detector_frozen || detr::is_mask_head_parameter(name))
        };
        Params::new(Seed(recipe.seed).named("weights"), device)
            .with_trainable_filter(requires_gradient)
    }

    /// Computes the set prediction loss of `output`, the model's output for `batch`.
    ///
    /// `mean_object_count` normalises the loss. It is the mean number of target objects in a
    /// micro-batch of the step: `num_boxes` in the authors' code.
    pub fn compute_loss(
        &self,
        output: &Output,
        batch: &Batch,
        mean_object_count: f64,
    ) -> Result<Loss> {
        // Masks are computed for the matched queries only, so the criterion requests them.
        let compute_mask_logits = |queries: &[Query]| self.model.predict_masks(output, queries);
        let masks = self.model.mask_head.is_some().then_some(MaskSource {
            padded_size: batch.images.padding.full,
            compute_logits: &compute_mask_logits,
        });
        Ok(self.criterion.loss(&output.sets, &batch.targets, mean_object_count, masks.as_ref())?)
    }

    /// Takes one optimiser step with the mean gradient of `micro_batches`, and returns its metrics.
    ///
    /// `schedule_factor` multiplies every learning rate. A gradient that is not finite leaves the
    /// weights unchanged, and is an error.
    pub fn step(&mut self, micro_batches: &[Batch], schedule_factor: f64) -> Result<StepMetrics> {
        self.queue_step(micro_batches, schedule_factor)?;
        self.wait_for_metrics()?.context("a step was just queued")
    }

    /// Like [`Learner::step`], but does not wait for a GPU to finish the step.
    ///
    /// Returns the metrics of the previous step, unless [`Learner::wait_for_metrics`] has read them.
    pub fn queue_step(
        &mut self,
        micro_batches: &[Batch],
        schedule_factor: f64,
    ) -> Result<Option<StepMetrics>> {
        ensure!(!micro_batches.is_empty(), "`micro_batches` must not be empty");
        run_at_precision(self.uses_bf16, || self.run_step(micro_batches, schedule_factor))
    }

    /// Matches the targets of `batch` with the output of each decoder layer, in inference mode and
    /// at the precision of a step. Returns the query count, and the assignments by layer and image.
    pub(crate) fn match_layers(&self, batch: &Batch) -> Result<(usize, Vec<Vec<Assignment>>)> {
        let Self { model, criterion, uses_bf16, .. } = self;
        run_at_precision(*uses_bf16, || {
            let output = model.forward(&batch.images, &mut Pass::inference())?;
            let query_count = output.get_final_predictions().logits.dim(1)?;
            Ok((query_count, criterion.match_sets(&output.sets, &batch.targets)?))
        })
    }

    fn run_step(
        &mut self,
        micro_batches: &[Batch],
        schedule_factor: f64,
    ) -> Result<Option<StepMetrics>> {
        let micro_batch_count = micro_batches.len() * self.process_group.world_size;
        let targets = micro_batches.iter().flat_map(|batch| &batch.targets);
        let object_count =
            self.process_group.all_reduce_count(targets.map(|target| target.len()).sum());
        let mean_object_count = object_count as f64 / micro_batch_count as f64;

        let step_seed = self.dropout_seed.fold_in(self.optimizer.step_count as u64);
        let first_index = self.process_group.rank * micro_batches.len();
        // `sums` holds the gradients, the loss and its terms, so that one all-reduce covers them.
        let (mut sums, mut term_names, mut previous_metrics) = (Vec::new(), Vec::new(), None);
        for (index, batch) in (first_index..).zip(micro_batches) {
            let mut pass = Pass::training(step_seed.fold_in(index as u64), &batch.targets)
                .with_gradient_checkpointing(self.uses_gradient_checkpointing);
            let output = self.model.forward(&batch.images, &mut pass)?;
            let loss = self.compute_loss(&output, batch, mean_object_count);
            // The matcher has just synchronised with the GPU, so this does not block. An error of
            // the previous step takes precedence over one of `loss`.
            previous_metrics = previous_metrics.or(self.wait_for_metrics()?);
            let mut loss = loss?;
            drop(output);

            let mut values = self.optimizer.collect_gradients(detr_nn::backward(&loss.total)?)?;
            let final_terms = loss.sets.pop().into_iter().flat_map(|set| set.terms);
            let term_values: Vec<_>;
            (term_names, term_values) = final_terms.unzip();
            values.push(loss.total.detach());
            values.extend(term_values);
            sums = accumulate_tensors(&sums, values)?;
        }

        let sums = self.process_group.all_reduce_sum(sums)?;
        let (gradients, losses) = sums.split_at(sums.len() - 1 - term_names.len());
        let gradient_norm = self.optimizer.step(gradients, micro_batch_count, schedule_factor)?;

        let metrics: Vec<_> = [&gradient_norm].into_iter().chain(losses).collect();
        let values = runtime::Download::start(&metrics)?;
        self.pending_metrics = Some(PendingMetrics { values, term_names, micro_batch_count });
        Ok(previous_metrics)
    }

    /// Waits for the queued step, and returns its metrics unless they have already been read.
    pub fn wait_for_metrics(&mut self) -> Result<Option<StepMetrics>> {
        let Some(pending) = self.pending_metrics.take() else { return Ok(None) };
        let values = pending.values.read_values()?;
        if !values.iter().all(|value| value.is_finite()) {
            self.optimizer.step_count -= 1;
            return Err(DivergenceError.into());
        }
        let get_mean = |index: usize| f64::from(values[index]) / pending.micro_batch_count as f64;
        Ok(Some(StepMetrics {
            gradient_norm: values[0].into(),
            loss: get_mean(1),
            terms: pending.term_names.into_iter().zip((2..).map(get_mean)).collect(),
        }))
    }

    /// Returns the weights for inference: their exponential moving average, if the recipe keeps one.
    /// They share memory with the learner, so later steps change them.
    pub fn get_weights(&self) -> Weights {
        let tensors = self.params.values().into_iter().chain(self.optimizer.get_ema_weights());
        Weights { blueprint: self.blueprint.clone(), tensors: tensors.collect() }
    }
}

/// Runs `work` on the thread pool, in bf16 if `uses_bf16` and otherwise at the process's precision.
fn run_at_precision<T: Send>(uses_bf16: bool, work: impl FnOnce() -> T + Send) -> T {
    runtime::run_on_thread_pool(|| {
        let precision = if uses_bf16 { runtime::Precision::Bf16 } else { runtime::get_precision() };
        runtime::with_precision(precision, work)
    })
}

/// Returns `sums[i] + values[i]` for each index, or `values` if `sums` is empty.
fn accumulate_tensors(sums: &[Tensor], values: Vec<Tensor>) -> candle_core::Result<Vec<Tensor>> {
    if sums.is_empty() {
        return Ok(values);
    }
    sums.iter().zip(&values).map(|(sum, value)| ops::add(sum, value)).collect()
}

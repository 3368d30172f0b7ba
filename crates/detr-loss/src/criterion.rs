//! The set criterion: the paper's Hungarian loss (Eq. 2), summed over the decoder's layers.

use crate::host::{HostMatched, MIN_LOGITS_PER_TASK, SetGradient};
use crate::mask_source::MaskSource;
use crate::matched::Matched;
use crate::term::LossTerm;
use candle_core::{DType, Error, Result, Tensor, bail};
use detr_core::{Assignment, Pair, Target};
use detr_matcher::{Matcher, Predictions};
use detr_nn::{HostPredictions, PredictionSet, ops, runtime};
use ndarray::{ArrayView2, aview2};
use rayon::prelude::*;
use std::borrow::Cow;

/// Matches predictions with targets, and computes a weighted sum of loss terms.
#[doc(alias = "SetCriterion")]
pub struct Criterion {
    matcher: Box<dyn Matcher>,
    terms: Vec<WeightedTerm>,
    uses_auxiliary_losses: bool,
}

struct WeightedTerm {
    name: String,
    weight: f64,
    term: Box<dyn LossTerm>,
}

/// The loss of one batch.
#[derive(Debug)]
pub struct Loss {
    /// The weighted sum over all terms and prediction sets: the scalar to backpropagate.
    pub total: Tensor,
    /// The assignment and the terms of each prediction set in the sum.
    pub sets: Vec<SetLoss>,
}

/// The loss of one prediction set, such as the output of one decoder layer.
#[derive(Debug)]
pub struct SetLoss {
    /// The matched pairs of each image.
    pub assignment: Vec<Assignment>,
    /// The name and the unweighted, detached scalar of each term.
    pub terms: Vec<(String, Tensor)>,
}

/// The terms of one prediction set that have an analytic gradient, computed on the host (the CPU).
struct HostLoss {
    /// The unweighted value of each term, or `None` for a term that needs autograd.
    values: Vec<Option<f64>>,
    /// The gradient of the weighted sum of `values`.
    gradient: SetGradient,
}

impl Criterion {
    /// Returns a criterion without terms. Prediction sets that are marked `auxiliary` are skipped
    /// unless `uses_auxiliary_losses` is true.
    pub fn new(matcher: Box<dyn Matcher>, uses_auxiliary_losses: bool) -> Self {
        Self { matcher, terms: Vec::new(), uses_auxiliary_losses }
    }

    /// Adds `weight` times `term` to the loss. Its value is reported under `name`.
    pub fn with_term(mut self, name: &str, weight: f64, term: Box<dyn LossTerm>) -> Self {
        self.terms.push(WeightedTerm { name: name.into(), weight, term });
        self
    }

    /// Matches each prediction set with the targets independently, and sums their losses.
    ///
    /// - `sets`: the decoder's outputs, each with `[batch, queries, logits]` class logits and
    ///   `[batch, queries, 4]` boxes. The last one holds the final predictions.
    /// - `targets`: one per image.
    /// - `object_count`: the normaliser of sums over matched pairs (`num_boxes` in the authors' code).
    ///   It is the number of objects per batch, averaged over the batches of one optimiser step.
    /// - `masks`: computes the mask logits of the last set, if masks are trained.
    #[doc(alias = "forward")]
    pub fn loss(
        &self,
        sets: &[PredictionSet],
        targets: &[Target],
        object_count: f64,
        masks: Option<&MaskSource>,
    ) -> Result<Loss> {
        let sets: Vec<_> =
            sets.iter().filter(|set| self.uses_auxiliary_losses || !set.auxiliary).collect();
        if sets.is_empty() {
            bail!("`sets` must contain at least one prediction set that is not auxiliary");
        }
        // A copy from a GPU synchronises it, so all sets are copied at once.
        let host_predictions = HostPredictions::from_sets(&sets)?;
        let min_sets_per_task = MIN_LOGITS_PER_TASK.div_ceil(sets[0].logits.elem_count().max(1));
        let set_targets: Vec<_> = sets.iter().map(|set| get_set_targets(set, targets)).collect();

        let assignments = (sets.par_iter().zip(&host_predictions).zip(&set_targets))
            .with_min_len(min_sets_per_task)
            .map(|((set, predictions), targets)| self.match_set(set, predictions, targets))
            .collect::<Result<Vec<_>>>()?;
        let matched_sets = (sets.iter().zip(&host_predictions).zip(&set_targets).zip(&assignments))
            .map(|(((set, predictions), targets), assignment)| {
                // Every query group is matched with every object.
                let object_count = object_count.max(1.0) * set.groups as f64;
                HostMatched { predictions, scoring: set.scoring, targets, assignment, object_count }
                    .validate()
            })
            .collect::<Result<Vec<_>>>()?;

        let uses_autograd_only = ops::uses_reference_implementations();
        let host_losses = (sets.par_iter().zip(&matched_sets).with_min_len(min_sets_per_task))
            .map(|(set, matched)| {
                // Host terms read f32 copies of the predictions.
                let uses_host_terms = !uses_autograd_only && set.logits.dtype() != DType::F64;
                self.compute_host_terms(matched, uses_host_terms)
            })
            .collect::<Result<Vec<_>>>()?;
        self.sum_terms(&sets, &matched_sets, host_losses, masks)
    }

    /// Returns the assignment of each of `sets`, auxiliary ones included, for each of `targets`.
    /// No loss is computed.
    pub fn match_sets(
        &self,
        sets: &[PredictionSet],
        targets: &[Target],
    ) -> Result<Vec<Vec<Assignment>>> {
        let host_predictions = HostPredictions::from_sets(&Vec::from_iter(sets))?;
        let sets = sets.iter().zip(&host_predictions);
        sets.map(|(set, predictions)| {
            self.match_set(set, predictions, &get_set_targets(set, targets))
        })
        .collect()
    }

    /// Returns the matched pairs of each image: the set's own if it has them, else the matcher's.
    fn match_set(
        &self,
        set: &PredictionSet,
        predictions: &HostPredictions,
        targets: &[Target],
    ) -> Result<Vec<Assignment>> {
        if set.logits.dim(0)? != targets.len() {
            bail!(
                "batch size mismatch: `logits` is {:?}, `targets` has length {}",
                set.logits.shape(),
                targets.len()
            );
        }
        if let Some(assignment) = &set.assignment {
            return Ok(assignment.clone());
        }
        let (query_count, logit_count) = (predictions.query_count, predictions.logit_count);
        if set.groups == 0 || !query_count.is_multiple_of(set.groups) {
            bail!("`groups` must divide the query count {query_count}, got {}", set.groups);
        }

        // Each query group of each image is a separate assignment problem. DETR has one group.
        let (group_size, mut problems) = (query_count / set.groups, Vec::new());
        for (image, target) in targets.iter().enumerate() {
            let group_logits = predictions.logits(image).chunks(group_size * logit_count);
            for (logits, boxes) in group_logits.zip(predictions.boxes(image).chunks(group_size)) {
                let logits = ArrayView2::from_shape((group_size, logit_count), logits)
                    .map_err(Error::wrap)?;
                let group = Predictions { logits, boxes: aview2(boxes), scoring: set.scoring };
                problems.push((group, target));
            }
        }
        let group_assignments = self.matcher.assign_batch(&problems).map_err(Error::wrap)?;
        let images = group_assignments.chunks(set.groups);
        Ok(images.map(|groups| concatenate_groups(groups, group_size)).collect())
    }

    /// Computes the terms that have an analytic gradient, or none unless `uses_host_terms` is true.
    fn compute_host_terms(&self, matched: &HostMatched, uses_host_terms: bool) -> Result<HostLoss> {
        let mut gradient = SetGradient::default();
        let values = self.terms.iter().map(|WeightedTerm { weight, term, .. }| {
            let term = term.as_host_term().filter(|_| uses_host_terms);
            term.map(|term| term.accumulate(matched, *weight, &mut gradient)).transpose()
        });
        Ok(HostLoss { values: values.collect::<Result<_>>()?, gradient })
    }

    /// Computes the remaining terms with autograd, and adds the host terms to them. `sets`,
    /// `matched_sets` and `host_losses` have one entry per prediction set.
    fn sum_terms(
        &self,
        sets: &[&PredictionSet],
        matched_sets: &[HostMatched],
        host_losses: Vec<HostLoss>,
        masks: Option<&MaskSource>,
    ) -> Result<Loss> {
        // One upload makes tensors of all the host terms' values: `[sets, terms]`.
        let host_values = host_losses.iter().flat_map(|loss| &loss.values);
        let host_values: Vec<_> = host_values.map(|value| value.unwrap_or(0.0) as f32).collect();
        let host_values =
            runtime::upload(host_values, (sets.len(), self.terms.len()), sets[0].logits.device())?;

        let (mut summands, mut set_losses) = (Vec::new(), Vec::new());
        let (mut host_total, mut host_gradients) = (0.0, Vec::new());
        for (set_index, HostLoss { values, gradient }) in host_losses.into_iter().enumerate() {
            let (set, host_matched) = (sets[set_index], matched_sets[set_index]);
            let masks = masks.filter(|_| set_index + 1 == sets.len());
            let (mut terms, mut cached_matched) = (Vec::new(), None);
            for (term_index, WeightedTerm { name, weight, term }) in self.terms.iter().enumerate() {
                if let Some(value) = values[term_index] {
                    host_total += weight * value;
                    terms.push((name.clone(), host_values.get(set_index)?.get(term_index)?));
                } else if masks.is_some() || !term.needs_masks() {
                    let matched = match &mut cached_matched {
                        Some(matched) => matched,
                        empty => empty.insert(Matched::new(set, host_matched, masks)?),
                    };
                    let Some(value) = term.loss(matched)? else { continue };
                    terms.push((name.clone(), value.detach()));
                    summands.push((value * *weight)?);
                }
            }
            host_gradients.push((&set.logits, gradient.logits));
            host_gradients.push((&set.boxes, gradient.boxes.into_flattened()));
            set_losses.push(SetLoss { assignment: host_matched.assignment.to_vec(), terms });
        }

        // The host terms enter the autograd graph as one node with precomputed gradients.
        host_gradients.retain(|(_, gradient)| !gradient.is_empty());
        if !host_gradients.is_empty() {
            summands.push(ops::attach_gradients(host_total as f32, host_gradients)?);
        }
        let Some(last_summand) = summands.pop() else {
            let names: Vec<_> = self.terms.iter().map(|term| &term.name).collect();
            bail!("none of the loss terms {names:?} applies to the predictions")
        };
        let total = summands.iter().try_fold(last_summand, |total, summand| total + summand)?;
        Ok(Loss { total, sets: set_losses })
    }
}

/// Returns the targets of `set`: `targets`, or for a class-agnostic set their boxes with class 0.
fn get_set_targets<'a>(set: &PredictionSet, targets: &'a [Target]) -> Cow<'a, [Target]> {
    let remove_classes = |target: &Target| Target::new(vec![0; target.len()], target.boxes.clone());
    if set.is_class_agnostic {
        targets.iter().map(remove_classes).collect()
    } else {
        targets.into()
    }
}

/// Concatenates the assignments of one image's query groups, adding each group's offset to its
/// query indices.
fn concatenate_groups(groups: &[Assignment], group_size: usize) -> Assignment {
    let pairs = groups.iter().enumerate().flat_map(|(group_index, pairs)| {
        pairs.iter().map(move |&pair| Pair { query: group_index * group_size + pair.query, ..pair })
    });
    pairs.collect()
}

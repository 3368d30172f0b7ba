//! The classification loss.

use crate::host::{HostLossTerm, HostMatched, MIN_LOGITS_PER_TASK, MatchedPair, SetGradient};
use crate::matched::Matched;
use crate::term::LossTerm;
use candle_core::{D, Result, Tensor, bail};
use detr_core::{Corners, Scoring};
use detr_nn::{Query, candle_nn, ops, runtime};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// The minimum IoU-aware target, so that a matched query with an IoU of 0 is not trained as background.
const MIN_IOU_TARGET: f32 = 0.01;

/// The classification loss: weighted cross-entropy for softmax logits, and the focal loss for sigmoid
/// logits. The label of a matched query is its object's class, and that of any other is no-object.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Class {
    /// The weight of an unmatched query in the cross-entropy (`eos_coef` in the authors' code). A
    /// matched query has weight 1.
    pub no_object: f64,
    /// Whether a matched query's target probability is its box's IoU instead of 1, so that accurate
    /// boxes rank first. Sigmoid logits then use the varifocal loss (Zhang et al. 2021).
    pub iou_aware: bool,
    /// With `iou_aware` and sigmoid logits: whether the loss is IA-BCE (Cai et al. 2023), as in
    /// RF-DETR. Its target is `score^0.25 * IoU^0.75`.
    pub ia_bce: bool,
}

/// The weighting of the binary cross-entropy of sigmoid logits.
#[derive(Clone, Copy, PartialEq)]
enum SigmoidLoss {
    Focal,
    Varifocal,
    IaBce,
}

impl Default for Class {
    fn default() -> Self {
        Self { no_object: 0.1, iou_aware: false, ia_bce: false }
    }
}

impl Class {
    fn get_sigmoid_loss(&self) -> SigmoidLoss {
        match (self.iou_aware, self.ia_bce) {
            (false, _) => SigmoidLoss::Focal,
            (true, false) => SigmoidLoss::Varifocal,
            (true, true) => SigmoidLoss::IaBce,
        }
    }

    /// Returns the target probability of a matched query's class.
    fn compute_target(&self, matched: &HostMatched, pair: &MatchedPair) -> f32 {
        if !self.iou_aware {
            return 1.0;
        }
        let mut target = Corners::from(pair.predicted_box).iou(&pair.target_box.into());
        if self.ia_bce {
            let (predictions, Query { image, index }) = (matched.predictions, pair.query);
            let logit = predictions.logits(image)[index * predictions.logit_count + pair.class];
            let alpha = Scoring::FOCAL_ALPHA;
            target = (1.0 + (-logit).exp()).powf(-alpha) * target.powf(1.0 - alpha);
        }
        target.max(MIN_IOU_TARGET)
    }

    /// Returns the weighted one-hot targets, `[batch * queries, logits]`, and their sum.
    fn build_targets(&self, matched: &HostMatched) -> Result<(Vec<f32>, f64)> {
        if self.no_object <= 0.0 {
            bail!("`loss.class.no_object` must be positive, got {}", self.no_object);
        } else if self.ia_bce && !(self.iou_aware && matched.scoring == Scoring::Sigmoid) {
            bail!("`loss.class.ia_bce` needs `loss.class.iou_aware` and sigmoid scoring");
        }
        let (logit_count, is_softmax) =
            (matched.predictions.logit_count, matched.scoring == Scoring::Softmax);
        let no_object = if is_softmax { self.no_object as f32 } else { 0.0 };
        let mut targets = vec![0f32; matched.count_rows() * logit_count];
        let mut row_sums = vec![no_object; matched.count_rows()];
        targets.chunks_mut(logit_count).for_each(|row| row[logit_count - 1] = no_object);
        for pair in matched.iter_pairs() {
            let (row, probability) = (
                &mut targets[pair.row * logit_count..][..logit_count],
                self.compute_target(matched, &pair),
            );
            row.fill(0.0);
            if is_softmax {
                row[logit_count - 1] = 1.0 - probability;
            }
            row[pair.class] = probability;
            row_sums[pair.row] = row.iter().sum();
        }
        Ok((targets, row_sums.into_iter().map(f64::from).sum()))
    }
}

impl LossTerm for Class {
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>> {
        let (logits, (targets, total_weight)) =
            (&matched.set.logits, self.build_targets(&matched.to_host())?);
        let targets =
            runtime::upload(targets, logits.shape(), logits.device())?.to_dtype(logits.dtype())?;
        let (_, query_count, logit_count) = logits.dims3()?;
        Ok(Some(match matched.set.scoring {
            Scoring::Softmax => {
                ((compute_log_softmax(logits)? * targets)?.sum_all()? / -total_weight)?
            }
            Scoring::Sigmoid if self.iou_aware => {
                (compute_iou_aware_loss(logits, &targets, self.ia_bce)? / matched.object_count)?
            }
            Scoring::Sigmoid => {
                // `focal_loss` averages over each image, so this factor restores the sum.
                (ops::focal_loss(logits, &targets)?.sum_all()?
                    * ((query_count * logit_count) as f64 / matched.object_count))?
            }
        }))
    }

    fn as_host_term(&self) -> Option<&dyn HostLossTerm> {
        Some(self)
    }

    fn trains_boxes(&self) -> bool {
        false
    }
}

impl HostLossTerm for Class {
    fn accumulate(
        &self,
        matched: &HostMatched,
        weight: f64,
        gradient: &mut SetGradient,
    ) -> Result<f64> {
        let ((mut targets, total_weight), HostMatched { predictions, scoring, .. }) =
            (self.build_targets(matched)?, *matched);
        let normaliser =
            if scoring == Scoring::Softmax { total_weight } else { matched.object_count };
        let (logit_count, image_length) =
            (predictions.logit_count, predictions.query_count * predictions.logit_count);
        let images = targets
            .par_chunks_mut(image_length)
            .zip(gradient.get_logits_mut(matched).par_chunks_mut(image_length));
        let compute_image = |(image, (targets, gradients)): (usize, (&mut [f32], &mut [f32]))| {
            let (logits, mut scratch) = (predictions.logits(image), vec![0.0; logit_count]);
            let rows = logits.chunks(logit_count).zip(targets.chunks_mut(logit_count));
            let losses = rows.map(|(logits, row)| match scoring {
                Scoring::Softmax => differentiate_cross_entropy(logits, row, &mut scratch),
                Scoring::Sigmoid => differentiate_focal_loss(logits, row, self.get_sigmoid_loss()),
            });
            let loss: f64 = losses.map(f64::from).sum();
            let factor = (weight / normaliser) as f32;
            gradients
                .iter_mut()
                .zip(targets)
                .for_each(|(gradient, derivative)| *gradient += factor * *derivative);
            loss
        };
        // The sum is sequential, so that it does not depend on the thread count.
        let losses: Vec<_> = images
            .enumerate()
            .with_min_len(MIN_LOGITS_PER_TASK.div_ceil(image_length))
            .map(compute_image)
            .collect();
        Ok(losses.iter().sum::<f64>() / normaliser)
    }
}

/// Returns one query's weighted cross-entropy, and replaces its `targets` with the logits' gradient.
fn differentiate_cross_entropy(
    logits: &[f32],
    targets: &mut [f32],
    exponentials: &mut [f32],
) -> f32 {
    let maximum = logits.iter().copied().fold(f32::MIN, f32::max);
    exponentials
        .iter_mut()
        .zip(logits)
        .for_each(|(exponential, logit)| *exponential = (logit - maximum).exp());
    let (denominator, row_weight) = (exponentials.iter().sum::<f32>(), targets.iter().sum::<f32>());
    let (log_denominator, mut loss) = (denominator.ln(), 0.0);
    for ((target, logit), exponential) in targets.iter_mut().zip(logits).zip(exponentials) {
        loss += *target * (log_denominator - (logit - maximum));
        *target = row_weight / denominator * *exponential - *target;
    }
    loss
}

/// Returns one query's sigmoid loss, and replaces its `targets` with the logits' gradient.
fn differentiate_focal_loss(logits: &[f32], targets: &mut [f32], kind: SigmoidLoss) -> f32 {
    const ALPHA: f32 = Scoring::FOCAL_ALPHA;
    let differentiate = |(&logit, entry): (&f32, &mut f32)| {
        let (target, exponential) = (*entry, (-logit.abs()).exp());
        let probability = if logit < 0.0 { exponential } else { 1.0 } / (1.0 + exponential);
        let cross_entropy = logit.max(0.0) + exponential.ln_1p() - logit * target;
        let (weight, weight_derivative) = match kind {
            SigmoidLoss::Focal => {
                let (alpha, sign) =
                    (target * (2.0 * ALPHA - 1.0) + 1.0 - ALPHA, 1.0 - 2.0 * target);
                let error = probability * sign + target;
                (
                    alpha * error * error,
                    2.0 * alpha * error * sign * probability * (1.0 - probability),
                )
            }
            SigmoidLoss::Varifocal if target == 0.0 => {
                ((1.0 - ALPHA) * probability * probability, 0.0)
            }
            SigmoidLoss::Varifocal => (target, 0.0),
            SigmoidLoss::IaBce if target == 0.0 => {
                (probability * probability, 2.0 * probability * probability * (1.0 - probability))
            }
            SigmoidLoss::IaBce => (1.0, 0.0),
        };
        *entry = weight * (probability - target) + weight_derivative * cross_entropy;
        weight * cross_entropy
    };
    logits.iter().zip(targets).map(differentiate).sum()
}

/// Returns the sum of the binary cross-entropies of `logits` and `targets`, `[batch, queries, logits]`.
/// The varifocal loss weights them by the target where that is positive, and by the detached focal
/// weight elsewhere. IA-BCE weights them by 1, and by the squared probability elsewhere.
fn compute_iou_aware_loss(logits: &Tensor, targets: &Tensor, is_ia_bce: bool) -> Result<Tensor> {
    let is_background = targets.eq(0.0)?.to_dtype(targets.dtype())?;
    let squares = candle_nn::ops::sigmoid(logits)?.sqr()?;
    let (background_weight, object_weight) = match is_ia_bce {
        true => (squares, (1.0 - &is_background)?),
        false => ((squares.detach() * f64::from(1.0 - Scoring::FOCAL_ALPHA))?, targets.clone()),
    };
    let weights = ((background_weight * is_background)? + object_weight)?;
    (weights * ops::sigmoid_cross_entropy(logits, targets)?)?.sum_all()
}

/// Returns the log-softmax over the last dimension.
fn compute_log_softmax(logits: &Tensor) -> Result<Tensor> {
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)
}

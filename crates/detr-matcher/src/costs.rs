//! The paper's pairwise matching cost: a class term, an L1 term and a generalised IoU term.

use crate::assignment::assign;
use crate::error::Error;
use crate::matcher::{Matcher, Predictions};
use crate::softmax;
use detr_core::{Assignment, Centered, Corners, Scoring, Target};
use ndarray::{Array2, ArrayViewMut2, Zip};
use serde::{Deserialize, Serialize};

/// The paper's Hungarian matcher. Its fields are the weights of the three cost terms.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[doc(alias = "HungarianMatcher")]
pub struct Hungarian {
    /// The weight of the class cost. With softmax that is the negative probability (not
    /// log-probability) of the object's class, and with sigmoid the focal cost.
    pub class: f64,
    /// The weight of the L1 distance between the boxes.
    pub l1: f64,
    /// The weight of the negative generalised IoU of the boxes.
    pub giou: f64,
}

impl Default for Hungarian {
    fn default() -> Self {
        Self { class: 1.0, l1: 5.0, giou: 2.0 }
    }
}

impl Matcher for Hungarian {
    fn assign(&self, predictions: &Predictions, target: &Target) -> Result<Assignment, Error> {
        assign(self.compute_costs(predictions, target)?.view())
    }
}

impl Hungarian {
    /// Returns the cost matrix of one image: `[objects, queries]`.
    pub fn compute_costs(
        &self,
        predictions: &Predictions,
        target: &Target,
    ) -> Result<Array2<f32>, Error> {
        validate_inputs(predictions, target)?;
        let mut costs = Array2::zeros((target.len(), predictions.boxes.nrows()));
        if costs.is_empty() {
            return Ok(costs);
        }
        write_class_costs(predictions, &target.classes, costs.view_mut());

        let [class_weight, l1_weight, giou_weight] =
            [self.class, self.l1, self.giou].map(|weight| weight as f32);
        // One contiguous array per coordinate lets the compiler vectorise the loop over queries.
        let [cx, cy, w, h] = [0, 1, 2, 3].map(|axis| predictions.boxes.column(axis).to_vec());
        for (row, target_box) in costs.rows_mut().into_iter().zip(&target.boxes) {
            let target_corners = Corners::from(*target_box);
            Zip::from(row).and(&cx).and(&cy).and(&w).and(&h).for_each(|cost, &cx, &cy, &w, &h| {
                let predicted_box = Centered { cx, cy, w, h };
                *cost = class_weight * *cost + l1_weight * predicted_box.l1_distance(target_box)
                    - giou_weight * Corners::from(predicted_box).giou(&target_corners);
            });
        }
        Ok(costs)
    }
}

/// Writes the unweighted class costs into `costs`, `[objects, queries]`. `classes` is `[objects]`.
fn write_class_costs(predictions: &Predictions, classes: &[usize], mut costs: ArrayViewMut2<f32>) {
    let logits = predictions.logits.as_standard_layout();
    let logit_rows = logits.as_slice().unwrap_or_default().chunks(logits.ncols());
    let (max_logits, denominators): (Vec<f32>, Vec<f32>) = match predictions.scoring {
        Scoring::Softmax => logit_rows.map(softmax::compute_max_and_denominator).unzip(),
        Scoring::Sigmoid => Default::default(),
    };
    for (mut row, &class) in costs.rows_mut().into_iter().zip(classes) {
        // The row first holds each query's logit for `class`, and is then converted in place.
        row.assign(&logits.column(class));
        match predictions.scoring {
            Scoring::Softmax => Zip::from(row).and(&max_logits).and(&denominators).for_each(
                |value, max_logit, denominator| {
                    *value = -softmax::exp(*value - max_logit) / denominator;
                },
            ),
            Scoring::Sigmoid => row.mapv_inplace(compute_focal_cost),
        }
    }
}

/// Returns the focal loss of `logit` with a positive label, minus that with a negative label.
fn compute_focal_cost(logit: f32) -> f32 {
    let (probability, alpha) = (1.0 / (1.0 + (-logit).exp()), Scoring::FOCAL_ALPHA);
    let compute_loss = |label_probability: f32| {
        -(1.0 - label_probability).powi(2) * (label_probability + 1e-8).ln()
    };
    alpha * compute_loss(probability) - (1.0 - alpha) * compute_loss(1.0 - probability)
}

fn validate_inputs(
    Predictions { logits, boxes, scoring }: &Predictions,
    target: &Target,
) -> Result<(), Error> {
    let class_count = scoring.count_classes(logits.ncols());
    let message = if boxes.dim() != (logits.nrows(), 4) {
        format!("shape mismatch: `logits` is {:?}, `boxes` is {:?}", logits.dim(), boxes.dim())
    } else if target.boxes.len() != target.len() {
        format!(
            "length mismatch: `target.classes` has {}, `target.boxes` has {}",
            target.len(),
            target.boxes.len()
        )
    } else if let Some(class) = target.classes.iter().find(|&&class| class >= class_count) {
        format!("class index {class} is out of range for {class_count} classes")
    } else {
        return Ok(());
    };
    Err(Error::Mismatch(message))
}

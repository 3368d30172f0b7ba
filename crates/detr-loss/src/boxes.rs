//! The box losses: the L1 distance and the generalised IoU.

use crate::host::{HostLossTerm, HostMatched, SetGradient};
use crate::matched::Matched;
use crate::term::LossTerm;
use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

/// The L1 distance between matched boxes, in normalised `(cx, cy, w, h)` coordinates.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct L1 {}

impl LossTerm for L1 {
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>> {
        matched.average_over_objects(&(&matched.boxes - &matched.target_boxes)?.abs()?).map(Some)
    }

    fn as_host_term(&self) -> Option<&dyn HostLossTerm> {
        Some(self)
    }
}

impl HostLossTerm for L1 {
    fn accumulate(
        &self,
        matched: &HostMatched,
        weight: f64,
        gradient: &mut SetGradient,
    ) -> Result<f64> {
        Ok(accumulate_pairs(matched, weight, gradient, |predicted, target| {
            let differences: [f64; 4] =
                std::array::from_fn(|index| predicted[index] - target[index]);
            let get_sign =
                |difference: f64| f64::from(difference > 0.0) - f64::from(difference < 0.0);
            (differences.map(f64::abs).iter().sum(), differences.map(get_sign))
        }))
    }
}

/// One minus the generalised IoU of matched boxes (Rezatofighi et al. 2019). Unlike L1, it is
/// scale-invariant.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Giou {}

impl LossTerm for Giou {
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>> {
        let (min, max, size) = compute_corners_and_size(&matched.boxes)?;
        let (target_min, target_max, target_size) =
            compute_corners_and_size(&matched.target_boxes)?;

        let intersection =
            compute_area(&(max.minimum(&target_max)? - min.maximum(&target_min)?)?.relu()?)?;
        let union = ((compute_area(&size)? + compute_area(&target_size)?)? - &intersection)?;
        let enclosing = compute_area(&(max.maximum(&target_max)? - min.minimum(&target_min)?)?)?;
        // 1 - GIoU, where GIoU = intersection / union - (enclosing - union) / enclosing.
        let losses = (2.0 - ((intersection / &union)? + (union / enclosing)?)?)?;
        matched.average_over_objects(&losses).map(Some)
    }

    fn as_host_term(&self) -> Option<&dyn HostLossTerm> {
        Some(self)
    }
}

impl HostLossTerm for Giou {
    fn accumulate(
        &self,
        matched: &HostMatched,
        weight: f64,
        gradient: &mut SetGradient,
    ) -> Result<f64> {
        Ok(accumulate_pairs(matched, weight, gradient, compute_giou_loss))
    }
}

/// Returns a box loss averaged over the objects, and adds `weight` times its gradient to `gradient`.
///
/// `compute_loss` takes the predicted and the target box, and returns the loss and its gradient with
/// respect to the predicted box.
fn accumulate_pairs(
    matched: &HostMatched,
    weight: f64,
    gradient: &mut SetGradient,
    compute_loss: impl Fn([f64; 4], [f64; 4]) -> (f64, [f64; 4]),
) -> f64 {
    let (box_gradients, mut sum) = (gradient.get_boxes_mut(matched), 0.0);
    for pair in matched.iter_pairs() {
        let [predicted, target] =
            [pair.predicted_box, pair.target_box].map(|bbox| <[f32; 4]>::from(bbox).map(f64::from));
        let (loss, derivatives) = compute_loss(predicted, target);
        sum += loss;
        for (gradient, derivative) in box_gradients[pair.row].iter_mut().zip(derivatives) {
            *gradient += (weight * derivative / matched.object_count) as f32;
        }
    }
    sum / matched.object_count
}

/// Returns `1 - GIoU` of two `(cx, cy, w, h)` boxes, and its gradient with respect to `a`.
fn compute_giou_loss(a: [f64; 4], b: [f64; 4]) -> (f64, [f64; 4]) {
    let get_edges =
        |bbox: [f64; 4], axis: usize| [-0.5, 0.5].map(|side| bbox[axis] + side * bbox[axis + 2]);
    let edges = [0, 1].map(|axis| (get_edges(a, axis), get_edges(b, axis)));
    let overlaps = edges.map(|(a, b)| (a[1].min(b[1]) - a[0].max(b[0])).max(0.0));
    let spans = edges.map(|(a, b)| a[1].max(b[1]) - a[0].min(b[0]));
    let (intersection, enclosing) = (overlaps[0] * overlaps[1], spans[0] * spans[1]);
    let union = a[2] * a[3] + b[2] * b[3] - intersection;

    // `d_x` is the derivative of the loss with respect to `x`.
    let d_union = intersection / (union * union) - 1.0 / enclosing;
    let (d_intersection, d_enclosing) = (-1.0 / union - d_union, union / (enclosing * enclosing));
    let mut gradient = [0.0; 4];
    for (axis, (a_edges, b_edges)) in edges.into_iter().enumerate() {
        // An edge of `a` bounds the intersection if it is the inner one, and otherwise the
        // enclosing box.
        let d_inner = if overlaps[axis] > 0.0 { d_intersection * overlaps[1 - axis] } else { 0.0 };
        let d_outer = d_enclosing * spans[1 - axis];
        let differentiate_edge = |inset: f64| match inset {
            0.0 => (d_inner + d_outer) / 2.0,
            ..0.0 => d_outer,
            _ => d_inner,
        };
        let (d_min, d_max) = (
            -differentiate_edge(a_edges[0] - b_edges[0]),
            differentiate_edge(b_edges[1] - a_edges[1]),
        );
        gradient[axis] = d_min + d_max;
        gradient[axis + 2] = (d_max - d_min) / 2.0 + d_union * a[3 - axis];
    }
    (2.0 - intersection / union - union / enclosing, gradient)
}

/// Returns the top-left corners, the bottom-right corners and the sizes of `[pairs, 4]` boxes, each
/// `[pairs, 2]`.
fn compute_corners_and_size(boxes: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
    let (centre, size) = (boxes.narrow(1, 0, 2)?, boxes.narrow(1, 2, 2)?);
    let half_size = (&size * 0.5)?;
    Ok(((&centre - &half_size)?, (centre + half_size)?, size))
}

/// Returns the `[pairs, 1]` areas of `[pairs, 2]` sizes.
fn compute_area(size: &Tensor) -> Result<Tensor> {
    size.narrow(1, 0, 1)? * size.narrow(1, 1, 1)?
}

//! The input of a loss term: predictions and targets, gathered by matched pair.

use crate::host::HostMatched;
use crate::mask_source::MaskSource;
use candle_core::{Result, Tensor};
use detr_core::{Assignment, Target};
use detr_nn::{HostPredictions, PredictionSet, Query, runtime};

/// A prediction set with its assignment: the input of a [`LossTerm`](crate::LossTerm).
///
/// Tensors with one row per pair are never empty. A batch without objects gets one dummy pair, whose
/// weight in [`Matched::average_over_objects`] is zero, so that gradients are zero and not missing.
pub struct Matched<'a> {
    /// All the predictions, matched or not.
    pub set: &'a PredictionSet,
    /// A detached copy of the logits and boxes in CPU memory.
    pub host: &'a HostPredictions,
    /// The target of each image.
    pub targets: &'a [Target],
    /// The matched pairs of each image.
    pub assignment: &'a [Assignment],
    /// The normaliser of sums over pairs.
    pub object_count: f64,
    /// The predicted `(cx, cy, w, h)` box of each pair: `[pairs, 4]`.
    pub boxes: Tensor,
    /// The target box of each pair: `[pairs, 4]`.
    pub target_boxes: Tensor,
    /// The mask logits and the target mask of each pair whose object has a segmentation, each
    /// `[masks, height, width]`, if the set has masks. See [`Matched::average_over_masks`].
    pub masks: Option<(Tensor, Tensor)>,
    /// A tensor, because candle cuts the autograd graph at a multiplication by the scalar 0.
    pair_weight: Tensor,
    mask_weight: Tensor,
}

impl<'a> Matched<'a> {
    pub(crate) fn new(
        set: &'a PredictionSet,
        host_matched: HostMatched<'a>,
        masks: Option<&MaskSource>,
    ) -> Result<Self> {
        let HostMatched { predictions: host, targets, assignment, object_count, .. } = host_matched;
        let (mut queries, mut target_boxes) = (Vec::new(), Vec::new());
        let (mut mask_queries, mut target_masks) = (Vec::new(), Vec::new());
        for pair in host_matched.iter_pairs() {
            queries.push(pair.query);
            target_boxes.extend(<[f32; 4]>::from(pair.target_box));
            let mask = targets[pair.query.image].masks.get(pair.object);
            if !mask.is_some_and(|mask| mask.pixels.is_empty()) {
                mask_queries.push(pair.query);
                target_masks.push(mask);
            }
        }
        let upload = |values: Vec<f64>, shape: &[usize]| {
            runtime::upload(values, shape, set.boxes.device())?.to_dtype(set.boxes.dtype())
        };
        // Adds a dummy query if `queries` is empty, and returns the weight of each query.
        let ensure_query = |queries: &mut Vec<Query>| {
            let weight = if queries.is_empty() { 0.0 } else { object_count.recip() };
            queries.resize(queries.len().max(1), Query { image: 0, index: 0 });
            upload(vec![weight], &[])
        };
        let (pair_weight, mask_weight) =
            (ensure_query(&mut queries)?, ensure_query(&mut mask_queries)?);
        target_boxes.resize(4 * queries.len(), 0.5);
        let target_boxes = target_boxes.into_iter().map(f64::from).collect();
        Ok(Self {
            boxes: Query::gather_rows(&queries, &set.boxes)?,
            target_boxes: upload(target_boxes, &[queries.len(), 4])?,
            masks: masks
                .map(|source| source.compute_logits_and_targets(&mask_queries, &target_masks))
                .transpose()?,
            pair_weight,
            mask_weight,
            set,
            host,
            targets,
            assignment,
            object_count,
        })
    }

    /// Returns a view of the predictions and the assignment in CPU memory.
    pub fn to_host(&self) -> HostMatched<'a> {
        let Self { set, host: predictions, targets, assignment, object_count, .. } = *self;
        HostMatched { predictions, scoring: set.scoring, targets, assignment, object_count }
    }

    /// Returns the sum of `losses`, `[pairs, ...]`, divided by `object_count`.
    pub fn average_over_objects(&self, losses: &Tensor) -> Result<Tensor> {
        losses.sum_all()? * &self.pair_weight
    }

    /// Returns the sum of `losses`, `[masks, ...]`, divided by `object_count`.
    pub fn average_over_masks(&self, losses: &Tensor) -> Result<Tensor> {
        losses.sum_all()? * &self.mask_weight
    }
}

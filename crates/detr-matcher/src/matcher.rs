//! The trait that every matcher implements.

use crate::error::Error;
use detr_core::{Assignment, Scoring, Target};
use ndarray::ArrayView2;
use rayon::prelude::*;

/// A parallel task with fewer cost matrix entries than this is dominated by scheduling overhead.
const MIN_COSTS_PER_TASK: usize = 2048;

/// The predictions for one image.
#[derive(Clone, Copy, Debug)]
pub struct Predictions<'a> {
    /// Class logits: `[queries, logits]`.
    pub logits: ArrayView2<'a, f32>,
    /// Normalised `(cx, cy, w, h)` boxes: `[queries, 4]`.
    pub boxes: ArrayView2<'a, f32>,
    /// The activation of the logits: softmax or sigmoid.
    pub scoring: Scoring,
}

/// Matches queries with ground-truth objects.
pub trait Matcher: Send + Sync {
    /// Returns the matched pairs of one image, by ascending object index.
    fn assign(&self, predictions: &Predictions, target: &Target) -> Result<Assignment, Error>;

    /// Returns the matched pairs of each image of `batch`, computed in parallel.
    fn assign_batch(&self, batch: &[(Predictions, &Target)]) -> Result<Vec<Assignment>, Error> {
        let cost_count: usize = batch
            .iter()
            .map(|(predictions, target)| predictions.boxes.nrows() * target.len())
            .sum();
        let min_images_per_task = (MIN_COSTS_PER_TASK * batch.len()).div_ceil(cost_count.max(1));
        let images = batch.par_iter().with_min_len(min_images_per_task.max(1));
        images.map(|(predictions, target)| self.assign(predictions, target)).collect()
    }
}

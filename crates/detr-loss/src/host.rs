//! Loss terms that compute an analytic gradient on the host (the CPU), without autograd.
//!
//! The matcher already needs the predictions in CPU memory. One upload of the gradients then replaces
//! the hundreds of small kernel launches that the same terms need as tensor ops on a GPU.

use candle_core::{Result, bail};
use detr_core::{Assignment, Centered, Pair, Scoring, Target};
use detr_nn::{HostPredictions, Query};

/// A parallel task with fewer logits than this is dominated by scheduling overhead.
pub(crate) const MIN_LOGITS_PER_TASK: usize = 1 << 12;

/// A prediction set with its assignment, in CPU memory.
#[derive(Clone, Copy)]
pub struct HostMatched<'a> {
    /// All the predictions, matched or not.
    pub predictions: &'a HostPredictions,
    /// The activation of the logits: softmax or sigmoid.
    pub scoring: Scoring,
    /// The target of each image.
    pub targets: &'a [Target],
    /// The matched pairs of each image.
    pub assignment: &'a [Assignment],
    /// The normaliser of sums over pairs.
    pub object_count: f64,
}

/// A matched query, and its object.
#[derive(Clone, Copy, Debug)]
pub struct MatchedPair {
    /// The query.
    pub query: Query,
    /// The query's index in the whole batch: `image * queries + query`.
    pub row: usize,
    /// The object's index in its target.
    pub object: usize,
    /// The object's class index.
    pub class: usize,
    /// The predicted box.
    pub predicted_box: Centered,
    /// The target box.
    pub target_box: Centered,
}

/// The gradient of the loss with respect to one set's logits and boxes. Each stays empty until a
/// term writes to it.
#[derive(Debug, Default)]
pub struct SetGradient {
    pub(crate) logits: Vec<f32>,
    pub(crate) boxes: Vec<[f32; 4]>,
}

/// An optimised implementation of a [`LossTerm`](crate::LossTerm), with the same value and gradient.
pub trait HostLossTerm: Sync {
    /// Returns the unweighted loss, and adds `weight` times its gradient to `gradient`.
    fn accumulate(
        &self,
        matched: &HostMatched,
        weight: f64,
        gradient: &mut SetGradient,
    ) -> Result<f64>;
}

impl HostMatched<'_> {
    /// Returns the number of queries in the whole batch.
    pub fn count_rows(&self) -> usize {
        self.targets.len() * self.predictions.query_count
    }

    /// Iterates over the matched pairs of all images.
    pub fn iter_pairs(&self) -> impl Iterator<Item = MatchedPair> {
        let images = self.assignment.iter().zip(self.targets).enumerate();
        images.flat_map(move |(image, (pairs, target))| {
            pairs.iter().map(move |&Pair { query, object }| MatchedPair {
                query: Query { image, index: query },
                row: image * self.predictions.query_count + query,
                object,
                class: target.classes[object],
                predicted_box: self.predictions.boxes(image)[query].into(),
                target_box: target.boxes[object],
            })
        })
    }

    /// Checks that every pair's indices are in range.
    pub(crate) fn validate(self) -> Result<Self> {
        let (query_count, class_count) = (
            self.predictions.query_count,
            self.scoring.count_classes(self.predictions.logit_count),
        );
        if self.assignment.len() != self.targets.len() {
            bail!(
                "length mismatch: `targets` has {}, `assignment` has {}",
                self.targets.len(),
                self.assignment.len()
            );
        }
        for (pairs, target) in self.assignment.iter().zip(self.targets) {
            let object_count = target.classes.len().min(target.boxes.len());
            for &Pair { query, object } in pairs {
                if query >= query_count {
                    bail!("query index {query} is out of range for {query_count} queries");
                } else if object >= object_count {
                    bail!("object index {object} is out of range for {object_count} objects");
                } else if target.classes[object] >= class_count {
                    bail!(
                        "class index {} is out of range for {class_count} classes",
                        target.classes[object]
                    );
                }
            }
        }
        Ok(self)
    }
}

impl SetGradient {
    /// Returns the gradient of the logits: `[batch * queries, logits]`.
    pub fn get_logits_mut(&mut self, matched: &HostMatched) -> &mut [f32] {
        self.logits.resize(matched.count_rows() * matched.predictions.logit_count, 0.0);
        &mut self.logits
    }

    /// Returns the gradient of the boxes: `[batch * queries, 4]`.
    pub fn get_boxes_mut(&mut self, matched: &HostMatched) -> &mut [[f32; 4]] {
        self.boxes.resize(matched.count_rows(), [0.0; 4]);
        &mut self.boxes
    }
}

//! Detections, and the conversion of logits to class probabilities.

use crate::boxes::Corners;
use crate::mask::Rle;

/// One detected object.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Detection {
    /// The index of its class among the model's categories.
    pub class: usize,
    /// The model's confidence, from 0 to 1.
    pub score: f32,
    /// Its box, in pixels.
    pub bbox: Corners,
    /// The index of the query that predicted it.
    pub query: usize,
    /// Its mask, if the model has a mask head.
    pub mask: Option<Rle>,
}

/// The activation that converts a query's logits to class probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scoring {
    /// One softmax over the classes and a final no-object logit, as in the paper.
    Softmax,
    /// An independent sigmoid for each class, with no logit for no-object.
    Sigmoid,
}

impl Scoring {
    /// The focal loss's alpha, the weight of positive examples (Lin et al. 2017). Its gamma is 2.
    pub const FOCAL_ALPHA: f32 = 0.25;

    /// Returns the number of object classes, which excludes no-object, for `logit_count` logits.
    pub fn count_classes(self, logit_count: usize) -> usize {
        logit_count.saturating_sub(usize::from(self == Self::Softmax))
    }

    /// Returns the probability of each object class, given one query's `logits`.
    pub fn compute_probabilities(self, logits: &[f32]) -> Vec<f32> {
        match self {
            Self::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
            Self::Softmax => {
                let max_logit = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let exponentials: Vec<_> =
                    logits.iter().map(|logit| (logit - max_logit).exp()).collect();
                let sum: f32 = exponentials.iter().sum();
                exponentials[..self.count_classes(logits.len())]
                    .iter()
                    .map(|exponential| exponential / sum)
                    .collect()
            }
        }
    }
}

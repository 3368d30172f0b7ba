//! Converts class logits and normalised boxes to detections.

use crate::error::{Error, Result};
use detr_core::{Centered, Detection, Scoring, Size};
use detr_nn::PredictionSet;

/// Returns the detections of a batch of one image, by descending score, in pixels of `size`.
///
/// Under softmax scoring, each query yields its best class other than no-object. Under sigmoid
/// scoring, the `top_k` pairs of query and class do. There is no NMS and no clipping.
pub fn decode_detections(set: &PredictionSet, size: Size, top_k: usize) -> Result<Vec<Detection>> {
    let host = set.to_host()?;
    let mut detections = Vec::new();
    for (query, (logits, &bbox)) in
        host.logits(0).chunks(host.logit_count).zip(host.boxes(0)).enumerate()
    {
        if !logits.iter().chain(&bbox).all(|value| value.is_finite()) {
            return Err(Error::NonFinite("the model's output is".into()));
        }
        let bbox = Centered::from(bbox).to_pixels(size);
        let probabilities = set.scoring.compute_probabilities(logits).into_iter().enumerate();
        let candidates =
            probabilities.map(|(class, score)| Detection { class, score, bbox, query, mask: None });
        match set.scoring {
            Scoring::Softmax => {
                detections.extend(candidates.max_by(|a, b| a.score.total_cmp(&b.score)))
            }
            Scoring::Sigmoid => detections.extend(candidates),
        }
    }
    detections.sort_by(|a, b| b.score.total_cmp(&a.score));
    if set.scoring == Scoring::Sigmoid {
        detections.truncate(top_k);
        detections.shrink_to_fit();
    }
    Ok(detections)
}

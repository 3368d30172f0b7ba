//! Panoptic quality.

use super::compute_mean;
use crate::error::{Error, Result};
use detr_core::{Category, Id, SegmentMap};
use hotcoco::metrics::panoptic::PqCounts;
use hotcoco::primitives::panoptic::{Overlaps, Segment, match_segments};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// Panoptic quality (Kirillov et al. 2019), as means over classes; `None` if no class occurs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PanopticQuality {
    /// Panoptic quality: the product of `sq` and `rq` for each class.
    pub pq: Option<f64>,
    /// Segmentation quality: the mean IoU of matched segments.
    pub sq: Option<f64>,
    /// Recognition quality: the F1 score of segments.
    pub rq: Option<f64>,
}

/// The panoptic quality of all classes, of things, of stuff, and of each class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PqScores {
    /// The mean over all classes.
    #[serde(flatten)]
    pub all: PanopticQuality,
    /// The mean over thing classes.
    pub things: PanopticQuality,
    /// The mean over stuff classes.
    pub stuff: PanopticQuality,
    /// The metrics of each class.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassPq>,
}

/// The panoptic quality of one class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassPq {
    /// The category id in the annotation files.
    pub category_id: Id,
    /// The class name.
    pub label: String,
    /// The metrics.
    #[serde(flatten)]
    pub quality: PanopticQuality,
}

/// The true positives, false positives, false negatives and IoU sum of each class, accumulated over
/// images.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PqAccumulator(HashMap<usize, PqCounts>);

impl PqAccumulator {
    /// Matches the segments of `predicted` to those of `target`. Errors call the image
    /// `image_name`.
    pub fn from_image(
        image_name: &str,
        target: &SegmentMap,
        predicted: &SegmentMap,
    ) -> Result<Self> {
        let create_error =
            |reason: String| Error::Invalid(format!("the prediction for {image_name} {reason}"));
        if (target.size, target.ids.len()) != (predicted.size, predicted.ids.len()) {
            return Err(create_error(format!("is {}, expected {}", predicted.size, target.size)));
        }
        let overlaps = Overlaps::compute(&target.ids, &predicted.ids);
        let predicted_areas = overlaps.pred_areas();
        let targets = convert_segments(target, &overlaps.gt_areas());
        let predictions = convert_segments(predicted, &predicted_areas);
        let is_unlisted = |id| id != 0 && predictions.iter().all(|segment| segment.label != id);
        if let Some((id, _)) = predicted_areas.iter().find(|(id, _)| is_unlisted(*id)) {
            return Err(create_error(format!(
                "has pixels of segment {id}, which it does not list"
            )));
        }

        let matches = match_segments(&targets, &predictions, &overlaps);
        let mut accumulator = Self::default();
        let mut add_counts = |segment: &Segment, counts: PqCounts| {
            accumulator.0.entry(segment.category_id as usize).or_default().add(&counts)
        };
        for &(index, _, iou) in &matches.matched {
            add_counts(&targets[index], PqCounts { iou, tp: 1, fp: 0, fn_: 0 });
        }
        for &index in &matches.missed {
            add_counts(&targets[index], PqCounts { fn_: 1, ..Default::default() });
        }
        for &index in &matches.false_positives {
            add_counts(&predictions[index], PqCounts { fp: 1, ..Default::default() });
        }
        Ok(accumulator)
    }

    /// Adds the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&class, counts)| self.0.entry(class).or_default().add(counts));
    }

    /// Computes the metrics of the accumulated images, whose classes are `categories`.
    pub fn compute_scores(&self, categories: &[Category]) -> PqScores {
        let compute_quality = |includes_class: &dyn Fn(usize) -> bool| {
            let classes = (0..categories.len()).filter(|&class| includes_class(class));
            let scores: Vec<_> = classes.filter_map(|class| self.0.get(&class)?.scores()).collect();
            PanopticQuality {
                pq: compute_mean(scores.iter().map(|score| score.pq)),
                sq: compute_mean(scores.iter().map(|score| score.sq)),
                rq: compute_mean(scores.iter().map(|score| score.rq)),
            }
        };
        let compute_class_pq = |(class, category): (usize, &Category)| ClassPq {
            category_id: category.id.clone(),
            label: category.name.clone(),
            quality: compute_quality(&|other| other == class),
        };
        PqScores {
            all: compute_quality(&|_| true),
            things: compute_quality(&|class| categories[class].is_thing),
            stuff: compute_quality(&|class| !categories[class].is_thing),
            classes: categories.iter().enumerate().map(compute_class_pq).collect(),
        }
    }
}

/// Converts the segments of `map` that occur in `areas`, a list of ids and pixel counts, to
/// `hotcoco`'s type, in the order of `map.segments`.
fn convert_segments(map: &SegmentMap, areas: &[(u32, u64)]) -> Vec<Segment> {
    let convert = |&(id, area): &(u32, u64)| {
        let segment = map.segments.iter().find(|segment| segment.id == id && id != 0)?;
        Some(Segment {
            label: id,
            category_id: segment.class as u64,
            area,
            iscrowd: segment.is_crowd,
        })
    };
    let mut segments: Vec<_> = areas.iter().filter_map(convert).collect();
    segments.sort_by_key(|segment| map.segments.iter().position(|other| other.id == segment.label));
    segments
}

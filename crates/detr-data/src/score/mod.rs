//! COCO's metrics: average precision (AP) for boxes and masks, with its error types and the
//! calibration of the scores, and panoptic quality (PQ).

mod annotations;
mod ap;
pub mod bootstrap;
mod calibration;
mod diagnosis;
mod error_analysis;
mod error_examples;
mod error_types;
mod object_counts;
mod pq;

pub use ap::{ApScores, ClassAp, box_ap, mask_ap};
pub use calibration::{Calibration, CalibrationBin};
pub use error_analysis::{ErrorAnalysis, ImageErrors, ThresholdMetrics};
pub use error_examples::{ErrorExample, Region};
pub use error_types::{ErrorMetrics, ErrorType, ErrorTypes};
pub use object_counts::ObjectCountAp;
pub use pq::{ClassPq, PanopticQuality, PqAccumulator, PqScores};

use detr_core::{Corners, Rle};

/// A detection to be scored, with a box, a mask or both.
#[derive(Clone, Debug, PartialEq)]
#[doc(alias = "Detection")]
pub struct Found {
    /// The class index in the data set.
    pub class: usize,
    /// The confidence score.
    pub score: f64,
    /// The box as `[left, top, width, height]`, in pixels.
    pub bbox: Option<[f64; 4]>,
    /// The mask, at the size of the image.
    pub mask: Option<Rle>,
}

impl Found {
    /// Creates a detection with a box and no mask.
    #[doc(alias = "from_box")]
    pub fn boxed(class: usize, score: f64, bbox: [f64; 4]) -> Self {
        Self { class, score, bbox: Some(bbox), mask: None }
    }

    fn get_corners(&self) -> Option<Corners> {
        Some(Corners::from_xywh(self.bbox?.map(|value| value as f32)))
    }
}

/// Returns the mean of `values`, or `None` if there are none.
fn compute_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

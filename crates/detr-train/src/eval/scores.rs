//! The metrics of an evaluation.

use detr_data::score::{ApScores, ErrorTypes, PqScores};
use serde::{Deserialize, Serialize};

/// The metrics of an evaluation, as fractions. `--json` and `scores.json` have these fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scores {
    /// Box AP and AR.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bbox: Option<ApScores>,
    /// Present if `bbox` was computed after NMS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bbox_without_nms: Option<ApScores>,
    /// Mask AP and AR.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segm: Option<ApScores>,
    /// Present if `segm` was computed after NMS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segm_without_nms: Option<ApScores>,
    /// PQ, SQ and RQ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub panoptic: Option<PqScores>,
    /// The box metrics of each decoder layer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Scores>,
    /// The sites whose output `eval --zero-ablate` set to zero.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub zero_ablated: Vec<String>,
    /// The IoU threshold of the NMS that was applied for `bbox` and `segm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nms: Option<f32>,
    /// The maximum number of detections per image and class, if it differs from COCO's.
    #[serde(rename = "most_detections", skip_serializing_if = "Option::is_none")]
    pub max_detections: Option<usize>,
    /// The score threshold at which the boxes have their best F1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f32>,
    /// The score threshold at which `panoptic` was computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub panoptic_threshold: Option<f32>,
    /// The precision, recall, F1 and error types of the boxes at `eval --threshold`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_threshold: Option<OperatingPoint>,
}

/// The metrics of the boxes whose score is at least `threshold`, at an IoU of 0.5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatingPoint {
    pub threshold: f32,
    pub precision: f64,
    pub recall: f64,
    pub f1: f64,
    /// `None` in scores that were stored without the error types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<ErrorTypes>,
}

impl Scores {
    /// Returns the metric that selects the best checkpoint: PQ, or else mask AP, or else box AP.
    pub fn get_primary_metric(&self) -> Option<f64> {
        let get_ap = |scores: &Option<ApScores>| scores.as_ref()?.ap;
        let pq = self.panoptic.as_ref().and_then(|panoptic| panoptic.all.pq);
        pq.or(get_ap(&self.segm)).or(get_ap(&self.bbox))
    }

    /// Returns the scores without their lists: the metrics by class and by object count, the bins of
    /// the calibration, and the examples of errors.
    pub fn without_class_metrics(mut self) -> Self {
        let ap_scores = [
            &mut self.bbox,
            &mut self.bbox_without_nms,
            &mut self.segm,
            &mut self.segm_without_nms,
        ];
        for scores in ap_scores.into_iter().flatten() {
            scores.classes.clear();
            scores.by_object_count.clear();
            scores.error_examples.clear();
            scores.calibration.iter_mut().for_each(|calibration| calibration.bins.clear());
        }
        self.panoptic.iter_mut().for_each(|panoptic| panoptic.classes.clear());
        self
    }
}

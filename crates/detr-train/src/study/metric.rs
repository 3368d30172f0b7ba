//! The metric by which a study's rows are compared.

use crate::eval::scores::Scores;
use crate::recipe::Recipe;
use detr_data::Task;
use serde::{Deserialize, Serialize};

/// The metric by which the rows of a study are compared: the key `compare` of a study file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComparisonMetric {
    /// The task's primary metric: box AP, mask AP or PQ.
    #[default]
    Ap,
    /// AP over small objects: of masks if the model has a mask head, and otherwise of boxes.
    ApSmall,
}

/// A [`ComparisonMetric`], resolved for one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Ap,
    ApSmall,
    MaskAp,
    MaskApSmall,
    Pq,
}

impl Metric {
    /// Returns the metric that `comparison` selects for the task of `recipe`.
    pub fn resolve(comparison: ComparisonMetric, recipe: &Recipe) -> Self {
        match (comparison, recipe.model.masks.is_some()) {
            (ComparisonMetric::Ap, false) => Self::Ap,
            (ComparisonMetric::ApSmall, false) => Self::ApSmall,
            (ComparisonMetric::Ap, true) if recipe.task == Task::Panoptic => Self::Pq,
            (ComparisonMetric::Ap, true) => Self::MaskAp,
            (ComparisonMetric::ApSmall, true) => Self::MaskApSmall,
        }
    }

    /// Returns its value in `scores`, as a fraction.
    pub fn get_value(self, scores: &Scores) -> Option<f64> {
        match self {
            Self::Ap => scores.bbox.as_ref()?.ap,
            Self::ApSmall => scores.bbox.as_ref()?.ap_small,
            Self::MaskAp => scores.segm.as_ref()?.ap,
            Self::MaskApSmall => scores.segm.as_ref()?.ap_small,
            Self::Pq => scores.panoptic.as_ref()?.all.pq,
        }
    }

    /// Returns its name in a table's header.
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Ap => "AP",
            Self::ApSmall => "APS",
            Self::MaskAp => "mask AP",
            Self::MaskApSmall => "mask APS",
            Self::Pq => "PQ",
        }
    }

    /// Returns whether it is computed on boxes, so that a table's box columns already show it.
    pub fn is_for_boxes(self) -> bool {
        matches!(self, Self::Ap | Self::ApSmall)
    }

    /// Returns whether it is an AP of instance masks.
    pub fn is_for_masks(self) -> bool {
        matches!(self, Self::MaskAp | Self::MaskApSmall)
    }
}

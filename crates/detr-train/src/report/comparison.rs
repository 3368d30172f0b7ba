//! The comparison of models or result files with a baseline: its JSON, its tables and its HTML page.

mod html;
mod recipes;
mod tables;

use detr_data::Split;
use detr_data::score::bootstrap::{ApComparison, Bootstrap, PqComparison};
use recipes::{RecipeDifference, list_recipe_differences};
use serde::Serialize;
use std::path::PathBuf;

/// The maximum number of inputs, which are called A to Z.
pub const MAX_CANDIDATE_COUNT: usize = 26;

/// Returns the name of the input with this `index`, which is below [`MAX_CANDIDATE_COUNT`].
pub fn get_letter(index: usize) -> char {
    char::from(b'A' + index as u8)
}

/// A model or a result file that is compared.
pub struct Candidate {
    /// The path or the Hub id.
    pub source: String,
    /// The recipe of the run that produced the weights.
    pub recipe: Option<toml::Table>,
    /// The directory of that run, if it has a metrics log.
    pub run_directory: Option<PathBuf>,
}

/// The differences of a candidate from the baseline, for each kind of prediction that both have.
#[derive(Serialize)]
pub struct MetricDifferences {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bbox: Option<ApComparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segm: Option<ApComparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub panoptic: Option<PqComparison>,
}

/// The result of `compare`.
pub struct ComparisonReport<'a> {
    pub split: &'a Split,
    pub bootstrap: Bootstrap,
    /// The maximum number of detections per image and class.
    pub max_detections: usize,
    /// The baseline, then at least one other.
    pub candidates: Vec<Candidate>,
    /// One for each candidate after the baseline.
    pub differences: Vec<MetricDifferences>,
}

/// The JSON of one candidate's comparison with the baseline.
#[derive(Serialize)]
struct PairJson<'a> {
    #[serde(flatten)]
    metrics: &'a MetricDifferences,
    a: &'a str,
    b: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    recipe_differences: Option<Vec<RecipeDifference<'a>>>,
}

#[derive(Serialize)]
struct ReportJson<'a> {
    #[serde(flatten)]
    first: Option<PairJson<'a>>,
    split: &'a str,
    images: usize,
    most_detections: usize,
    #[serde(flatten)]
    bootstrap: Bootstrap,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    others: Vec<PairJson<'a>>,
}

impl ComparisonReport<'_> {
    /// Returns the value of `--json`: B's comparison with A, and those of further candidates under `others`.
    pub fn to_json(&self) -> impl Serialize {
        let baseline = &self.candidates[0];
        let mut pairs = self.candidates[1..].iter().zip(&self.differences).map(|(other, metrics)| {
            let recipes = baseline.recipe.as_ref().zip(other.recipe.as_ref());
            let recipe_differences = recipes.map(|(a, b)| list_recipe_differences(a, b));
            PairJson { metrics, a: &baseline.source, b: &other.source, recipe_differences }
        });
        ReportJson {
            first: pairs.next(),
            split: &self.split.name,
            images: self.split.dataset.len(),
            most_detections: self.max_detections,
            bootstrap: self.bootstrap,
            others: pairs.collect(),
        }
    }
}

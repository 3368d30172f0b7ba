//! The checkpoint from which a run resumes.

use super::data::RunData;
use super::lab::Lab;
use super::matching_diagnostics::MatchedQueries;
use super::run_directory::{RECIPE_FILE, STATE_FILE};
use crate::eval::scores::Scores;
use crate::optim::WEIGHT_KEY;
use crate::recipe::{Catalog, Recipe};
use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use detr::{Blueprint, TensorFile, Thresholds};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

/// The version of the checkpoint file. Format 1 has no `label_digest` and no `thresholds`.
const FORMAT: u32 = 2;

/// The advice in an error about a run that cannot be resumed.
pub const NEW_RUN_HINT: &str = "start a new run, with this one as its `--weights`";

/// The checkpoint's metadata, stored as JSON.
#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The text of the run's recipe.
    pub recipe: String,
    pub blueprint: Blueprint,
    /// The number of training images.
    #[serde(rename = "pictures")]
    pub image_count: usize,
    pub label_digest: Option<u64>,
    /// The number of steps taken.
    #[serde(rename = "steps")]
    pub step_count: usize,
    /// The length of the metrics log.
    pub metrics_bytes: u64,
    #[serde(rename = "standing")]
    pub evaluation_state: EvaluationState,
}

/// The results of a run's evaluations so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EvaluationState {
    /// The best value of the primary metric.
    #[serde(rename = "best")]
    pub best_metric: Option<f64>,
    /// The scores of the latest evaluation; `None` while one is in progress.
    pub scores: Option<Scores>,
    /// The score thresholds that the latest finished evaluation chose.
    #[serde(default)]
    pub thresholds: Thresholds,
    /// The assignment of the matching diagnostics' sample at the latest finished evaluation.
    #[serde(default)]
    pub matched_queries: MatchedQueries,
}

/// Everything that is needed to resume a run.
pub struct Checkpoint {
    pub header: Header,
    /// The parameters by name, without averaging.
    pub weights: BTreeMap<String, Tensor>,
    pub optimizer_state: BTreeMap<String, Tensor>,
}

impl Checkpoint {
    /// Reads the checkpoint in a run's `directory`, if it has one.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(STATE_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let mut file = TensorFile::read(&path)?;
        let header = file
            .parse_header(FORMAT)?
            .with_context(|| format!("{} is not a checkpoint", path.display()))?;
        let prefix = format!("{WEIGHT_KEY}.");
        let weights = file.tensors.extract_if(.., |name, _| name.starts_with(&prefix));
        let weights = weights.map(|(name, weight)| (name[prefix.len()..].to_owned(), weight));
        Ok(Some(Self { header, weights: weights.collect(), optimizer_state: file.tensors }))
    }

    pub fn write(self, directory: &Path) -> Result<()> {
        let Self { header, weights, optimizer_state: mut tensors } = self;
        tensors.extend(
            weights.into_iter().map(|(name, weight)| (format!("{WEIGHT_KEY}.{name}"), weight)),
        );
        Ok(TensorFile::write(&directory.join(STATE_FILE), FORMAT, &header, &tensors)?)
    }

    /// Returns an error if `recipe` would give other results than the checkpoint's recipe.
    pub fn check_recipe(&self, lab: &Lab, recipe: &Recipe) -> Result<()> {
        let (mut expected, mut actual) =
            (lab.parse_run_recipe(&self.header.recipe, &[])?, recipe.clone());
        expected.train.gradient_checkpointing = actual.train.gradient_checkpointing;
        // The data may have moved; `check_data` compares its contents.
        for &key in lab.get_dataset_config(recipe)?.list_path_keys() {
            expected.data.settings.remove(key);
            actual.data.settings.remove(key);
        }
        ensure!(
            expected == actual,
            "{RECIPE_FILE} was changed after the checkpoint; revert the change, or {NEW_RUN_HINT}"
        );
        Ok(())
    }

    /// Returns an error unless the checkpoint was trained on `data`, whose labels have `label_digest`.
    pub fn check_data(&self, data: &RunData, label_digest: u64) -> Result<()> {
        let (header, dataset) = (&self.header, &data.training.dataset);
        ensure!(
            header.image_count == dataset.len(),
            "the data has {} training images, but the checkpoint was trained on {}; {NEW_RUN_HINT}",
            dataset.len(),
            header.image_count
        );
        ensure!(
            header.blueprint.categories == dataset.categories(),
            "the data's classes have changed since the checkpoint; {NEW_RUN_HINT}"
        );
        ensure!(
            header.label_digest.is_none_or(|expected| expected == label_digest),
            "the data's labels or file names have changed since the checkpoint; restore them, or {NEW_RUN_HINT}"
        );
        Ok(())
    }
}

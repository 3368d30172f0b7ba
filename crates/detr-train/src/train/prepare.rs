//! Loads the data and the initial weights of a new run, and fits its recipe to them.

use crate::recipe::{Catalog, Draft, DroppedAblation, FitInputs, Recipe, ResolvedRecipe};
use crate::train::data::RunData;
use crate::train::lab::Lab;
use crate::train::learner::Learner;
use crate::train::manifest::{Manifest, digest_labels};
use crate::train::memory;
use crate::train::run_directory::find_run_directory;
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use detr::{Initialisation, Weights};
use detr_core::format_truncated_list;
use std::path::Path;

/// A fitted recipe with its inputs.
pub struct PreparedRun {
    pub recipe: Recipe,
    pub dropped_ablations: Vec<DroppedAblation>,
    pub data: RunData,
    pub manifest: Manifest,
    pub weights: Option<Weights>,
}

impl PreparedRun {
    /// Loads the weights and, with `open_data`, the data that `draft` names, and fits it to them.
    pub fn new(
        lab: &Lab,
        mut draft: Draft,
        open_data: impl FnOnce(&Recipe) -> Result<RunData>,
    ) -> Result<Self> {
        let requested = resolve_inputs(lab, &mut draft)?;
        let data = open_data(&requested)?;
        let source = requested.train.weights.as_deref();
        let weights = source.map(Weights::load).transpose()?;
        let pretrained = weights.as_ref().map(|weights| &weights.blueprint);
        let inputs = FitInputs::new(Some(&*data.training.dataset), pretrained);
        let ResolvedRecipe { recipe, dropped_ablations } = draft.fit(lab, &inputs)?;
        data.check_tiles(&recipe)?;

        let create_manifest =
            |(source, weights)| Manifest::from_initial_weights(lab, source, weights);
        let mut manifest =
            source.zip(weights.as_ref()).map(create_manifest).transpose()?.unwrap_or_default();
        manifest.fingerprint.labels = digest_labels(&data, &recipe)?;
        Ok(Self { recipe, dropped_ablations, data, manifest, weights })
    }

    /// Builds the learner at step 0. A model or a step that cannot fit in memory is an error.
    pub fn build_learner(&self, lab: &Lab, device: &Device) -> Result<Learner> {
        let (recipe, dataset) = (&self.recipe, &*self.data.training.dataset);
        let keep_classes = recipe.train.keep_classes;
        let initialization = match self.weights.clone().map(Box::new) {
            None => Initialisation::PretrainedBackbone,
            // Fitting has rejected every change that the user did not set.
            Some(weights) => Initialisation::AlteredModel { weights, keep_classes },
        };
        let learner =
            memory::build_learner_within_limit(lab, recipe, dataset, initialization, device)?;
        self.weights.iter().try_for_each(|weights| {
            check_frozen_parameters_are_pretrained(&learner, recipe, weights)
        })?;
        Ok(learner)
    }
}

/// Resolves `draft` far enough to tell its data and weights. A run that starts from the weights of
/// another on the same data takes its hold-out, and so validates on images that neither trained on.
pub fn resolve_inputs(lab: &Lab, draft: &mut Draft) -> Result<Recipe> {
    let requested = Recipe::resolve_except_model(draft.to_tree(), lab)?;
    let directory = requested.train.weights.as_deref().map(Path::new).and_then(find_run_directory);
    let source_recipe = directory.and_then(|directory| lab.read_run_recipe(directory, &[]).ok());
    // Data that is no longer at its path may be this run's data, moved.
    let has_moved = |source_recipe: &Recipe| {
        let config = lab.get_dataset_config(source_recipe);
        config.is_ok_and(|config| config.get_root_path().is_some_and(|path| !path.exists()))
    };
    if let Some(source_recipe) = source_recipe
        .filter(|source_recipe| source_recipe.data == requested.data || has_moved(source_recipe))
    {
        draft.set_default("eval.hold_out", toml::Value::try_from(source_recipe.eval.hold_out)?);
    }
    Recipe::resolve_except_model(draft.to_tree(), lab)
}

/// Rejects a learning rate of 0 for a parameter that does not start from its value in `weights`.
fn check_frozen_parameters_are_pretrained(
    learner: &Learner,
    recipe: &Recipe,
    weights: &Weights,
) -> Result<()> {
    let to_values = |tensor: &Tensor| {
        tensor
            .to_dtype(candle_core::DType::F32)
            .and_then(|tensor| tensor.flatten_all()?.to_vec1::<f32>())
            .ok()
    };
    let mut parameters = learner.params.values();
    parameters.retain(|name, value| {
        recipe.optimizer.get_learning_rate(name) == 0.0
            && weights.tensors.get(name).and_then(to_values) != to_values(value)
    });
    ensure!(
        parameters.is_empty(),
        "these parameters are new or altered, but their learning rate in `optimizer.rate` or `optimizer.rates` is 0: {}",
        format_truncated_list(parameters.keys(), 8)
    );
    Ok(())
}

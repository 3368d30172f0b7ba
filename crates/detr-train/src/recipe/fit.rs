//! Derives a recipe's settings from its data and its initial weights.

use super::{Catalog, Draft, Edit, Recipe, ResolvedRecipe, compute_detection_cap};
use anyhow::{Result, ensure};
use detr::{Blueprint, ChangedSetting, ModelConfig};
use detr_core::{deserialize_table, format_truncated_list};
use detr_data::{Dataset, DatasetStats};
use serde::{Deserialize, Serialize};
use toml::Value;

/// The number of samples that a run on a small data set should train on.
const MIN_SAMPLE_COUNT: usize = 1600;
const MAX_FITTED_EPOCH_COUNT: usize = 40;
/// The smallest short side that the released models were trained on.
const MIN_SHORT_SIDE: usize = 480;
/// The stride of the backbone's last feature map, in pixels.
const BACKBONE_STRIDE: f64 = 32.0;

/// `model.decoder.queries` is rounded up to a multiple of this, up to the maximum.
const QUERY_COUNT_MULTIPLE: usize = 50;
const MAX_FITTED_QUERY_COUNT: usize = 900;
/// The learning rate of a new mask head in fine-tuning.
const MASK_HEAD_LEARNING_RATE: f64 = 1.2e-3;

/// An entry of `train.fit`. It never changes a key that the user set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fit {
    /// The parts are those of `train.weights`, with enough queries for the image with the most objects.
    Model,
    /// `pictures` is reduced as far as keeps 90% of the objects at least as large as the backbone's stride.
    #[serde(rename = "pictures")]
    ImageSize,
    /// `train.epochs` grows for a small data set, and so does `eval.every`.
    Length,
    /// Where the detector of `train.weights` trains along with a mask head, the run takes the
    /// settings of the recipe `finetune`. A frozen detector keeps its image size, if that is smaller.
    Finetune,
}

/// What a recipe is fitted to.
pub(crate) struct FitInputs<'a> {
    training: Option<&'a dyn Dataset>,
    /// The maximum number of objects in one training image.
    max_object_count: usize,
    pretrained: Option<&'a Blueprint>,
}

impl<'a> FitInputs<'a> {
    /// `pretrained` is the model of `train.weights`. Without `training`, only the model is fitted.
    pub fn new(training: Option<&'a dyn Dataset>, pretrained: Option<&'a Blueprint>) -> Self {
        let max_object_count =
            training.map_or(0, |dataset| DatasetStats::compute(dataset).max_objects_per_image);
        Self { training, max_object_count, pretrained }
    }
}

impl Draft {
    /// Returns the recipe of a run on `inputs`. Its model may differ from the weights' only in keys
    /// that the user set.
    pub fn fit(&self, catalog: &dyn Catalog, inputs: &FitInputs) -> Result<ResolvedRecipe> {
        let resolved = self
            .resolve_with_ablations(catalog, |draft| draft.clone().fit_defaults(catalog, inputs))?;
        let mut changes = list_changes(catalog, &resolved.recipe, inputs.pretrained)?;
        changes.retain(|change| !self.is_set_by_user(&change.key));
        ensure!(
            changes.is_empty(),
            "the weights do not fit the recipe `{}`: {}; use `--recipe finetune` to keep their model, or request each change with `--set`",
            resolved.recipe.name,
            format_truncated_list(changes, 20)
        );
        Ok(resolved)
    }

    /// Returns whether the fitted recipe may have `train.bf16`, without reading data or weights.
    pub fn may_use_bf16(&self, catalog: &dyn Catalog) -> Result<bool> {
        let mut draft = self.clone();
        let train = Recipe::resolve_except_model(draft.to_tree(), catalog)?.train;
        if train.weights.is_some() && train.fit.contains(&Fit::Finetune) {
            draft.apply_finetune_recipe(catalog)?;
        }
        Ok(train.bf16 || Recipe::resolve_except_model(draft.to_tree(), catalog)?.train.bf16)
    }

    fn fit_defaults(mut self, catalog: &dyn Catalog, inputs: &FitInputs) -> Result<Recipe> {
        let &FitInputs { training, max_object_count, pretrained } = inputs;
        let requested = Recipe::resolve_except_model(self.to_tree(), catalog)?;
        let get_source = |entry| pretrained.filter(|_| requested.train.fit.contains(&entry));
        if let Some(pretrained) = get_source(Fit::Model) {
            self.apply_pretrained_model(
                catalog,
                &pretrained.model,
                requested.model.masks.is_some(),
            )?;
        }
        let recipe = self.resolve(catalog)?;
        self.unfreeze_random_backbone(catalog, &recipe, pretrained)?;
        let Some(dataset) = training else { return self.resolve(catalog) };

        let freeze_detector =
            recipe.resolve_freeze_detector(catalog, dataset.categories(), pretrained)?;
        let is_frozen = freeze_detector == Some(true);
        match get_source(Fit::Finetune) {
            Some(_) if !is_frozen => self.apply_finetune_recipe(catalog)?,
            Some(pretrained) if pretrained.resize.short_side < recipe.image_size.short_side => {
                self.set_default("pictures", Value::try_from(pretrained.resize)?)
            }
            _ => {}
        }
        let required_count = max_object_count.min(MAX_FITTED_QUERY_COUNT);
        if get_source(Fit::Model).is_some()
            && !is_frozen
            && let Some((key, query_count)) =
                recipe.model.get_query_count_setting(catalog.get_parts())?
            && query_count < required_count
        {
            self.set_default(&key, required_count.next_multiple_of(QUERY_COUNT_MULTIPLE) as i64);
        }
        if recipe.model.top_k < max_object_count {
            self.set_default("model.top", compute_detection_cap(max_object_count) as i64);
        }

        let mut recipe = self.resolve(catalog)?;
        recipe.train.freeze_detector = freeze_detector;
        for entry in std::mem::take(&mut recipe.train.fit) {
            match entry {
                Fit::Model | Fit::Finetune => {}
                Fit::ImageSize => recipe.fit_image_size(dataset, pretrained),
                Fit::Length => recipe.fit_length(dataset.len(), self.is_set_by_user("eval.every")),
            }
        }
        Ok(recipe)
    }

    /// Makes `pretrained` the default model. The recipe keeps its dropout, and adds or removes the mask head.
    fn apply_pretrained_model(
        &mut self,
        catalog: &dyn Catalog,
        pretrained: &ModelConfig,
        has_masks: bool,
    ) -> Result<()> {
        let default_model = deserialize_table::<Recipe>(self.defaults.clone())?.model;
        let pretrained_masks = pretrained.masks.clone().filter(|_| has_masks);
        let has_new_masks = has_masks && pretrained_masks.is_none();
        let mut model =
            ModelConfig { masks: pretrained_masks.or(default_model.masks), ..pretrained.clone() };
        model.transformer.dropout = default_model.transformer.dropout;
        model.fill_defaults(catalog.get_parts())?;
        if has_new_masks {
            model.fit_to_new_mask_head(catalog.get_parts())?;
        }
        self.defaults.insert("model".into(), Value::try_from(model)?);
        Ok(())
    }

    /// Merges the training settings of the recipe `finetune` into the defaults.
    fn apply_finetune_recipe(&mut self, catalog: &dyn Catalog) -> Result<()> {
        let mut settings = catalog.find_recipe("finetune")?;
        settings.retain(|key, _| !["base", "description"].contains(&key));
        Edit(settings).apply(&mut self.defaults);
        self.set_default("optimizer.rates.masks", MASK_HEAD_LEARNING_RATE);
        self.set_default("eval.every", 1);
        Ok(())
    }

    /// Unfreezes a randomly initialised backbone. Its first stages are frozen by default on the
    /// assumption that they are pretrained.
    fn unfreeze_random_backbone(
        &mut self,
        catalog: &dyn Catalog,
        recipe: &Recipe,
        pretrained: Option<&Blueprint>,
    ) -> Result<()> {
        let backbone = &recipe.model.backbone;
        let is_new = pretrained.is_none()
            || list_changes(catalog, recipe, pretrained)?
                .iter()
                .any(ChangedSetting::replaces_backbone);
        if is_new
            && catalog.get_parts().backbones.parse_config(backbone)?.pretrained().is_none()
            && let Some(key) = recipe.model.get_frozen_stages_key(catalog.get_parts())?
            && !self.is_set_by_user(&key)
        {
            // An edit and not a default, which a `kind` that the user sets would reset.
            self.add_edit(catalog, Edit::set(&key, 0))?;
        }
        Ok(())
    }
}

fn list_changes(
    catalog: &dyn Catalog,
    recipe: &Recipe,
    pretrained: Option<&Blueprint>,
) -> Result<Vec<ChangedSetting>> {
    let changes = pretrained
        .map(|pretrained| recipe.model.list_changes(&pretrained.model, catalog.get_parts()));
    Ok(changes.transpose()?.unwrap_or_default())
}

impl Recipe {
    fn fit_length(&mut self, image_count: usize, is_interval_set: bool) {
        let epoch_count = MIN_SAMPLE_COUNT.div_ceil(image_count.max(1)).min(MAX_FITTED_EPOCH_COUNT);
        self.train.epochs = self.train.epochs.map(|epochs| epochs.max(epoch_count));
        if !is_interval_set {
            self.eval.epoch_interval = self.eval.epoch_interval.max(epoch_count.div_ceil(8));
        }
    }

    fn fit_image_size(&mut self, dataset: &dyn Dataset, pretrained: Option<&Blueprint>) {
        if let Some(pretrained) =
            pretrained.filter(|pretrained| pretrained.resize.short_side < MIN_SHORT_SIDE)
        {
            self.image_size = pretrained.resize;
            return;
        }
        let mut relative_sides = Vec::new();
        for record in (0..dataset.len()).map(|index| dataset.record(index)) {
            let short_side = record.size.width.min(record.size.height) as f64;
            let boxes =
                record.objects.iter().filter_map(|object| object.get_training_box(record.size));
            relative_sides.extend(boxes.map(|bbox| f64::from(bbox.area()).sqrt() / short_side));
        }
        relative_sides.sort_by(f64::total_cmp);
        let Some(first_decile) = relative_sides.get(relative_sides.len() / 10) else { return };
        let side = ((1.0 / first_decile).ceil() * BACKBONE_STRIDE) as usize;
        self.image_size = self
            .image_size
            .with_short_side(side.max(MIN_SHORT_SIDE).min(self.image_size.short_side));
    }
}

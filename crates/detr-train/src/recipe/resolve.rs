//! Turns an edited TOML tree into a validated recipe.

use super::{Catalog, Edit, FORMAT, Recipe};
use anyhow::{Result, bail, ensure};
use detr_core::deserialize_table;
use detr_data::Task;
use std::path::Path;
use toml::{Table, Value};

/// Self-attention among more queries than this takes minutes for one image.
const MAX_QUERY_COUNT: usize = 1 << 15;

impl Recipe {
    /// Returns the tree that every recipe is merged into, so that an edit can change one key of any part.
    pub(super) fn create_default_tree() -> Table {
        Table::try_from(Self::default()).expect("a recipe is a table")
    }

    /// Fills in the defaults of `tree`, and validates it.
    pub(crate) fn resolve(tree: Table, catalog: &dyn Catalog) -> Result<Self> {
        let mut recipe = Self::resolve_except_model(tree, catalog)?;
        recipe.model.fill_defaults(catalog.get_parts())?;
        let query_count = recipe.model.count_training_queries(catalog.get_parts())?;
        ensure!(
            query_count <= MAX_QUERY_COUNT,
            "`model.decoder.queries` must be at most {MAX_QUERY_COUNT} over all `groups`, got {query_count}"
        );
        Ok(recipe)
    }

    /// Like [`Recipe::resolve`], but skips the model's parts, which pretrained weights may still replace.
    pub(crate) fn resolve_except_model(tree: Table, catalog: &dyn Catalog) -> Result<Self> {
        let format = tree.get("format").and_then(Value::as_integer).unwrap_or(1);
        ensure!(
            format <= FORMAT.into(),
            "the recipe has format {format}, but this release reads up to {FORMAT}; upgrade"
        );
        tree.iter().try_for_each(|(key, value)| check_finite(key, value))?;
        let mut recipe = Self { format: FORMAT, ..deserialize_table(tree)? };
        recipe.model.masks.take_if(|masks| masks.kind == "none");
        recipe.check_settings()?;
        catalog.complete_training_parts(&mut recipe)?;
        recipe.make_paths_absolute(catalog)?;
        Ok(recipe)
    }

    /// Lets a run resume from any working directory.
    fn make_paths_absolute(&mut self, catalog: &dyn Catalog) -> Result<()> {
        let make_absolute = |path: &mut String| {
            *path = std::path::absolute(&*path)?.to_string_lossy().into();
            anyhow::Ok(())
        };
        for key in catalog.get_dataset_config(self)?.list_path_keys() {
            if let Some(Value::String(path)) = self.data.settings.get_mut(*key)
                && !path.is_empty()
            {
                make_absolute(path)?;
            }
        }
        // Otherwise it is a Hub id.
        let weights = self.train.weights.as_mut().filter(|source| Path::new(source).exists());
        weights.map_or(Ok(()), make_absolute)
    }

    /// Validates the settings that belong to no registered part.
    fn check_settings(&self) -> Result<()> {
        let Self { train, eval, .. } = self;
        self.image_size.check()?;
        self.model.input.check()?;
        self.schedule.check_settings()?;
        self.optimizer.check_settings()?;
        ensure!(
            self.base == "none",
            "`base` is valid only in a recipe file; use `--recipe {}` to start from that recipe",
            self.base
        );
        ensure!(
            train.epochs.is_some() != train.steps.is_some(),
            "a recipe needs exactly one of `train.epochs` and `train.steps`"
        );
        let counts = [
            ("train.epochs", train.epochs, 1 << 30),
            ("train.steps", train.steps, 1 << 40),
            ("train.images", train.max_image_count, 1 << 40),
            ("train.batch_size", Some(train.batch_size), 1 << 16),
            ("train.accumulate", Some(train.accumulation_count), 1 << 16),
            ("train.ranks", train.world_size, 1 << 16),
            ("eval.every", Some(eval.epoch_interval), 1 << 30),
        ];
        for (key, count, max_count) in counts {
            if let Some(count) = count.filter(|&count| !(1..=max_count).contains(&(count as u64))) {
                bail!("`{key}` must be from 1 to {max_count}, got {count}");
            }
        }
        ensure!(
            (0.0..1.0).contains(&train.ema_decay),
            "`train.average` must be at least 0 and below 1, got {}",
            train.ema_decay
        );
        ensure!(
            train.max_feature_cache_gib >= 0.0,
            "`train.feature_cache_gib` cannot be negative, got {}",
            train.max_feature_cache_gib
        );
        if let Some(max_detections) = eval.max_detections.filter(|&count| count <= 10) {
            bail!("`eval.most_detections` must be above 10, got {max_detections}");
        }
        for (name, term) in &self.loss.terms {
            let weight = term.weight;
            ensure!(weight >= 0.0, "`loss.{name}.weight` cannot be negative, got {weight}");
        }
        match (self.task, &self.model.masks) {
            (Task::Boxes, Some(_)) => {
                bail!("a mask head needs `task` to be `instances` or `panoptic`, got `boxes`")
            }
            (Task::Instances, None) => {
                bail!("the task `instances` needs a mask head: set `model.masks.kind`")
            }
            (_, None) if train.freeze_detector == Some(true) => {
                bail!(
                    "`train.freeze_detector` is true and there is no mask head, so nothing would train"
                )
            }
            _ => Ok(()),
        }
    }
}

/// Returns the format of `file` if it is a fully resolved recipe, as a run stores it.
pub(super) fn get_stored_format(file: &Table) -> Option<i64> {
    file.get("format")?.as_integer().filter(|_| file.get("base") == Some(&"none".into()))
}

/// Adds what a stored format-1 recipe left implicit, so that it still reproduces its run.
pub(crate) fn migrate_format(file: Table) -> Table {
    let mut file = Edit(file);
    if get_stored_format(&file.0) == Some(1) && !file.has_key("eval.hold_out") {
        Edit::set("eval.hold_out", "shuffle").apply(&mut file.0);
    }
    file.0
}

/// Rejects an infinity or a NaN anywhere in `value`, which is at the dotted `key`.
fn check_finite(key: &str, value: &Value) -> Result<()> {
    match value {
        Value::Table(table) => {
            table.iter().try_for_each(|(name, value)| check_finite(&format!("{key}.{name}"), value))
        }
        Value::Array(array) => (0..)
            .zip(array)
            .try_for_each(|(index, value)| check_finite(&format!("{key}[{index}]"), value)),
        Value::Float(number) if !number.is_finite() => {
            bail!("`{key}` must be a finite number, got {number}")
        }
        _ => Ok(()),
    }
}

//! What resolving a recipe looks up by name.

use super::{Ablation, Recipe};
use anyhow::Result;
use detr::Parts;
use detr_data::DatasetConfig;
use toml::Table;

/// The parts, recipes and ablations that a recipe may name. `Lab` implements it.
pub(crate) trait Catalog {
    /// Returns the registries of the model's parts.
    fn get_parts(&self) -> &Parts;

    /// Returns the config of the recipe's data set.
    fn get_dataset_config(&self, recipe: &Recipe) -> Result<Box<dyn DatasetConfig>>;

    /// Returns whether `name` is a built-in recipe, as opposed to a file.
    fn is_built_in_recipe(&self, name: &str) -> bool;

    /// Returns the TOML tree of the built-in recipe or file `name`, without that of its `base`.
    fn find_recipe(&self, name: &str) -> Result<Table>;

    /// Returns the ablation `name`, or an error that lists the known ones.
    fn find_ablation(&self, name: &str) -> Result<&Ablation>;

    /// Validates the parts of `recipe` outside its model, and fills in their default settings.
    fn complete_training_parts(&self, recipe: &mut Recipe) -> Result<()>;
}

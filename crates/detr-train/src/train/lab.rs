//! The registries of everything that a recipe or a command can name.

use super::run_directory::RECIPE_FILE;
use crate::optim::{self, Optimizer};
use crate::recipe::{Ablation, Catalog, Draft, Edit, OptimizerConfig, Recipe, migrate_format};
use anyhow::{Context, Result, ensure};
use detr::Parts;
use detr_core::{Registry, deserialize_table, format_truncated_list};
use detr_data::{DatasetConfig, Splits, Transform, files};
use detr_loss::LossTerm;
use detr_matcher::Matcher;
use serde::de::DeserializeOwned;
use std::path::Path;
use toml::Table;

/// Expands to the name and the text of each of these files in `recipes/`.
macro_rules! include_recipes {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../recipes/", $name, ".toml")))),*] };
}

/// The registries of parts, recipes, ablations and studies. The default holds the built-in ones.
#[doc(alias = "Registry")]
pub struct Lab {
    /// The model's parts, for a recipe's `model`.
    pub parts: Parts,
    /// The matchers, for a recipe's `matcher`.
    pub matchers: Registry<dyn Matcher>,
    /// The loss terms, for the tables under a recipe's `loss`.
    pub loss_terms: Registry<dyn LossTerm>,
    /// The data sets, for a recipe's `data`.
    pub datasets: Registry<dyn DatasetConfig>,
    /// The augmentations, for the entries of a recipe's `train.augment`.
    pub transforms: Registry<dyn Transform>,
    /// The optimisers, for a recipe's `optimizer.kind`.
    pub optimizers: Registry<dyn Optimizer>,
    pub(crate) recipes: Vec<(String, Table)>,
    pub(crate) ablations: Vec<(String, Ablation)>,
    /// Each study as the TOML tree that a study file would hold.
    pub(crate) studies: Vec<(String, Table)>,
}

impl Default for Lab {
    fn default() -> Self {
        let recipes = include_recipes!(
            "shapes",
            "shapes-study",
            "shapes-small",
            "shapes-panoptic",
            "paper",
            "paper-short",
            "fast",
            "finetune",
            "frozen-backbone",
            "r50",
            "r50-dc5",
            "r101",
            "r101-dc5",
            "conditional-detr",
            "dab-detr",
            "deformable-detr",
            "dino",
            "rf-detr",
            "instance",
            "panoptic"
        );
        Self {
            parts: Parts::default(),
            matchers: detr_matcher::registry(),
            loss_terms: detr_loss::registry(),
            datasets: detr_data::create_dataset_registry(),
            transforms: detr_data::create_transform_registry(),
            optimizers: optim::create_registry(),
            recipes: recipes
                .map(|(name, text)| {
                    (name.into(), text.parse().expect("built-in recipes are tested"))
                })
                .into(),
            ablations: parse_built_in_entries(include_str!("../../recipes/ablations.toml")),
            studies: parse_built_in_entries(include_str!("../../recipes/studies.toml")),
        }
    }
}

impl Lab {
    /// Registers the ablation `name` for `--ablation`. Each of `settings` is `KEY=VALUE`, as for `--set`.
    pub fn add_ablation(&mut self, name: &str, description: &str, settings: &[&str]) -> Result<()> {
        let mut edit = Edit::default();
        for setting in settings {
            setting.parse::<Edit>()?.apply(&mut edit.0);
        }
        self.ablations.retain(|(registered, _)| registered != name);
        self.ablations.push((
            name.into(),
            Ablation { description: description.into(), paper_change: None, edit },
        ));
        Ok(())
    }

    /// Resolves the built-in recipe or file `name`, after `ablations` and then the `KEY=VALUE` `settings`.
    /// The result's `ablations` omit any that has no effect, or that a setting overrides.
    #[doc(alias = "resolve_recipe")]
    pub fn recipe(&self, name: &str, ablations: &[&str], settings: &[&str]) -> Result<Recipe> {
        let mut draft = Draft::load(self, name)?;
        draft.add_ablations(self, ablations)?;
        for setting in settings {
            draft.add_edit(self, setting.parse()?)?;
        }
        Ok(draft.resolve_with_ablations(self, |draft| draft.resolve(self))?.recipe)
    }

    /// Resolves the `text` of a run's recipe after `edits`. Settings that it predates get their defaults.
    pub(crate) fn parse_run_recipe(&self, text: &str, edits: &[Edit]) -> Result<Recipe> {
        let mut tree = migrate_format(text.parse()?);
        edits.iter().for_each(|edit| edit.apply(&mut tree));
        Recipe::resolve(tree, self)
    }

    /// Like [`Lab::parse_run_recipe`], for the recipe file in a run's `directory`.
    pub(crate) fn read_run_recipe(&self, directory: &Path, edits: &[Edit]) -> Result<Recipe> {
        let path = directory.join(RECIPE_FILE);
        self.parse_run_recipe(&files::read_text(&path)?, edits)
            .with_context(|| path.display().to_string())
    }

    /// Reads the annotations of all splits of the recipe's data set.
    pub fn open_data(&self, recipe: &Recipe) -> Result<Splits> {
        Ok(self.get_dataset_config(recipe)?.open(recipe.task)?)
    }

    fn complete_optimizer(&self, config: &mut OptimizerConfig) -> Result<()> {
        let mut part = config.to_part();
        self.optimizers.fill_defaults(&mut part).with_context(|| {
            format!(
                "`optimizer`, whose shared keys are {}",
                OptimizerConfig::SHARED_KEYS.join(", ")
            )
        })?;
        self.optimizers.parse_config(&part)?.check_settings()?;
        config.settings = part.settings;
        Ok(())
    }
}

impl Catalog for Lab {
    fn get_parts(&self) -> &Parts {
        &self.parts
    }

    fn get_dataset_config(&self, recipe: &Recipe) -> Result<Box<dyn DatasetConfig>> {
        Ok(self.datasets.parse_config(&recipe.data)?)
    }

    fn is_built_in_recipe(&self, name: &str) -> bool {
        find_entry(&self.recipes, name).is_some()
    }

    fn find_recipe(&self, name: &str) -> Result<Table> {
        find_entry_or_file(&self.recipes, "recipe", name)
    }

    fn find_ablation(&self, name: &str) -> Result<&Ablation> {
        find_entry(&self.ablations, name).with_context(|| {
            let known = format_names(&self.ablations);
            format!("unknown ablation `{name}`; expected one of: {known}")
        })
    }

    fn complete_training_parts(&self, recipe: &mut Recipe) -> Result<()> {
        recipe.loss.fill_defaults(&self.loss_terms)?;
        ensure!(
            recipe.loss.trains_boxes(&self.loss_terms)?,
            "every box loss has weight 0, so nothing would train the boxes; keep `loss.l1` or `loss.giou`"
        );
        self.matchers.fill_defaults(&mut recipe.matcher)?;
        self.datasets.fill_defaults(&mut recipe.data)?;
        recipe.train.augment.fill_defaults(&self.transforms).context("`train.augment`")?;
        self.complete_optimizer(&mut recipe.optimizer)
    }
}

/// Deserialises the entry `name`, or else the TOML file at that path. `noun` names an entry in errors.
pub(crate) fn find_entry_or_file<T: DeserializeOwned>(
    entries: &[(String, Table)],
    noun: &str,
    name: &str,
) -> Result<T> {
    if let Some(entry) = find_entry(entries, name) {
        return Ok(deserialize_table(entry.clone())?);
    }
    ensure!(
        Path::new(name).is_file(),
        "unknown {noun} `{name}`; expected a file or one of: {}",
        format_names(entries)
    );
    let text = files::read_text(name.as_ref())?;
    ensure!(!text.trim().is_empty(), "the {noun} {name} is empty");
    let parse_file = || anyhow::Ok(deserialize_table(text.parse()?)?);
    parse_file().with_context(|| format!("in the {noun} {name}"))
}

fn find_entry<'a, T>(entries: &'a [(String, T)], name: &str) -> Option<&'a T> {
    entries.iter().find(|(registered, _)| registered == name).map(|(_, entry)| entry)
}

fn format_names<T>(entries: &[(String, T)]) -> String {
    format_truncated_list(entries.iter().map(|(name, _)| name), usize::MAX)
}

/// Parses a built-in file that has one table for each entry.
fn parse_built_in_entries<T: DeserializeOwned>(text: &str) -> Vec<(String, T)> {
    let tables = text.parse::<Table>().expect("built-in files are tested").into_iter();
    tables
        .map(|(name, table)| (name, table.try_into().expect("built-in entries are tested")))
        .collect()
}

//! Arguments that several commands share.

use super::context::Context;
use crate::recipe::{Draft, Edit};
use crate::train::checkpoint::NEW_RUN_HINT;
use anyhow::{Result, ensure};
use clap::Args;
use detr_core::deserialize_table;
use detr_data::{DIRECTORY_KIND, Resize};
use toml::Value;

/// The arguments that define a recipe, in increasing precedence: recipe, ablations, flags, `--set`.
#[derive(Args, Default, PartialEq)]
pub struct RecipeArgs {
    /// A data set's directory or annotation file
    #[arg(long, value_name = "PATH")]
    pub data: Option<String>,
    /// The directory of its images, if that is not found automatically
    #[arg(long, value_name = "DIR", requires = "data")]
    pub images: Option<String>,
    /// A recipe's name or file [default: shapes; with --data, finetune; with an ablation too and no --weights, paper]
    #[arg(long, value_name = "NAME|FILE")]
    pub recipe: Option<String>,
    /// A named edit to the recipe; may be repeated
    #[arg(long, value_name = "NAME")]
    pub ablation: Vec<String>,
    /// A pretrained model to start from: a Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH")]
    pub weights: Option<String>,
    /// The number of epochs
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    pub epochs: Option<u32>,
    /// The number of optimiser steps
    #[arg(long, value_name = "N")]
    pub steps: Option<u32>,
    /// The number of images in one forward pass on one rank
    #[arg(long, value_name = "N")]
    pub batch_size: Option<u32>,
    /// The short side to which images are resized; the maximum long side scales with it
    #[arg(long, value_name = "SHORT_SIDE")]
    pub image_size: Option<u32>,
    /// The data augmentation preset
    #[arg(long, value_parser = ["paper", "flip", "none"])]
    pub augment: Option<String>,
    /// The seed of the initial weights, the sample order, augmentation and dropout
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    pub seed: Option<i64>,
    /// Any key of the recipe, such as model.decoder.queries=50; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl RecipeArgs {
    /// Returns the recipe draft of a single run.
    pub fn to_draft(&self, context: &Context) -> Result<Draft> {
        let default_recipe = self.choose_default_recipe("shapes", !self.ablation.is_empty())?;
        self.to_draft_with_default(context, default_recipe)
    }

    /// Returns the name of the recipe to use without `--recipe`.
    pub fn choose_default_recipe<'a>(
        &self,
        default_without_data: &'a str,
        is_ablated: bool,
    ) -> Result<&'a str> {
        let settings = self.parse_settings()?;
        let is_set = |key| settings.iter().any(|edit| edit.has_key(key));
        let has_weights = self.weights.is_some() || is_set("train.weights");
        Ok(match self.data {
            None => default_without_data,
            // An ablation must not start implicitly from weights that were trained with the missing part.
            Some(_) if (is_ablated || is_set("ablations")) && !has_weights => "paper",
            Some(_) => "finetune",
        })
    }

    /// Returns the edits that `--resume` allows, or an error if any other option is given.
    pub fn to_resume_edits(&self) -> Result<Vec<Edit>> {
        let Self { data, images, set, .. } = self;
        let allowed = Self {
            data: data.clone(),
            images: images.clone(),
            set: set.clone(),
            ..Self::default()
        };
        let is_allowed = |setting: &String| {
            setting.split('=').next().map(str::trim) == Some("train.gradient_checkpointing")
        };
        ensure!(
            *self == allowed && set.iter().all(is_allowed),
            "`--resume` keeps the run's own settings, and takes only `--data`, `--images` and `--set train.gradient_checkpointing`; to change another, {NEW_RUN_HINT}"
        );
        Ok(self.list_data_edits().chain(self.parse_settings()?).collect())
    }

    fn list_data_edits(&self) -> impl Iterator<Item = Edit> {
        let kind = self.data.as_ref().map(|_| DIRECTORY_KIND);
        let values = [
            ("data.kind", kind),
            ("data.path", self.data.as_deref()),
            ("data.images", self.images.as_deref()),
        ];
        values.into_iter().filter_map(|(key, value)| Some(Edit::set(key, value?)))
    }

    fn parse_settings(&self) -> Result<Vec<Edit>> {
        self.set.iter().map(|setting| setting.parse()).collect()
    }

    /// Returns the draft of `--recipe`, or else of `default_recipe`, with all edits.
    pub fn to_draft_with_default(&self, context: &Context, default_recipe: &str) -> Result<Draft> {
        let lab = context.lab;
        let mut draft = Draft::load(lab, self.recipe.as_deref().unwrap_or(default_recipe))?;
        if self.recipe.is_none() && self.data.is_none() && self.weights.is_some() {
            // The user specified no model other than that of the weights.
            draft.set_default("train.fit", vec!["model"]);
        }
        draft.add_ablations(lab, &self.ablation)?;
        let resize: Resize = deserialize_table(
            draft.to_tree().get("pictures").and_then(Value::as_table).cloned().unwrap_or_default(),
        )?;
        let resize = self
            .image_size
            .map(|side| resize.with_short_side(side as usize).check())
            .transpose()?;
        let flags: [(_, Option<Value>); 8] = [
            ("train.bf16", context.global_args.get_bf16_request().map(Value::from)),
            ("train.weights", self.weights.clone().map(Value::from)),
            ("train.epochs", self.epochs.map(Value::from)),
            ("train.steps", self.steps.map(Value::from)),
            ("train.batch_size", self.batch_size.map(Value::from)),
            ("train.augment", self.augment.clone().map(Value::from)),
            ("pictures", resize.map(Value::try_from).transpose()?),
            ("seed", self.seed.map(Value::from)),
        ];
        let flags = flags.into_iter().filter_map(|(key, value)| Some(Edit::set(key, value?)));
        for edit in self.list_data_edits().chain(flags).chain(self.parse_settings()?) {
            draft.add_edit(lab, edit)?;
        }
        Ok(draft)
    }
}

/// Parses a score or an IoU.
pub fn parse_fraction(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("expected a number from 0 to 1")
}

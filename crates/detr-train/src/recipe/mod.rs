//! Recipes: the complete configuration of a training run. An ablation is an edit to a recipe.

mod ablations;
mod catalog;
mod draft;
mod edit;
mod fit;
mod freeze;
mod optimizer;
mod resolve;
mod schedule;

pub(crate) use ablations::{DroppedAblation, ResolvedRecipe};
pub(crate) use catalog::Catalog;
pub(crate) use draft::Draft;
pub(crate) use edit::Ablation;
pub use edit::Edit;
pub use fit::Fit;
pub(crate) use fit::FitInputs;
pub(crate) use optimizer::DEFAULT_OPTIMIZER;
pub use optimizer::OptimizerConfig;
pub(crate) use resolve::migrate_format;
pub use schedule::Schedule;

use anyhow::Result;
use detr::{Blueprint, ModelConfig, Thresholds};
use detr_core::{Category, Part};
use detr_data::{AugmentConfig, DIRECTORY_KIND, HoldOut, Resize, Task};
use detr_loss::LossConfig;
use serde::{Deserialize, Serialize};

/// The version of recipe files. Format 1 has no `eval.hold_out`, and its `ablations` are only a record.
const FORMAT: u32 = 2;
/// The maximum number of detections per image in COCO's evaluation (`maxDets`).
pub(crate) const COCO_DETECTION_CAP: usize = 100;

/// Returns the smallest multiple of COCO's cap that covers `max_object_count` objects in an image.
pub(crate) fn compute_detection_cap(max_object_count: usize) -> usize {
    max_object_count.max(1).next_multiple_of(COCO_DETECTION_CAP)
}

/// The configuration of a run, with every default filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// The version of the file format.
    pub format: u32,
    /// The name in console output and reports.
    pub name: String,
    /// A one-line description.
    pub description: String,
    /// The recipe that a file inherits from; always `none` once resolved.
    pub base: String,
    /// In a file, the ablations to apply after its keys. Once resolved, those that are in effect.
    pub ablations: Vec<String>,
    /// Detection, instance segmentation or panoptic segmentation.
    pub task: Task,
    /// The seed of the initial weights, the sample order, augmentation and dropout.
    pub seed: u64,
    /// The data set.
    pub data: Part,
    /// The `[pictures]` table: the size to which input images are resized.
    #[serde(rename = "pictures")]
    pub image_size: Resize,
    /// The model architecture.
    pub model: ModelConfig,
    /// The matcher, which assigns queries to target objects.
    pub matcher: Part,
    /// The loss terms and their weights.
    pub loss: LossConfig,
    /// The optimiser and its learning rates.
    pub optimizer: OptimizerConfig,
    /// The learning-rate schedule.
    pub schedule: Schedule,
    /// The run length, batching and initial weights.
    pub train: TrainConfig,
    /// Evaluation during the run.
    pub eval: EvalConfig,
}

/// The `[train]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainConfig {
    /// The run length in epochs. Exactly one of `epochs` and `steps` is set.
    pub epochs: Option<usize>,
    /// The run length in optimiser steps.
    pub steps: Option<usize>,
    /// The number of images in a micro-batch: one forward pass on one rank.
    pub batch_size: usize,
    /// The number of micro-batches per rank whose gradients are averaged for one step.
    #[serde(rename = "accumulate")]
    pub accumulation_count: usize,
    /// The number of ranks that the global batch size is computed for. If unset, it is the number
    /// that the run starts with. The global batch size is kept when the run resumes on another number.
    #[serde(rename = "ranks")]
    pub world_size: Option<usize>,
    /// Whether training steps use bf16 mixed precision, where the hardware supports it.
    pub bf16: bool,
    /// Whether to recompute each block's activations in the backward pass, to save memory.
    pub gradient_checkpointing: bool,
    /// Whether the feature maps of a frozen backbone are cached, which changes no result. If unset,
    /// they are on a CPU, with the augmentation `none` or `flip` and without tiles.
    pub feature_cache: Option<bool>,
    /// The maximum size of that cache on disk, in GiB.
    #[serde(rename = "feature_cache_gib")]
    pub max_feature_cache_gib: f64,
    /// The decay of an exponential moving average (EMA) of the weights, which is then evaluated and
    /// saved instead of them; 0 disables it.
    #[serde(rename = "average")]
    pub ema_decay: f64,
    /// The data augmentation: a preset or a list of transforms.
    pub augment: AugmentConfig,
    /// Limits the training set to this many images, those with the lowest ids.
    #[serde(rename = "images")]
    pub max_image_count: Option<usize>,
    /// The pretrained model to start from: a Hub id, a run directory or a file.
    pub weights: Option<String>,
    /// Whether the pretrained class head keeps its rows for classes with the same name.
    pub keep_classes: bool,
    /// Whether only the mask head trains. If unset, that is so when `weights` is exactly the
    /// detector that the recipe and the data's classes need.
    pub freeze_detector: Option<bool>,
    /// The settings that are derived from the data and `weights` when the run starts.
    pub fit: Vec<Fit>,
}

/// The `[eval]` table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EvalConfig {
    /// The number of epochs between evaluations. The last step is always evaluated.
    #[serde(rename = "every")]
    pub epoch_interval: usize,
    /// Whether to evaluate on the training set instead, to test that a model can overfit.
    pub on_training_set: bool,
    /// The maximum number of detections per image and class. If unset, it is the smallest multiple
    /// of 100 that covers every image's objects.
    #[serde(rename = "most_detections")]
    pub max_detections: Option<usize>,
    /// How validation images are chosen if the data has no `val` split.
    pub hold_out: HoldOut,
    /// Whether each evaluation logs the stability of the matching on a sample of training images.
    /// It has no effect on the weights.
    pub matching_diagnostics: bool,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            format: FORMAT,
            name: String::new(),
            description: String::new(),
            base: "none".into(),
            ablations: Vec::new(),
            task: Task::Boxes,
            seed: 42,
            data: Part::new(DIRECTORY_KIND),
            image_size: Resize::default(),
            model: ModelConfig::default(),
            matcher: Part::new("hungarian"),
            loss: LossConfig::default(),
            optimizer: OptimizerConfig::default(),
            schedule: Schedule::default(),
            train: TrainConfig::default(),
            eval: EvalConfig::default(),
        }
    }
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            epochs: None,
            steps: None,
            batch_size: 2,
            accumulation_count: 1,
            world_size: None,
            bf16: false,
            gradient_checkpointing: false,
            feature_cache: None,
            max_feature_cache_gib: 20.0,
            ema_decay: 0.0,
            augment: AugmentConfig::default(),
            max_image_count: None,
            weights: None,
            keep_classes: true,
            freeze_detector: None,
            fit: Vec::new(),
        }
    }
}

impl Default for EvalConfig {
    fn default() -> Self {
        Self {
            epoch_interval: 1,
            on_training_set: false,
            max_detections: None,
            hold_out: HoldOut::default(),
            matching_diagnostics: true,
        }
    }
}

impl TrainConfig {
    /// Returns the number of micro-batches in one step, over all of `train.ranks`.
    pub(crate) fn count_micro_batches(&self) -> usize {
        self.accumulation_count * self.world_size.unwrap_or(1)
    }
}

impl Recipe {
    /// Returns the description of the model that the recipe trains for `categories`.
    pub fn to_blueprint(&self, categories: &[Category]) -> Blueprint {
        Blueprint {
            model: self.model.clone(),
            task: self.task,
            resize: self.image_size,
            categories: categories.into(),
            thresholds: Thresholds::default(),
            hold_out: self.eval.hold_out,
        }
    }

    /// Returns the number of optimiser steps in a run on `image_count` training images.
    pub fn count_steps(&self, image_count: usize) -> usize {
        let TrainConfig { steps, epochs, .. } = self.train;
        steps.unwrap_or(epochs.unwrap_or(1).saturating_mul(self.count_steps_per_epoch(image_count)))
    }

    /// Returns at least 1. An incomplete last batch is dropped, as with PyTorch's `drop_last`.
    pub(crate) fn count_steps_per_epoch(&self, image_count: usize) -> usize {
        (image_count / (self.train.batch_size * self.train.count_micro_batches())).max(1)
    }

    /// Returns the name followed by the ablations, such as `paper + no-encoder`.
    pub fn format_title(&self) -> String {
        [std::slice::from_ref(&self.name), &self.ablations].concat().join(" + ")
    }

    /// Returns the text of a recipe file that reproduces the run.
    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(self)?)
    }
}

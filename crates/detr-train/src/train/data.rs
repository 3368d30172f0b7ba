//! The training and validation splits of a run.

use crate::process::console::{Console, format_count};
use crate::recipe::{COCO_DETECTION_CAP, Recipe};
use crate::train::image_keys::{ImageKeys, exclude_images};
use crate::train::lab::Lab;
use anyhow::{Context, Result, ensure};
use detr_data::{DatasetStats, Split, Splits};

#[derive(Clone)]
pub struct RunData {
    pub training: Split,
    pub validation: Split,
}

impl RunData {
    /// Selects the images of `splits` that `recipe` trains and evaluates on.
    pub fn select(splits: &Splits, recipe: &Recipe) -> Result<Self> {
        let (mut training, validation) = if recipe.eval.on_training_set {
            (splits.get_full_training_split()?, None)
        } else {
            splits
                .partition(recipe.eval.hold_out)
                .map(|(training, validation)| (training, Some(validation)))?
        };
        if let Some(count) =
            recipe.train.max_image_count.filter(|&count| count < training.dataset.len())
        {
            training = training
                .select_subset(format!("the first of {}", training.name), (0..count).collect());
        }
        Ok(Self { validation: validation.unwrap_or_else(|| training.clone()), training })
    }

    /// Reads the annotations, and verifies the image files, so that errors precede the first step.
    pub fn open(lab: &Lab, recipe: &Recipe) -> Result<Self> {
        let data = Self::select(&lab.open_data(recipe)?, recipe)?;
        for split in [&data.training, &data.validation] {
            ensure!(!split.dataset.is_empty(), "the split `{}` has no images", split.name);
            split.dataset.verify()?;
        }
        Ok(data)
    }

    /// Removes from the validation split the images that the initial weights were trained on.
    pub fn exclude_inherited(&mut self, recipe: &Recipe, inherited: &ImageKeys) -> Result<()> {
        if !recipe.eval.on_training_set {
            self.validation = exclude_images(&self.validation, inherited);
        }
        ensure!(
            !self.validation.dataset.is_empty(),
            "the starting weights were trained on every validation image; add a `val` split of other images, or use `--set eval.on_training_set=true`"
        );
        Ok(())
    }

    /// Returns an error if a validation image needs too many tiles of `model.tile`.
    pub fn check_tiles(&self, recipe: &Recipe) -> Result<()> {
        let dataset = &self.validation.dataset;
        (0..dataset.len()).filter(|_| recipe.model.tile_size > 0).try_for_each(|index| {
            let record = dataset.record(index);
            detr::check_tile_count(record.size, recipe.model.tile_size)
                .with_context(|| record.name.clone())
        })
    }

    /// Logs the statistics of the training set, and what is dropped from it or cannot be detected.
    /// Returns an error if it has nothing to train on.
    pub fn check_and_log_stats(&self, lab: &Lab, recipe: &Recipe, console: Console) -> Result<()> {
        let Self { training, validation } = self;
        let stats = DatasetStats::compute(&*training.dataset);
        let max_object_count = stats.max_objects_per_image;
        console.log_message(format!(
            "training on {}: {} images, {} objects, {} classes",
            training.name,
            format_count(stats.image_count),
            format_count(stats.object_count),
            training.dataset.categories().len()
        ));
        console.log_message(format!(
            "evaluating on {}: {} images",
            validation.name,
            format_count(validation.dataset.len())
        ));
        training.dataset.warnings().iter().for_each(|warning| console.log_message(warning));
        ensure!(max_object_count > 0, "the training images have no object to learn from");
        if stats.crowd_count + stats.dropped_count + stats.clamped_count > 0 {
            console.log_message(format!(
                "{} objects are crowds or difficult, {} boxes have no area and are dropped, {} are clamped to their image",
                stats.crowd_count, stats.dropped_count, stats.clamped_count
            ));
        }
        let unsegmented_count = stats.unsegmented_count;
        if recipe.model.masks.is_some() && unsegmented_count > 0 {
            ensure!(
                unsegmented_count + stats.dropped_count + stats.crowd_count < stats.object_count,
                "no object has a `segmentation`, so masks cannot be trained"
            );
            console.log_message(format!(
                "{unsegmented_count} objects have no segmentation, and train only their class and box"
            ));
        }
        let Some(query_count) = lab.parts.decoders.parse_config(&recipe.model.decoder)?.queries()
        else {
            return Ok(());
        };
        if max_object_count > COCO_DETECTION_CAP {
            console.log_message(format!(
                "a training image has up to {max_object_count} objects: `model.decoder.queries` is {query_count}, and `model.top` is {}",
                recipe.model.top_k
            ));
        }
        if query_count < max_object_count {
            let (mut matchable_count, mut object_count) = (0, 0);
            for index in 0..training.dataset.len() {
                let count = training.dataset.record(index).count_training_objects();
                matchable_count += count.min(query_count);
                object_count += count;
            }
            console.log_message(format!(
                "an image has up to {max_object_count} objects, so {query_count} queries can recall at most {:.1}%; `--set model.decoder.queries=N` raises that",
                100.0 * matchable_count as f64 / object_count as f64
            ));
        }
        Ok(())
    }
}

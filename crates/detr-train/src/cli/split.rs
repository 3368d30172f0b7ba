//! The labelled images that a command evaluates on.

use super::context::Context;
use crate::recipe::{Catalog, Recipe};
use crate::train::checkpoint::Checkpoint;
use crate::train::data::RunData;
use crate::train::image_keys::exclude_images;
use crate::train::lab::Lab;
use crate::train::manifest::{Manifest, read_trained_images};
use crate::train::run_directory::find_run_directory;
use anyhow::{Result, bail, ensure};
use detr_data::{DatasetConfig, DirectoryConfig, HoldOut, Split, Splits, Task};
use std::path::{Path, PathBuf};

/// The arguments that choose labelled images.
#[derive(clap::Args)]
pub struct SplitArgs {
    /// A data set's directory or annotation file; or a run directory, for the data that it trained on
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The directory of its images, if that is not found automatically
    #[arg(long, value_name = "DIR", requires = "data")]
    pub images: Option<PathBuf>,
    /// The split [default: val, or the annotation file that was given]
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
}

impl SplitArgs {
    /// Opens the split. `weights` is the source of the model, if any, and `hold_out` its method.
    /// Without `--data`, the data is that of their run. Unless the user names the split or its
    /// annotation file, it excludes the images that they were trained on.
    pub fn open(
        &self,
        context: &Context,
        task: Task,
        weights: Option<&str>,
        hold_out: HoldOut,
    ) -> Result<Split> {
        let (lab, path) = (context.lab, self.data.as_deref().or(weights.map(Path::new)));
        let run_recipe = path
            .and_then(find_run_directory)
            .map(|directory| lab.read_run_recipe(directory, &[]))
            .transpose()?;
        let (splits, is_one_file) = match (&run_recipe, &self.data) {
            (Some(recipe), _) => {
                // A panoptic run's images and labels are not those of its data's other tasks.
                let task = if recipe.task == Task::Panoptic { recipe.task } else { task };
                (lab.get_dataset_config(recipe)?.open(task)?, false)
            }
            (None, Some(path)) => {
                let config = DirectoryConfig { path: path.clone(), images: self.images.clone() };
                (config.open(task)?, path.is_file() && !config.is_yolo_description())
            }
            (None, None) => bail!("give the labelled images with `--data`"),
        };
        let requested = (is_one_file && splits.0.len() == 1).then(|| splits.0[0].clone());
        let requested =
            self.split.as_ref().map(|name| splits.find_split(name)).transpose()?.or(requested);
        let trained_images =
            weights.map(|source| read_trained_images(lab, source)).transpose()?.unwrap_or_default();
        if let Some(split) = requested {
            let count = split.dataset.len() - exclude_images(&split, &trained_images).dataset.len();
            if count > 0 {
                context.console.log_message(format!(
                    "the weights were trained on {count} of the requested images"
                ));
            }
            return Ok(split);
        }
        if let Some(directory) = weights.map(Path::new).and_then(find_run_directory) {
            self.check_format_1_hold_out(lab, directory, &splits)?;
        }
        let validation = match (run_recipe, splits.find_split("val")) {
            (Some(recipe), _) => splits.partition(recipe.eval.hold_out)?.1,
            (None, Ok(validation)) => validation,
            (None, Err(_)) => splits.partition(hold_out)?.1,
        };
        let split = exclude_images(&validation, &trained_images);
        ensure!(
            validation.dataset.is_empty() || !split.dataset.is_empty(),
            "the weights were trained on every image of {}; give other `--data`, or evaluate on training images with `--split NAME`",
            validation.name
        );
        Ok(split)
    }

    /// A format-1 run has no manifest, so its hold-out is known only while its data keeps its size.
    fn check_format_1_hold_out(&self, lab: &Lab, directory: &Path, splits: &Splits) -> Result<()> {
        let is_same_data = |recipe: &Recipe| {
            let config = lab.get_dataset_config(recipe).ok();
            let run_path = config.and_then(|config| config.get_root_path()?.canonicalize().ok());
            self.data.as_ref().is_none_or(|path| path.canonicalize().ok() == run_path)
        };
        let has_train_and_val =
            splits.find_split("train").is_ok() && splits.find_split("val").is_ok();
        if has_train_and_val || Manifest::read(directory)?.is_some() {
            return Ok(());
        }
        if let Some(recipe) = lab.read_run_recipe(directory, &[]).ok().filter(is_same_data)
            && let Some(Checkpoint { header, .. }) = Checkpoint::read(directory)?
        {
            ensure!(
                RunData::select(splits, &recipe)?.training.dataset.len() == header.image_count,
                "images were added or removed since the format-1 run in {}, so its hold-out is lost; give other `--data`, or evaluate on training images with `--split NAME`",
                directory.display()
            );
        }
        Ok(())
    }
}

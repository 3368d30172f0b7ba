//! The inputs of `compare`, and the images on which all of them can be evaluated.

use crate::cli::context::Context;
use crate::cli::split::SplitArgs;
use crate::report::comparison::Candidate;
use crate::report::metrics::METRICS_FILE;
use crate::train::image_keys::digest_record;
use crate::train::run_directory::{RECIPE_FILE, find_run_directory};
use anyhow::{Context as _, Result, bail, ensure};
use detr::Predictor;
use detr_data::coco::{Results, read_results};
use detr_data::{HoldOut, Split, Task, files};
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// One positional argument, loaded.
pub struct Input {
    pub candidate: Candidate,
    pub predictions: Predictions,
}

/// The origin of an input's predictions.
pub enum Predictions {
    File(Results),
    Model(Box<Predictor>),
}

impl Input {
    /// Loads `source` as a result file or as weights. `short_side` overrides their image size.
    pub fn load(source: &str, short_side: Option<u32>, context: &Context) -> Result<Self> {
        let path = Path::new(source);
        let predictions = match is_result_file(path) {
            true => Predictions::File(read_results(path)?),
            false => Predictions::Model(Box::new(context.load_predictor(source, short_side)?)),
        };
        let run_directory = find_run_directory(path);
        let candidate = Candidate {
            source: source.into(),
            recipe: run_directory.map(|directory| read_recipe(directory, context)).transpose()?,
            run_directory: (run_directory.map(Path::to_owned))
                .filter(|directory| directory.join(METRICS_FILE).is_file()),
        };
        Ok(Self { candidate, predictions })
    }

    fn get_task(&self) -> Task {
        match &self.predictions {
            Predictions::File(results) => results.get_task(),
            Predictions::Model(predictor) => predictor.blueprint().task,
        }
    }
}

/// Returns whether `path` is named `*.json`, or is a file that starts like JSON.
fn is_result_file(path: &Path) -> bool {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return !path.is_dir();
    }
    // A safetensors file starts with a 64-bit length, which may begin with any byte but ends in zeros.
    let mut header = Vec::new();
    let is_read = path.is_file()
        && File::open(path).and_then(|file| file.take(8).read_to_end(&mut header)).is_ok();
    is_read && !header.contains(&0) && matches!(header.trim_ascii_start(), [b'[' | b'{', ..])
}

/// Returns the recipe of a run with today's defaults filled in, so that a key which an older run
/// omits is no difference. One with a loss or an optimiser that this build lacks is read as it is.
fn read_recipe(run_directory: &Path, context: &Context) -> Result<toml::Table> {
    let path = run_directory.join(RECIPE_FILE);
    let text = match context.lab.read_run_recipe(run_directory, &[]) {
        Ok(recipe) => recipe.to_toml()?,
        Err(_) => files::read_text(&path)?,
    };
    text.parse().with_context(|| path.display().to_string())
}

/// Returns the task whose annotations are read: the panoptic one only if it is that of all `inputs`.
pub fn choose_task(inputs: &[Input]) -> Result<Task> {
    let is_panoptic = |input: &&Input| input.get_task() == Task::Panoptic;
    let Some(other) = inputs.iter().find(|input| !is_panoptic(input)) else {
        return Ok(Task::Panoptic);
    };
    let is_file = |input: &&Input| matches!(input.predictions, Predictions::File(_));
    if let Some(file) = inputs.iter().filter(is_file).find(is_panoptic) {
        bail!(
            "{} has only panoptic segments and {} has none, so they share no metric",
            file.candidate.source,
            other.candidate.source
        );
    }
    let has_masks = inputs.iter().any(|input| input.get_task() == Task::Instances);
    Ok(if has_masks { Task::Instances } else { Task::Boxes })
}

/// Opens the split that `eval` would use for each model of `inputs`, and returns the images that
/// all of those have with the same labels. Without `--data`, only runs name a split.
pub fn open_common_split(
    inputs: &[Input],
    args: &SplitArgs,
    task: Task,
    context: &Context,
) -> Result<Split> {
    let mut splits = inputs.iter().filter_map(|Input { candidate, predictions }| {
        let Predictions::Model(predictor) = predictions else { return None };
        let (source, hold_out) = (candidate.source.as_str(), predictor.blueprint().hold_out);
        let has_data = args.data.is_some() || candidate.recipe.is_some();
        has_data.then(|| (source, args.open(context, task, Some(source), hold_out)))
    });
    let Some((first_source, first_split)) = splits.next() else {
        return args.open(context, task, None, HoldOut::default());
    };
    let first_split = first_split?;
    let digest_images = |split: &Split| -> Vec<_> {
        let digest_image = |index| digest_record(&split.dataset.record(index), true);
        (0..split.dataset.len()).map(digest_image).collect()
    };
    let first_digests = digest_images(&first_split);
    let (mut indices, mut max_count) = (Vec::from_iter(0..first_digests.len()), first_digests.len());
    for (source, split) in splits {
        let digests = digest_images(&split?);
        max_count = max_count.max(digests.len());
        let digests: HashSet<_> = digests.into_iter().collect();
        indices.retain(|&index| digests.contains(&first_digests[index]));
        ensure!(
            !indices.is_empty() || max_count == 0,
            "{first_source} and {source} have no labelled image in common to be evaluated on; choose the images with `--data` and `--split`"
        );
    }
    if indices.len() == max_count {
        return Ok(first_split);
    }
    context.console.log_message(format!(
        "the inputs have different validation images; only the {} of up to {max_count} that all of them have are compared",
        indices.len()
    ));
    Ok(first_split.select_subset(format!("{}, the images in common", first_split.name), indices))
}

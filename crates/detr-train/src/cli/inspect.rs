//! The `inspect` command.

use super::context::Context;
use super::options::RecipeArgs;
use crate::process::console::{format_count, format_table};
use crate::recipe::{Catalog, FitInputs, ResolvedRecipe};
use crate::report::draw;
use crate::train::data::RunData;
use crate::train::memory::{check_parameter_memory, read_memory_limit};
use crate::train::prepare::resolve_inputs;
use crate::train::run_directory::{create_directory, slugify};
use crate::train::size::ModelSize;
use anyhow::{Result, ensure};
use detr::{Blueprint, RELEASED_WEIGHTS, Weights};
use detr_core::{Category, format_truncated_list};
use detr_data::{DatasetStats, ObjectDistribution, Split, Splits};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// Print the resolved recipe instead, with every key that --set takes
    #[arg(long)]
    toml: bool,
    /// Save a grid of labelled samples of each split in this directory
    #[arg(long = "out", value_name = "DIR", conflicts_with = "toml")]
    output_directory: Option<PathBuf>,
}

#[derive(Serialize)]
struct Inspection<'a> {
    recipe: &'a str,
    ablations: &'a [String],
    #[serde(skip)]
    title: String,
    #[serde(flatten)]
    size: ModelSize,
    splits: BTreeMap<String, SplitStats>,
    /// The data set's classes; empty without data.
    classes: &'a [Category],
    /// Annotations that are dropped or suspicious, and errors that would stop a run.
    #[serde(rename = "remarks")]
    warnings: Vec<String>,
    /// The paths of the grids of samples.
    #[serde(rename = "sheets")]
    sample_paths: Vec<String>,
}

#[derive(Serialize)]
struct SplitStats {
    #[serde(flatten)]
    stats: DatasetStats,
    #[serde(flatten)]
    breakdown: ObjectDistribution,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let &Context { lab, console, .. } = context;
    let mut draft = args.recipe.to_draft(context)?;
    let requested = resolve_inputs(lab, &mut draft)?;
    let has_data = lab
        .get_dataset_config(&requested)?
        .get_root_path()
        .is_none_or(|path| !path.as_os_str().is_empty());
    ensure!(
        has_data || args.output_directory.is_none(),
        "`--out` draws samples, so it needs `--data`"
    );
    let splits = if has_data { lab.open_data(&requested)? } else { Splits(Vec::new()) };
    let pretrained = requested.train.weights.as_deref().map(load_blueprint).transpose()?;
    // Data that cannot be trained on is still counted.
    let data = RunData::select(&splits, &requested).ok();
    let inputs =
        FitInputs::new(data.as_ref().map(|data| &*data.training.dataset), pretrained.as_ref());
    let ResolvedRecipe { recipe, dropped_ablations } = draft.fit(lab, &inputs)?;
    if args.toml {
        let text = recipe.to_toml()?;
        return console.print_result(&recipe, || text);
    }
    for ablation in dropped_ablations {
        console.log_message(format!("the ablation {ablation}, so a run's name would omit it"));
    }
    let first_dataset = splits.0.first().map(|split| &*split.dataset);
    let classes = first_dataset.map(|dataset| dataset.categories());
    let default_classes = pretrained.unwrap_or_else(Blueprint::coco).categories;
    let model_classes = classes.unwrap_or(&default_classes);
    check_parameter_memory(lab, &recipe, model_classes, read_memory_limit())?;
    let mut inspection = Inspection {
        recipe: &recipe.name,
        ablations: &recipe.ablations,
        title: recipe.format_title(),
        size: ModelSize::measure(lab, &recipe, model_classes)?,
        splits: BTreeMap::new(),
        classes: classes.unwrap_or_default(),
        warnings: first_dataset.map_or(Vec::new(), |dataset| dataset.warnings().into()),
        sample_paths: Vec::new(),
    };
    args.output_directory.as_deref().map(create_directory).transpose()?;
    for Split { name, dataset } in &splits.0 {
        let split_stats = SplitStats {
            stats: DatasetStats::compute(&**dataset),
            breakdown: ObjectDistribution::compute(&**dataset),
        };
        let suspicious_images =
            format_truncated_list(&split_stats.breakdown.flagged_image_names, 5);
        if !suspicious_images.is_empty() {
            inspection.warnings.push(format!(
                "{name} has dropped, clamped or repeated boxes in {suspicious_images}"
            ));
        }
        match (dataset.verify(), &args.output_directory) {
            (Err(error), _) => inspection.warnings.push(format!("{name} cannot be used: {error}")),
            (Ok(()), Some(directory)) => {
                let samples = draw::boxes::draw_samples(&**dataset)?;
                let path = draw::save_unique_png(
                    &samples,
                    directory,
                    &format!("samples-{}", slugify(name)),
                )?;
                inspection.sample_paths.push(path.display().to_string());
            }
            (Ok(()), None) => {}
        }
        inspection.splits.insert(name.clone(), split_stats);
    }
    console.print_result(&inspection, || inspection.format_model() + &inspection.format_data())
}

/// Returns the model description of the weights `source`. The default weights need no download.
fn load_blueprint(source: &str) -> Result<Blueprint> {
    Ok(if source == RELEASED_WEIGHTS {
        Blueprint::coco()
    } else {
        Weights::load(source)?.blueprint
    })
}

impl Inspection<'_> {
    fn format_model(&self) -> String {
        let Self { title, size, .. } = self;
        let format_row = |name: &str, parameter_count, gflops: f64, is_partial| {
            let qualifier = if is_partial { "at least " } else { "" };
            vec![name.into(), format_count(parameter_count), format!("{qualifier}{gflops:.3}")]
        };
        let rows = size
            .parts
            .iter()
            .map(|part| format_row(part.name, part.parameter_count, part.gflops, part.is_partial));
        let total = format_row("total", size.parameter_count, size.gflops, size.is_partial);
        let table = format_table(&["part", "trainable parameters", "GFLOPs"], rows.chain([total]));
        let [width, height] = size.image_size;
        let mut text = format!("recipe {title}, on an image of {width}x{height}\n{table}");
        if size.is_partial {
            text += "\nthe GFLOP count is partial: it omits what a plug-in computes outside detr-nn's ops";
        }
        text
    }

    fn format_data(&self) -> String {
        let Self { splits, classes, warnings, sample_paths, .. } = self;
        if splits.is_empty() {
            return String::new();
        }
        let create_row = |name: &str, count: &dyn Fn(&SplitStats) -> usize| {
            [name.to_owned()]
                .into_iter()
                .chain(splits.values().map(count).map(format_count))
                .collect()
        };
        let create_header = |first_column| {
            [first_column].into_iter().chain(splits.keys().map(String::as_str)).collect::<Vec<_>>()
        };
        let counts = [
            create_row("images", &|split| split.stats.image_count),
            create_row("images without objects", &|split| split.breakdown.empty_image_count),
            create_row("objects", &|split| split.stats.object_count),
            create_row("small", &|split| split.breakdown.counts_by_size[0]),
            create_row("medium", &|split| split.breakdown.counts_by_size[1]),
            create_row("large", &|split| split.breakdown.counts_by_size[2]),
            create_row("crowds or difficult", &|split| split.stats.crowd_count),
            create_row("dropped", &|split| split.stats.dropped_count),
            create_row("clamped", &|split| split.stats.clamped_count),
            create_row("repeated", &|split| split.breakdown.duplicate_count),
            create_row("maximum per image", &|split| split.stats.max_objects_per_image),
        ];
        let by_class = classes.iter().enumerate().map(|(index, class)| {
            create_row(&class.name, &|split| split.breakdown.counts_by_class[index])
        });
        let lines: String = warnings
            .iter()
            .cloned()
            .chain(sample_paths.iter().map(|path| format!("samples are drawn in {path}")))
            .map(|line| format!("\n{line}"))
            .collect();
        format!(
            "\n\n{}\n\n{}\n{lines}",
            format_table(&create_header("split"), counts),
            format_table(&create_header("class"), by_class)
        )
    }
}

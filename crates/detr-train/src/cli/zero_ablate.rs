//! The `zero-ablate` command.

use super::context::Context;
use super::eval::fit_predictor;
use super::output_directory::acquire_output_directory;
use super::split::SplitArgs;
use crate::eval::scores::Scores;
use crate::eval::{Evaluator, RESULT_FILES, choose_detection_cap, map_images};
use crate::report::zero_ablation::{BASELINE_NAME, REPORT_FILES, ZeroAblationReport};
use crate::train::run_directory::{create_directory, slugify};
use anyhow::{Context as _, Result, ensure};
use detr::{Prediction, Predictor, RELEASED_WEIGHTS, ZeroAblation, format_all_layers_pattern};
use detr_core::Detection;
use detr_data::Task;
use detr_nn::AblationSite;
use std::iter::once;
use std::path::PathBuf;

/// The subdirectory of `--out` that `--save-detections` writes.
const DETECTIONS_DIRECTORY: &str = "detections";

/// The detections of one row, indexed by image, then by decoder layer.
type RowDetections = Vec<Vec<Vec<Detection>>>;

#[derive(clap::Args)]
pub struct Args {
    /// A row of the table: a site as in `eval --zero-ablate`, or several with commas between them
    /// [default: each branch of each layer, and each branch in all layers]
    #[arg(value_name = "SITE")]
    rows: Vec<String>,
    #[command(flatten)]
    split: SplitArgs,
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH", default_value = RELEASED_WEIGHTS)]
    weights: String,
    /// Add a row for each attention head of each layer
    #[arg(long)]
    heads: bool,
    /// Also evaluate each decoder layer of each row, for the JSON output
    #[arg(long)]
    per_layer: bool,
    /// The short side to which images are resized [default: the model's own]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    /// Also run a larger image in tiles with this side in pixels; 0 disables tiling [default: the model's own]
    #[arg(long, value_name = "SIDE")]
    tile: Option<usize>,
    /// Also save each row's detections in COCO's result format, for `eval --predictions` and `compare`
    #[arg(long)]
    save_detections: bool,
    /// The output directory [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let file_names = [&REPORT_FILES[..], &[DETECTIONS_DIRECTORY]].concat();
    let (output_directory, _lock) =
        acquire_output_directory(args.output_directory.as_deref(), "zero-ablate", &file_names)?;
    let mut predictor = context.load_predictor(&args.weights, args.image_size)?;
    let (names, ablations) = list_rows(&args, &predictor.list_ablation_sites()?)?;

    let (console, blueprint) = (context.console, predictor.blueprint());
    let split =
        args.split.open(context, blueprint.task, Some(&args.weights), blueprint.hold_out)?;
    let dataset = &*split.dataset;
    console.log_message(format!(
        "evaluating {} ablations on {}: {} images, {}",
        ablations.len() - 1,
        split.name,
        dataset.len(),
        context.describe_hardware()
    ));
    dataset.warnings().iter().for_each(|warning| console.log_message(warning));
    dataset.verify()?;
    let max_detections = choose_detection_cap(None, dataset, console);
    let evaluator = Evaluator {
        per_layer: args.per_layer,
        ..Evaluator::new(dataset, Task::Boxes, max_detections, console)
    };
    fit_predictor(&mut predictor, &evaluator)?;
    predictor.tile_size = args.tile.unwrap_or(predictor.tile_size);
    // Every box is evaluated, and no mask is computed.
    predictor.threshold = 0.0;
    (predictor.mask_threshold, predictor.panoptic_threshold) = (f32::INFINITY, f32::INFINITY);
    let detections = predict_rows(&predictor, &ablations, &evaluator)?;

    let mut report = ZeroAblationReport::new(&args.weights, &split);
    for (index, (name, detections)) in names.into_iter().zip(detections).enumerate() {
        let row_directory = args.save_detections.then(|| {
            let slug = slugify(&name.replace('*', "all"));
            output_directory.join(DETECTIONS_DIRECTORY).join(format!("{index}-{slug}"))
        });
        row_directory.as_deref().map(create_directory).transpose()?;
        let evaluator = Evaluator { output_directory: row_directory.as_deref(), ..evaluator };
        let scores = evaluator.evaluate_detections(&predictor, detections)?;
        let scores = Scores { zero_ablated: ablations[index].list_site_names(), ..scores };
        report.add_row(
            name,
            scores,
            row_directory.map(|directory| directory.join(RESULT_FILES[0][0])),
        );
    }
    report.write(&output_directory)?;
    console.log_message(format!("saved in {}", output_directory.display()));
    console.print_result(&report, || format!("\n{}", report.format_table()))
}

/// Returns the name and the ablation of each row. The first is the intact model.
fn list_rows(args: &Args, sites: &[AblationSite]) -> Result<(Vec<String>, Vec<ZeroAblation>)> {
    ensure!(!sites.is_empty(), "the model's encoder and decoder declare no ablation sites");
    let (branches, heads): (Vec<&AblationSite>, Vec<_>) =
        sites.iter().partition(|site| site.head.is_none());
    let mut requested = args.rows.clone();
    if requested.is_empty() {
        requested.extend(branches.iter().map(|site| format_all_layers_pattern(site.branch)));
        requested.extend(branches.iter().map(ToString::to_string));
    }
    if args.heads {
        ensure!(
            !heads.is_empty(),
            "`--heads` cannot apply: the model's attention declares no heads"
        );
        requested.extend(heads.iter().map(ToString::to_string));
    }
    let (mut names, mut ablations) = (vec![BASELINE_NAME.into()], vec![ZeroAblation::default()]);
    for name in requested {
        if !names.contains(&name) {
            ablations.push(ZeroAblation::parse(&Vec::from_iter(name.split(',')), sites)?);
            names.push(name);
        }
    }
    Ok((names, ablations))
}

/// Returns the detections under each of `ablations`, from one backbone pass on each image.
fn predict_rows(
    predictor: &Predictor,
    ablations: &[ZeroAblation],
    &Evaluator { dataset, per_layer, console, .. }: &Evaluator,
) -> Result<Vec<RowDetections>> {
    let select_layers = |Prediction { detections, intermediate_layers, .. }| {
        intermediate_layers.into_iter().filter(|_| per_layer).chain(once(detections)).collect()
    };
    let predict_image = |index| -> Result<Vec<_>> {
        let predictions = predictor.sweep_zero_ablations(&dataset.load_image(index)?, ablations);
        let predictions = predictions.with_context(|| dataset.record(index).name.clone())?;
        Ok(predictions.into_iter().map(select_layers).collect())
    };
    let mut rows = vec![RowDetections::new(); ablations.len()];
    for image_rows in map_images(dataset.len(), predictor, console, predict_image) {
        rows.iter_mut().zip(image_rows?).for_each(|(row, layers)| row.push(layers));
    }
    Ok(rows)
}

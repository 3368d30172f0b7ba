//! The `eval` command.

use super::context::Context;
use super::options::parse_fraction;
use super::output_directory::OutputDirectoryLock;
use super::split::SplitArgs;
use crate::eval::scores::Scores;
use crate::eval::{Evaluation, Evaluator, RESULT_FILES, choose_detection_cap};
use crate::recipe::COCO_DETECTION_CAP;
use crate::report::metrics::METRICS_FILE;
use crate::report::plot::{self, Line};
use crate::report::{EvaluationReport, REPORT_FILE};
use crate::train::run_directory::SCORES_FILE;
use anyhow::{Result, ensure};
use detr::Predictor;
use detr_data::coco::read_results;
use detr_data::score::ApScores;
use detr_data::{DatasetStats, Task, files};
use std::path::{Path, PathBuf};

const LAYER_PLOT_FILE: &str = "per-layer.svg";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    split: SplitArgs,
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH", required_unless_present = "predictions")]
    weights: Option<String>,
    /// A file in one of COCO's result formats, instead of weights
    #[arg(long, value_name = "FILE", conflicts_with_all = ["weights", "per_layer", "nms", "image_size", "mask_threshold"])]
    predictions: Option<PathBuf>,
    /// The score above which a query gets a panoptic segment [default: the model's own, or 0.85].
    /// Boxes get their precision, recall, F1 and error types at it; AP does not depend on it
    #[arg(long, value_name = "T", value_parser = parse_fraction)]
    threshold: Option<f32>,
    /// Also evaluate each decoder layer, as in the paper's Figure 4
    #[arg(long)]
    per_layer: bool,
    /// Also evaluate after class-wise non-maximum suppression at this IoU
    #[arg(long, value_name = "IOU", value_parser = parse_fraction)]
    nms: Option<f32>,
    /// Set a branch's output to zero: encoder.N.attention, encoder.N.ffn, decoder.N.self_attention,
    /// decoder.N.cross_attention or decoder.N.ffn. N is a layer from 0, or *; the suffix .head.H
    /// selects one head; may be repeated
    #[arg(long = "zero-ablate", value_name = "SITE", conflicts_with = "predictions")]
    zero_ablated_sites: Vec<String>,
    /// The short side to which images are resized [default: the model's own]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    /// Also run a larger image in tiles with this side in pixels; 0 disables tiling [default: the model's own]
    #[arg(long, value_name = "SIDE", conflicts_with = "predictions")]
    tile: Option<usize>,
    /// Detections below this score get no mask [default: 0.05]
    #[arg(long, value_name = "T", value_parser = parse_fraction)]
    mask_threshold: Option<f32>,
    /// The maximum number of detections per image and class [default: 100, or more if an image has more objects]
    #[arg(long = "most-detections", value_name = "N", value_parser = clap::value_parser!(u32).range(11..))]
    max_detections: Option<u32>,
    /// Save a report, the scores, the detections in COCO's result formats, and the plot of --per-layer
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let (console, output_directory) = (context.console, args.output_directory.as_deref());
    let file_names = [
        &[SCORES_FILE, REPORT_FILE, LAYER_PLOT_FILE, "panoptic.json", "panoptic"],
        RESULT_FILES.as_flattened(),
    ]
    .concat();
    let _lock = output_directory
        .map(|directory| OutputDirectoryLock::acquire(directory, &file_names))
        .transpose()?;
    let results = args.predictions.as_deref().map(read_results).transpose()?;
    let predictor = args
        .weights
        .as_ref()
        .map(|source| context.load_predictor(source, args.image_size))
        .transpose()?;
    let task = predictor
        .as_ref()
        .map(|predictor| predictor.blueprint().task)
        .or(results.as_ref().map(|results| results.get_task()));
    let task = task.unwrap_or(Task::Boxes);
    ensure!(
        args.threshold.is_none() || predictor.is_some() || task != Task::Panoptic,
        "`--threshold` cannot apply to panoptic `--predictions`, whose segments have no scores"
    );

    let hold_out =
        predictor.as_ref().map(|predictor| predictor.blueprint().hold_out).unwrap_or_default();
    let split = args.split.open(context, task, args.weights.as_deref(), hold_out)?;
    let dataset = &*split.dataset;
    console.log_message(format!(
        "evaluating on {}: {} images, {}",
        split.name,
        dataset.len(),
        context.describe_hardware()
    ));
    dataset.warnings().iter().for_each(|warning| console.log_message(warning));
    let max_detections =
        choose_detection_cap(args.max_detections.map(|cap| cap as usize), dataset, console);
    let evaluator = Evaluator {
        per_layer: args.per_layer,
        nms_iou_threshold: args.nms,
        output_directory,
        analyses_errors: output_directory.is_some() || args.threshold.is_some(),
        ..Evaluator::new(dataset, task, max_detections, console)
    };
    let mut zero_ablated = Vec::new();
    let evaluation = match (predictor, results) {
        (Some(mut predictor), _) => {
            dataset.verify()?;
            configure_predictor(&mut predictor, &args, &evaluator)?;
            zero_ablated = predictor.get_zero_ablation().list_site_names();
            if !zero_ablated.is_empty() {
                console.log_message(format!("set to zero: {}", zero_ablated.join(", ")));
            }
            evaluator.run_model(&mut predictor)?
        }
        (None, results) => {
            results.map(|results| evaluator.run_results(results)).transpose()?.unwrap_or_default()
        }
    };
    let at_threshold = args
        .threshold
        .map(|threshold| evaluator.compute_operating_point(&evaluation, threshold))
        .transpose()?;
    let Evaluation { mut scores, error_analysis, .. } = evaluation;
    (scores.at_threshold, scores.zero_ablated) = (at_threshold.flatten(), zero_ablated);
    if let Some(output_directory) = output_directory {
        files::write(&output_directory.join(SCORES_FILE), serde_json::to_string_pretty(&scores)?)?;
        let source = args.weights.as_deref().map(Path::new).or(args.predictions.as_deref());
        let mut title = source.map_or(String::new(), |source| source.display().to_string());
        if !args.zero_ablated_sites.is_empty() {
            title += &format!(", with {} set to zero", args.zero_ablated_sites.join(", "));
        }
        let run = source.filter(|source| source.join(METRICS_FILE).is_file());
        EvaluationReport {
            title,
            split: &split,
            scores: &scores,
            error_analysis: error_analysis.as_ref(),
            run_directory: run,
        }
        .write(output_directory)?;
        if args.per_layer {
            files::write(
                &output_directory.join(LAYER_PLOT_FILE),
                plot_layer_scores(&scores.layers)?,
            )?;
        }
        console.log_message(format!("saved in {}", output_directory.display()));
    }
    console.print_result(&scores, || format!("\n{}", scores.format_tables()))
}

/// Applies the options in `args` to `predictor`, and logs where it does not fit the data.
fn configure_predictor(
    predictor: &mut Predictor,
    args: &Args,
    evaluator: &Evaluator,
) -> Result<()> {
    predictor.mask_threshold = args.mask_threshold.unwrap_or(predictor.mask_threshold);
    predictor.tile_size = args.tile.unwrap_or(predictor.tile_size);
    predictor.panoptic_threshold = args.threshold.unwrap_or(predictor.panoptic_threshold);
    predictor
        .set_zero_ablation(&Vec::from_iter(args.zero_ablated_sites.iter().map(String::as_str)))?;
    fit_predictor(predictor, evaluator)
}

/// Raises the number of detections of `predictor` if the data needs it, and logs the classes that it lacks.
pub(super) fn fit_predictor(predictor: &mut Predictor, evaluator: &Evaluator) -> Result<()> {
    let (console, max_detections) = (evaluator.console, evaluator.max_detections);
    let (_, missing_classes) = evaluator.map_classes(predictor)?;
    if !missing_classes.is_empty() {
        console.log_message(format!(
            "the model lacks these classes, which score zero: {missing_classes}"
        ));
    }
    // A `model.top` below COCO's cap is a deliberate limit.
    let max_object_count =
        DatasetStats::compute(evaluator.dataset).max_objects_per_image.min(max_detections);
    if (COCO_DETECTION_CAP..max_object_count).contains(&predictor.top_k) {
        console.log_message(format!(
            "`model.top` is raised from {} to {max_detections}",
            predictor.top_k
        ));
        predictor.top_k = max_detections;
    }
    Ok(())
}

/// Plots AP and AP50 against the decoder layer, as in the paper's Figure 4, and returns the SVG.
fn plot_layer_scores(layers: &[Scores]) -> Result<String> {
    type MetricGetter = fn(&ApScores) -> Option<f64>;
    let mut lines = Vec::new();
    for (name, get_metric) in
        [("AP", (|scores| scores.ap) as MetricGetter), ("AP50", |scores| scores.ap50)]
    {
        let create_line = |name: String, get_scores: fn(&Scores) -> Option<&ApScores>| {
            let points = (1..).zip(layers).filter_map(|(layer_number, layer)| {
                Some((f64::from(layer_number), 100.0 * get_metric(get_scores(layer)?)?))
            });
            Line { name, points: points.collect() }
        };
        lines.push(create_line(name.into(), |layer| {
            layer.bbox_without_nms.as_ref().or(layer.bbox.as_ref())
        }));
        lines.push(create_line(format!("{name} with NMS"), |layer| {
            layer.bbox_without_nms.as_ref().and(layer.bbox.as_ref())
        }));
    }
    lines.retain(|line| !line.points.is_empty());
    plot::plot_lines(&lines, "decoder layer", "points")
}

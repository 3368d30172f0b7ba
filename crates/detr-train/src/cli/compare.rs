//! The `compare` command.

mod input;

use super::context::Context;
use super::eval::fit_predictor;
use super::output_directory::OutputDirectoryLock;
use super::split::SplitArgs;
use crate::eval::{Evaluation, Evaluator, choose_detection_cap};
use crate::report::REPORT_FILE;
use crate::report::comparison::{
    Candidate, ComparisonReport, MAX_CANDIDATE_COUNT, MetricDifferences, get_letter,
};
use anyhow::{Context as _, Result, ensure};
use detr_data::files;
use detr_data::score::bootstrap::Bootstrap;
use input::{Input, Predictions, choose_task, open_common_split};
use std::path::PathBuf;

const COMPARISON_FILE: &str = "comparison.json";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    split: SplitArgs,
    /// The baseline: a file in one of COCO's result formats, a Hub id, a run directory or a weight file
    #[arg(value_name = "A")]
    baseline: String,
    /// One or more of the same, each of which is compared with A
    #[arg(value_name = "B", required = true)]
    others: Vec<String>,
    /// The number of bootstrap resamples of the images
    #[arg(long = "resamples", value_name = "N", default_value_t = Bootstrap::default().resample_count)]
    resample_count: usize,
    /// The confidence level of the intervals, as a fraction
    #[arg(long, value_name = "LEVEL", default_value_t = Bootstrap::default().confidence)]
    confidence: f64,
    /// The seed of the resamples
    #[arg(long, value_name = "N", default_value_t = Bootstrap::default().seed)]
    seed: u64,
    /// The short side to which images are resized for all weights [default: each model's own]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    /// The maximum number of detections per image and class [default: 100, or more if an image has more objects]
    #[arg(long = "most-detections", value_name = "N", value_parser = clap::value_parser!(u32).range(11..))]
    max_detections: Option<u32>,
    /// Save the comparison as JSON, and as an HTML page with the error types and the runs' curves
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let Args { resample_count, confidence, seed, .. } = args;
    let (bootstrap, console) = (Bootstrap { resample_count, confidence, seed }, context.console);
    bootstrap.check_settings()?;
    let sources: Vec<_> = [&args.baseline].into_iter().chain(&args.others).collect();
    ensure!(
        sources.len() <= MAX_CANDIDATE_COUNT,
        "`compare` takes at most {MAX_CANDIDATE_COUNT} inputs, got {}",
        sources.len()
    );
    let output_directory = args.output_directory.as_deref();
    let _lock = output_directory
        .map(|directory| OutputDirectoryLock::acquire(directory, &[COMPARISON_FILE, REPORT_FILE]))
        .transpose()?;
    let inputs = sources.into_iter().map(|source| Input::load(source, args.image_size, context));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    let has_model = inputs.iter().any(|input| matches!(input.predictions, Predictions::Model(_)));
    ensure!(
        has_model || args.image_size.is_none(),
        "`--image-size` applies to weights, but every input is a result file"
    );

    let task = choose_task(&inputs)?;
    let split = open_common_split(&inputs, &args.split, task, context)?;
    let dataset = &*split.dataset;
    ensure!(!dataset.is_empty(), "the split {} has no images to compare on", split.name);
    console.log_message(format!(
        "comparing on {}: {} images, {}",
        split.name,
        dataset.len(),
        context.describe_hardware()
    ));
    dataset.warnings().iter().for_each(|warning| console.log_message(warning));
    let requested_cap = args.max_detections.map(|cap| cap as usize);
    let max_detections = choose_detection_cap(requested_cap, dataset, console);
    let evaluator = Evaluator::new(dataset, task, max_detections, console);
    // Inference may take hours, so every model is checked against the data before it starts.
    for (index, Input { candidate, predictions }) in inputs.iter_mut().enumerate() {
        console.log_message(format!("{}: {}", get_letter(index), candidate.source));
        if let Predictions::Model(predictor) = predictions {
            fit_predictor(predictor, &evaluator).with_context(|| candidate.source.clone())?;
        }
    }
    if has_model {
        dataset.verify()?;
    }
    let (candidates, differences) = compare_inputs(inputs, &evaluator, bootstrap)?;
    let report =
        ComparisonReport { split: &split, bootstrap, max_detections, candidates, differences };
    let json = report.to_json();
    if let Some(directory) = output_directory {
        files::write(&directory.join(COMPARISON_FILE), serde_json::to_string_pretty(&json)?)?;
        files::write(&directory.join(REPORT_FILE), report.render_html()?)?;
        console.log_message(format!("saved in {}", directory.display()));
    }
    console.print_result(&json, || format!("\n{}", report.format_tables()))
}

/// Evaluates `inputs`, and compares each with the first. Returns them with one difference for each other input.
fn compare_inputs(
    inputs: Vec<Input>,
    evaluator: &Evaluator,
    bootstrap: Bootstrap,
) -> Result<(Vec<Candidate>, Vec<MetricDifferences>)> {
    // Result files come first, because their errors are found in seconds.
    let mut inputs: Vec<_> = inputs.into_iter().enumerate().collect();
    inputs.sort_by_key(|(_, input)| matches!(input.predictions, Predictions::Model(_)));
    let mut evaluations = Vec::new();
    for (index, Input { candidate, predictions }) in inputs {
        let evaluation = match predictions {
            Predictions::File(results) => evaluator.run_results(results)?,
            Predictions::Model(mut predictor) => {
                evaluator.run_model(&mut predictor).with_context(|| candidate.source.clone())?
            }
        };
        evaluations.push((index, candidate, evaluation));
    }
    evaluations.sort_by_key(|&(index, ..)| index);
    let (_, baseline, a) = &evaluations[0];
    let compare = |(_, candidate, b): &(_, Candidate, _)| {
        compare_evaluations(a, b, evaluator, bootstrap).with_context(|| {
            format!("could not compare {} with {}", baseline.source, candidate.source)
        })
    };
    let differences = evaluations[1..].iter().map(compare).collect::<Result<_>>()?;
    Ok((evaluations.into_iter().map(|(_, candidate, _)| candidate).collect(), differences))
}

/// Compares the boxes, the masks and the panoptic segments, each if both `a` and `b` have them.
fn compare_evaluations(
    a: &Evaluation,
    b: &Evaluation,
    &Evaluator { dataset, max_detections, .. }: &Evaluator,
    bootstrap: Bootstrap,
) -> Result<MetricDifferences> {
    fn pair<'a, T>(a: &'a Option<Vec<T>>, b: &'a Option<Vec<T>>) -> Option<[&'a [T]; 2]> {
        Some([a.as_deref()?, b.as_deref()?])
    }
    let bbox = pair(&a.boxes, &b.boxes)
        .map(|boxes| bootstrap.compare_boxes(dataset, boxes, max_detections));
    let segm = pair(&a.masks, &b.masks)
        .map(|masks| bootstrap.compare_masks(dataset, masks, max_detections));
    let panoptic = pair(&a.panoptic, &b.panoptic)
        .map(|images| bootstrap.compare_panoptic(dataset.categories(), images));
    ensure!(
        bbox.is_some() || segm.is_some() || panoptic.is_some(),
        "they share no metric; both must have boxes, masks or panoptic segments"
    );
    Ok(MetricDifferences {
        bbox: bbox.transpose()?,
        segm: segm.transpose()?,
        panoptic: panoptic.transpose()?,
    })
}

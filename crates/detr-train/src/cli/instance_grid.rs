//! The `instance-grid` command: the out-of-distribution test of the paper's Figure 12.

mod grid;
mod object;

use super::context::Context;
use super::options::parse_fraction;
use super::output_directory::acquire_output_directory;
use super::split::SplitArgs;
use crate::eval::map_images;
use crate::process::console::{escape_formula, format_csv, format_percentage, format_table};
use crate::report::draw::prediction::draw_prediction;
use crate::report::draw::save_unique_png;
use crate::report::plot::{Line, plot_bands};
use crate::train::run_directory::slugify;
use anyhow::{Result, ensure};
use detr::{Predictor, RELEASED_WEIGHTS};
use detr_core::{Corners, Seed};
use detr_data::{Task, files};
use grid::{CELL_COUNT, Grid, count_missed_instances};
use object::ObjectCrop;
use serde::Serialize;
use statrs::statistics::Statistics;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const OUTPUT_FILES: [&str; 3] = ["instance-grid.svg", "instance-grid.csv", "instance-grid.json"];

#[derive(clap::Args)]
pub struct Args {
    /// An image of the object; or take one of each --class from --data
    #[arg(value_name = "IMAGE", required_unless_present = "data", conflicts_with_all = ["data", "split"])]
    image: Option<PathBuf>,
    /// The object's box in IMAGE, in pixels [default: the whole image]
    #[arg(long = "box", value_name = "X,Y,WIDTH,HEIGHT", value_parser = parse_box, requires = "image", conflicts_with = "data")]
    bbox: Option<Corners>,
    /// The object's class; with --data, it may be repeated [default: that of the top detection on the object in IMAGE]
    #[arg(long = "class", value_name = "NAME", required_unless_present = "image")]
    class_names: Vec<String>,
    #[command(flatten)]
    split: SplitArgs,
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH", default_value = RELEASED_WEIGHTS)]
    weights: String,
    /// The numbers of copies, each from 1 to 100
    #[arg(long = "counts", value_name = "N,...", value_delimiter = ',', default_value = "1,5,10,20,30,40,50,60,70,80,90,100",
        value_parser = clap::value_parser!(u16).range(1..=CELL_COUNT as i64))]
    instance_counts: Vec<u16>,
    /// The number of random placements of each count
    #[arg(long = "trials", value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=1000))]
    trial_count: u16,
    /// The seed of the placements
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Ignore detections below this score [default: the model's own, or 0.5]
    #[arg(long, value_name = "T", value_parser = parse_fraction)]
    threshold: Option<f32>,
    /// The side of the grid's image, which the model receives without resizing [default: the model's short side]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    /// The output directory [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
}

#[derive(Serialize)]
struct GridReport {
    threshold: f32,
    objects: Vec<ObjectResult>,
}

#[derive(Serialize)]
struct ObjectResult {
    label: String,
    /// The image that the object was cropped from.
    file: String,
    /// The crop, as `[x, y, width, height]` in pixels.
    bbox: [f32; 4],
    counts: Vec<CountResult>,
}

#[derive(Serialize)]
struct CountResult {
    instance_count: usize,
    /// The mean over the trials.
    missed_fraction: f64,
    /// The sample standard deviation of the missed fraction; `None` for one trial.
    standard_deviation: Option<f64>,
    missed_fraction_by_trial: Vec<f64>,
}

fn parse_box(text: &str) -> Result<Corners, &'static str> {
    let values = text
        .split(',')
        .map(|value| value.trim().parse().ok().filter(|value: &f32| value.is_finite()));
    (values.collect::<Option<Vec<_>>>().and_then(|values| values.try_into().ok()))
        .map(Corners::from_xywh)
        .filter(Corners::has_area)
        .ok_or("expected X,Y,WIDTH,HEIGHT in pixels, with a positive width and height")
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let (output_directory, _lock) =
        acquire_output_directory(args.output_directory.as_deref(), "instance-grid", &OUTPUT_FILES)?;
    let mut predictor = context.load_predictor(&args.weights, args.image_size)?;
    let threshold = args.threshold.unwrap_or(predictor.threshold);
    (predictor.threshold, predictor.tile_size) = (0.0, 0);
    (predictor.mask_threshold, predictor.panoptic_threshold) = (f32::INFINITY, f32::INFINITY);
    let objects = load_objects(&args, &predictor, context)?;
    predictor.threshold = threshold;

    let evaluate = |object| evaluate_object(object, &args, &predictor, &output_directory, context);
    let report =
        GridReport { threshold, objects: objects.iter().map(evaluate).collect::<Result<_>>()? };
    let header = ["label", "instance_count", "missed_percent", "standard_deviation"];
    let csv = format_csv(&header, report.format_rows(escape_formula))?;
    let contents = [report.plot_missed_fractions()?, csv, serde_json::to_string_pretty(&report)?];
    for (name, contents) in OUTPUT_FILES.iter().zip(contents) {
        files::write(&output_directory.join(name), contents)?;
    }
    context.console.log_message(format!("saved in {}", output_directory.display()));
    let header = ["class", "instances", "missed, %", "standard deviation"];
    context.console.print_result(&report, || {
        format!("\n{}", format_table(&header, report.format_rows(str::to_owned)))
    })
}

fn load_objects(args: &Args, predictor: &Predictor, context: &Context) -> Result<Vec<ObjectCrop>> {
    if let Some(path) = &args.image {
        let names = &args.class_names;
        ensure!(names.len() <= 1, "an IMAGE takes one `--class`, got {}", names.len());
        return Ok(vec![ObjectCrop::from_file(
            path,
            args.bbox,
            names.first().map(String::as_str),
            predictor,
        )?]);
    }
    let split = args.split.open(context, Task::Boxes, None, predictor.blueprint().hold_out)?;
    args.class_names.iter().map(|name| ObjectCrop::from_split(&split, name, predictor)).collect()
}

/// Runs every trial of every count, and saves the annotated image of each count's first trial.
fn evaluate_object(
    object: &ObjectCrop,
    args: &Args,
    predictor: &Predictor,
    output_directory: &Path,
    context: &Context,
) -> Result<ObjectResult> {
    let grid = Grid::new(&object.image, predictor.resize.short_side)?;
    let label = &predictor.blueprint().categories[object.class].name;
    let instance_counts =
        BTreeSet::from_iter(args.instance_counts.iter().copied().map(usize::from));
    let (instance_counts, trial_count) =
        (Vec::from_iter(instance_counts), usize::from(args.trial_count));
    context.console.log_message(format!(
        "tiling the {label} of {}; detections count from a score of {}, {}",
        object.file,
        predictor.threshold,
        context.describe_hardware()
    ));
    let run_trial = |index: usize| -> Result<f64> {
        let (instance_count, trial_index) =
            (instance_counts[index / trial_count], index % trial_count);
        let (image, targets) =
            grid.render_image(instance_count, Seed(args.seed).fold_in(trial_index as u64));
        let prediction = predictor.predict(&image)?;
        if trial_index == 0 {
            let stem = format!("{}-{instance_count}", slugify(label));
            save_unique_png(
                &draw_prediction(image, &prediction, predictor),
                output_directory,
                &stem,
            )?;
        }
        Ok(count_missed_instances(&targets, object.class, &prediction.detections) as f64
            / instance_count as f64)
    };
    let fractions =
        map_images(instance_counts.len() * trial_count, predictor, context.console, run_trial);
    let fractions = fractions.into_iter().collect::<Result<Vec<_>>>()?;
    let summarise = |(&instance_count, fractions): (&usize, &[f64])| CountResult {
        instance_count,
        missed_fraction: fractions.mean(),
        standard_deviation: (trial_count > 1).then(|| fractions.std_dev()),
        missed_fraction_by_trial: fractions.into(),
    };
    Ok(ObjectResult {
        label: label.clone(),
        file: object.file.clone(),
        bbox: object.bbox.to_xywh(),
        counts: instance_counts.iter().zip(fractions.chunks(trial_count)).map(summarise).collect(),
    })
}

impl GridReport {
    /// Returns a row for each object and count: the label, the count, and the mean and the standard
    /// deviation of the missed percentage.
    fn format_rows(&self, format_label: fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
        self.objects.iter().flat_map(move |object| {
            object.counts.iter().map(move |count| {
                vec![
                    format_label(&object.label),
                    count.instance_count.to_string(),
                    format_percentage(Some(count.missed_fraction)),
                    format_percentage(count.standard_deviation),
                ]
            })
        })
    }

    /// Plots each object's mean, in a band of one standard deviation, and returns the SVG.
    fn plot_missed_fractions(&self) -> Result<String> {
        let to_point =
            |count: &CountResult| (count.instance_count as f64, 100.0 * count.missed_fraction);
        let to_band_point = |count: &CountResult| {
            let ((x, mean), deviation) = (to_point(count), 100.0 * count.standard_deviation?);
            Some((x, [mean - deviation, mean + deviation].map(|bound| bound.clamp(0.0, 100.0))))
        };
        let build_series = |ObjectResult { label, counts, .. }: &ObjectResult| {
            let line = Line { name: label.clone(), points: counts.iter().map(to_point).collect() };
            (line, counts.iter().filter_map(to_band_point).collect())
        };
        let (lines, bands): (Vec<_>, Vec<_>) = self.objects.iter().map(build_series).unzip();
        plot_bands(&lines, &bands, "instances in the image", "missed instances, %")
    }
}

//! The `predict` command.

use super::context::Context;
use super::options::parse_fraction;
use crate::eval::map_images;
use crate::process::console::format_table;
use crate::report::draw;
use crate::train::run_directory::create_directory;
use anyhow::{Context as _, Result, ensure};
use detr::{Predictor, RELEASED_WEIGHTS, RawOutput};
use detr_core::{Detection, Id};
use detr_data::coco::{RleJson, SegmentJson};
use detr_data::{has_image_extension, read_picture};
use serde::Serialize;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// Images, or directories of them
    #[arg(value_name = "IMAGE|DIR", required = true)]
    inputs: Vec<PathBuf>,
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH", default_value = RELEASED_WEIGHTS)]
    weights: String,
    /// Omit detections below this score [default: the model's own, or 0.5]
    #[arg(long, value_name = "T", value_parser = parse_fraction)]
    threshold: Option<f32>,
    /// The short side to which images are resized [default: the model's own]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    /// Also run a larger image in tiles with this side in pixels; 0 disables tiling [default: the model's own]
    #[arg(long, value_name = "SIDE")]
    tile: Option<usize>,
    /// Save a copy of each image, annotated with its detections, in this directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Save every decoder layer's logits, boxes and states, and the encoder's memory, in this new safetensors file
    #[arg(long = "raw-output", value_name = "FILE")]
    raw_output_path: Option<PathBuf>,
}

#[derive(Serialize)]
struct ImageJson {
    file: String,
    width: u32,
    height: u32,
    detections: Vec<DetectionJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segments: Option<Vec<LabelledSegment>>,
    #[serde(skip_serializing_if = "Option::is_none", rename = "drawn")]
    annotated_path: Option<String>,
}

#[derive(Serialize)]
struct DetectionJson {
    category_id: Id,
    label: String,
    score: f32,
    query_index: usize,
    bbox: [f32; 4],
    #[serde(skip_serializing_if = "Option::is_none")]
    segmentation: Option<RleJson>,
}

#[derive(Serialize)]
struct LabelledSegment {
    #[serde(flatten)]
    info: SegmentJson,
    label: String,
    segmentation: RleJson,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let files: Vec<_> = args
        .inputs
        .iter()
        .map(|input| list_image_files(input))
        .collect::<Result<Vec<_>>>()?
        .concat();
    args.raw_output_path.as_deref().map(prepare_raw_output_path).transpose()?;
    let mut predictor = context.load_predictor(&args.weights, args.image_size)?;
    predictor.threshold = args.threshold.unwrap_or(predictor.threshold);
    predictor.mask_threshold = predictor.threshold;
    predictor.tile_size = args.tile.unwrap_or(predictor.tile_size);
    args.output_directory.as_deref().map(create_directory).transpose()?;
    if args.raw_output_path.is_some() && predictor.tile_size > 0 {
        context.console.log_message(
            "`--raw-output` saves the pass on the full image, which the `query_index` of a tile's \
             detection does not refer to; `--tile 0` disables tiling",
        );
    }

    let (mut images, mut raw_outputs, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    for result in map_images(files.len(), &predictor, context.console, |index| {
        predict_file(&files[index], &predictor, &args)
    }) {
        match result {
            Ok((image, raw_output)) => {
                raw_outputs.extend(raw_output.map(|output| (image.file.clone(), output)));
                images.push(image);
            }
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    context.console.print_result(&images, || {
        images.iter().map(format_detections).collect::<Vec<_>>().join("\n\n")
    })?;
    if let Some(path) = args.raw_output_path.as_ref().filter(|_| !raw_outputs.is_empty()) {
        predictor.write_raw_outputs(path, &raw_outputs)?;
        context.console.log_message(format!("saved the raw output in {}", path.display()));
    }
    ensure!(
        errors.is_empty(),
        "{} of {} images failed:\n  {}",
        errors.len(),
        files.len(),
        errors.join("\n  ")
    );
    Ok(())
}

/// Creates the directory of `--raw-output`, or returns an error if `path` exists.
pub(super) fn prepare_raw_output_path(path: &Path) -> Result<()> {
    ensure!(
        !path.exists(),
        "{} already exists, and would be overwritten; choose another `--raw-output`",
        path.display()
    );
    path.parent().map_or(Ok(()), create_directory)
}

fn list_image_files(input: &Path) -> Result<Vec<PathBuf>> {
    if !input.is_dir() {
        return Ok(vec![input.into()]);
    }
    let mut files = detr_data::files::list_entries(input)?;
    files.retain(|file| has_image_extension(file) && file.is_file());
    ensure!(
        !files.is_empty(),
        "the directory {} has no JPEG, PNG, WebP, BMP or TIFF files",
        input.display()
    );
    Ok(files)
}

fn predict_file(
    file: &Path,
    predictor: &Predictor,
    args: &Args,
) -> Result<(ImageJson, Option<RawOutput>)> {
    let (image, categories) = (read_picture(file)?, &predictor.blueprint().categories);
    let result = match args.raw_output_path {
        Some(_) => predictor
            .predict_with_raw_output(&image)
            .map(|(prediction, output)| (prediction, Some(output))),
        None => predictor.predict(&image).map(|prediction| (prediction, None)),
    };
    let (prediction, raw_output) = result.with_context(|| file.display().to_string())?;
    let to_json = |detection: &Detection| DetectionJson {
        category_id: categories[detection.class].id.clone(),
        label: predictor.label(detection).into(),
        score: detection.score,
        query_index: detection.query,
        bbox: detection.bbox.to_xywh(),
        segmentation: detection.mask.as_ref().map(RleJson::from),
    };
    let segments = prediction.segments.as_ref().map(|map| {
        let entries = SegmentJson::from_map(map, categories).into_iter().zip(&map.segments);
        entries
            .map(|(info, segment)| LabelledSegment {
                info,
                label: categories[segment.class].name.clone(),
                segmentation: (&map.encode_segment(segment.id)).into(),
            })
            .collect()
    });
    let ((width, height), stem) =
        (image.dimensions(), file.file_stem().unwrap_or_default().to_string_lossy());
    let annotated_path = args
        .output_directory
        .as_deref()
        .map(|output_directory| {
            draw::save_unique_png(
                &draw::prediction::draw_prediction(image, &prediction, predictor),
                output_directory,
                &stem,
            )
        })
        .transpose()?;
    let image_json = ImageJson {
        file: file.display().to_string(),
        width,
        height,
        detections: prediction.detections.iter().map(to_json).collect(),
        segments,
        annotated_path: annotated_path.map(|path| path.display().to_string()),
    };
    Ok((image_json, raw_output))
}

fn format_detections(
    ImageJson { file, width, height, detections, annotated_path, .. }: &ImageJson,
) -> String {
    let suffix =
        annotated_path.as_ref().map_or(String::new(), |path| format!(", annotated in {path}"));
    let rows = detections.iter().map(|detection| {
        [detection.label.clone(), format!("{:.3}", detection.score)]
            .into_iter()
            .chain(detection.bbox.map(|value| format!("{value:.1}")))
            .collect()
    });
    let table = if detections.is_empty() {
        " no detections".into()
    } else {
        format_table(&["label", "score", "x", "y", "width", "height"], rows)
    };
    format!("{file} ({width}x{height}){suffix}\n{table}")
}

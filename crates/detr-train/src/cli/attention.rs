//! The `attention` command.

mod query_slots;

use super::context::Context;
use super::options::parse_fraction;
use super::predict::prepare_raw_output_path;
use super::split::SplitArgs;
use crate::report::draw::attention::{self, AttentionPanel};
use crate::report::draw::{save_unique_png, write_unique_file};
use crate::train::run_directory::{create_directory, create_numbered_directory};
use anyhow::{Result, bail, ensure};
use detr::{AttentionWeights, Predictor, RELEASED_WEIGHTS};
use detr_core::{Centered, Corners, Detection, Size};
use detr_data::{RgbImage, Task, get_image_size, read_picture};
use detr_nn::{AblationSite, AttentionSite, Branch};
use ndarray::{Array2, Array3, Axis};
use query_slots::{SlotStats, collect_slot_detections, compute_slot_stats, format_slot_csv};
use std::path::PathBuf;

/// The maximum number of detections whose cross-attention is drawn.
const MAX_PANEL_COUNT: usize = 24;
/// The number of detections whose centres are the default `--point`s.
const DEFAULT_POINT_COUNT: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The image whose attention maps are drawn (Figures 3 and 6); --data draws each query's boxes (Figure 7), and writes their statistics
    #[arg(value_name = "IMAGE", required_unless_present = "data")]
    image: Option<PathBuf>,
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH", default_value = RELEASED_WEIGHTS)]
    weights: String,
    /// A pixel whose encoder self-attention is drawn; may be repeated [default: the top detections' centres]
    #[arg(long = "point", value_name = "X,Y", value_parser = parse_point)]
    points: Vec<[f32; 2]>,
    /// The layer of the encoder and of the decoder, from 1 [default: their last]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    layer: Option<u16>,
    /// One attention head, from 1 [default: the mean of all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    head: Option<u16>,
    /// Draw and count the detections with at least this score [default: the model's own, or 0.7]
    #[arg(long, value_name = "T", value_parser = parse_fraction)]
    threshold: Option<f32>,
    /// The short side to which images are resized [default: the model's own]
    #[arg(long, value_name = "SHORT_SIDE")]
    image_size: Option<u32>,
    #[command(flatten)]
    split: SplitArgs,
    /// The output directory [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Save the attention weights of all heads of the layer on IMAGE in this new safetensors file
    #[arg(long = "raw-output", value_name = "FILE", requires = "image")]
    raw_output_path: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct AttentionJson {
    files: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queries: Option<Vec<SlotStats>>,
}

impl Args {
    fn get_threshold(&self, predictor: &Predictor) -> f32 {
        self.threshold.or(predictor.blueprint().thresholds.detection).unwrap_or(0.7)
    }
}

fn parse_point(text: &str) -> Result<[f32; 2], &'static str> {
    text.split_once(',')
        .and_then(|(x, y)| Some([x.trim().parse().ok()?, y.trim().parse().ok()?]))
        .ok_or("expected X,Y in pixels")
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let image = args.image.as_ref().map(read_picture).transpose()?;
    args.raw_output_path.as_deref().map(prepare_raw_output_path).transpose()?;
    let mut predictor = context.load_predictor(&args.weights, args.image_size)?;
    (predictor.threshold, predictor.mask_threshold) = (0.0, f32::INFINITY);
    predictor.tile_size = 0;
    let mut drawings = match image {
        Some(image) => draw_attention_maps(&image, &predictor, &args, context)?,
        None => Vec::new(),
    };
    let mut queries = None;
    if args.split.data.is_some() {
        let (drawing, stats) = analyse_query_slots(&predictor, &args, context)?;
        drawings.push(("query-slots", drawing));
        queries = Some(stats);
    }
    let directory = match args.output_directory {
        Some(directory) => create_directory(&directory).map(|()| directory)?,
        None => create_numbered_directory("attention")?,
    };
    let paths = drawings.iter().map(|(name, drawing)| save_unique_png(drawing, &directory, name));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    if let Some(queries) = &queries {
        let csv = format_slot_csv(queries)?;
        paths.push(write_unique_file(csv.as_bytes(), &directory, "query-slots", "csv")?);
    }
    let files = paths.iter().chain(&args.raw_output_path).map(|path| path.display().to_string());
    let json = AttentionJson { files: files.collect(), queries };
    context.console.print_result(&json, || json.files.join("\n"))
}

/// Returns a drawing of the boxes that each query predicts over `--data`, and their statistics.
fn analyse_query_slots(
    predictor: &Predictor,
    args: &Args,
    context: &Context,
) -> Result<(RgbImage, Vec<SlotStats>)> {
    let blueprint = predictor.blueprint();
    let dataset = args.split.open(context, Task::Boxes, None, blueprint.hold_out)?.dataset;
    let query_count =
        blueprint.model.get_query_count_setting(&context.lab.parts)?.map_or(0, |(_, count)| count);
    let slots = collect_slot_detections(&*dataset, predictor, query_count, context.console)?;
    let boxes = slots.iter().map(|slot| slot.iter().map(|detection| detection.bbox).collect());
    Ok((
        attention::draw_query_slots(&Vec::from_iter(boxes)),
        compute_slot_stats(
            &slots,
            args.get_threshold(predictor),
            dataset.len(),
            &blueprint.categories,
        ),
    ))
}

/// Draws the encoder's self-attention and the decoder's cross-attention, each with its file stem,
/// and writes `--raw-output`.
fn draw_attention_maps(
    image: &RgbImage,
    predictor: &Predictor,
    args: &Args,
    context: &Context,
) -> Result<Vec<(&'static str, RgbImage)>> {
    let layer_counts = predictor.blueprint().model.count_attention_layers(&context.lab.parts)?;
    let sites = select_sites(layer_counts, args.layer.map(usize::from))?;
    let mut recorded_sites = sites.clone();
    if let (Some(_), Some(&AttentionSite::Cross(layer))) = (&args.raw_output_path, sites.last()) {
        // The self-attention among the queries is only saved. It is recorded if it declares heads.
        let site = AttentionSite::Queries(layer);
        let first_head = AblationSite { branch: Branch::Attention(site), head: Some(0) };
        recorded_sites
            .extend(predictor.list_ablation_sites()?.contains(&first_head).then_some(site));
    }
    let weights = predictor.attention(image, &recorded_sites)?;
    let (&AttentionWeights { grid, .. }, threshold) = (&weights, args.get_threshold(predictor));
    // The top detection is drawn even if it is below the threshold.
    let mut detections = weights.prediction.detections.clone();
    let count = detections.partition_point(|detection| detection.score >= threshold);
    detections.truncate(count.clamp(1, MAX_PANEL_COUNT));
    let size = get_image_size(image);
    let points = select_points(&args.points, &detections, size)?;

    let draw_map = |(site, map): (&AttentionSite, &Array3<f32>)| {
        let weights = select_head(map, args.head.map(usize::from))?;
        // The keys of the finest feature map come first.
        let create_panel = |title, query_index: usize, mark| AttentionPanel {
            title,
            weights: weights.row(query_index).iter().take(grid.area()).copied().collect(),
            marker: mark,
        };
        let create_point_panel = |&[x, y]: &[f32; 2]| {
            let to_grid = |coordinate: f32, image_side: usize, grid_side: usize| {
                ((coordinate / image_side as f32 * grid_side as f32) as usize).min(grid_side - 1)
            };
            let (row, column) =
                (to_grid(y, size.height, grid.height), to_grid(x, size.width, grid.width));
            let mark = Corners::from_xywh([x, y, 0.0, 0.0]);
            create_panel(format!("from {x},{y}"), row * grid.width + column, mark)
        };
        let create_detection_panel = |detection: &Detection| {
            let title = format!("{} {:.2}", predictor.label(detection), detection.score);
            create_panel(title, detection.query, detection.bbox)
        };
        let (name, panels): (_, Vec<_>) = match site {
            AttentionSite::Encoder(_) => {
                ("encoder-attention", points.iter().map(create_point_panel).collect())
            }
            _ => ("decoder-attention", detections.iter().map(create_detection_panel).collect()),
        };
        Ok((name, attention::draw_attention_maps(image, grid, &panels)?))
    };
    let drawings = sites.iter().zip(&weights.maps).map(draw_map).collect::<Result<_>>()?;
    args.raw_output_path.as_ref().map(|path| weights.write_file(path)).transpose()?;
    Ok(drawings)
}

/// Selects `layer`, from 1, or else the last layer, in each of the encoder and decoder that has it.
fn select_sites(layer_counts: [usize; 2], layer: Option<usize>) -> Result<Vec<AttentionSite>> {
    let [encoder_index, decoder_index] = layer_counts
        .map(|count| layer.unwrap_or(count).checked_sub(1).filter(|&index| index < count));
    let sites =
        [encoder_index.map(AttentionSite::Encoder), decoder_index.map(AttentionSite::Cross)];
    let [encoder_count, decoder_count] = layer_counts;
    ensure!(
        sites.iter().any(Option::is_some),
        "there is no attention layer {}: the encoder has {encoder_count}, and the decoder has {decoder_count}",
        layer.unwrap_or(1)
    );
    Ok(sites.into_iter().flatten().collect())
}

/// Returns the `requested` pixels of an image of `size`, or else the centres of the top `detections`.
fn select_points(
    requested: &[[f32; 2]],
    detections: &[Detection],
    size: Size,
) -> Result<Vec<[f32; 2]>> {
    for [x, y] in requested {
        ensure!(
            (0.0..size.width as f32).contains(x) && (0.0..size.height as f32).contains(y),
            "`--point {x},{y}` is outside the image, which is {size}"
        );
    }
    if !requested.is_empty() {
        return Ok(requested.into());
    }
    let boxes =
        detections.iter().map(|detection| Centered::from(detection.bbox.clip_to_image(size)));
    Ok(boxes.take(DEFAULT_POINT_COUNT).map(|bbox| [bbox.cx.floor(), bbox.cy.floor()]).collect())
}

/// Reduces `map`, `[heads, queries, keys]`, to `[queries, keys]`: `head`, from 1, or the sum of all.
fn select_head(map: &Array3<f32>, head: Option<usize>) -> Result<Array2<f32>> {
    let head_count = map.len_of(Axis(0));
    match head {
        Some(head) if head > head_count => {
            bail!("`--head` must be at most {head_count}, got {head}")
        }
        Some(head) => Ok(map.index_axis(Axis(0), head - 1).to_owned()),
        None => Ok(map.sum_axis(Axis(0))),
    }
}

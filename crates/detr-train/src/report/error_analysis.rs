//! The report's error analysis: the best threshold, the confusion matrix and the worst images.

use super::draw::boxes::draw_thumbnail;
use super::plot::{self, Line};
use crate::eval::thresholds::choose_detection_threshold;
use crate::process::console::format_percentage;
use anyhow::Result;
use base64::prelude::*;
use detr_core::Size;
use detr_data::score::{ErrorAnalysis, ImageErrors, ThresholdMetrics};
use detr_data::{Dataset, RgbImage};
use image::Rgb;
use image::codecs::jpeg::JpegEncoder;
use minijinja::{Value, context};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The maximum number of images with errors that the report shows.
const MAX_IMAGES: usize = 12;
/// The maximum number of classes in the confusion matrix. It keeps the most frequent ones.
const MAX_CLASSES: usize = 100;
const THUMBNAIL_SIZE: Size = Size { width: 520, height: 420 };
/// The colours of the boxes. The legends in report.html have the same ones.
const TRUE_POSITIVE_COLOUR: Rgb<u8> = Rgb([90, 220, 130]);
pub const FALSE_POSITIVE_COLOUR: Rgb<u8> = Rgb([255, 110, 200]);
pub const FALSE_NEGATIVE_COLOUR: Rgb<u8> = Rgb([255, 215, 60]);

/// Returns the `errors` variable of the report's template.
pub fn build_context(analysis: &ErrorAnalysis, dataset: &dyn Dataset) -> Result<Value> {
    let best = analysis.best_point.map(|point| {
        context! {
            threshold => choose_detection_threshold(analysis).map(|value| value.to_string()),
            precision => format_percentage(Some(point.precision)),
            recall => format_percentage(Some(point.recall)),
            f1 => format_percentage(Some(point.f1)),
        }
    });
    let worst_images = analysis.worst_images.par_iter().take(MAX_IMAGES);
    let worst_images = worst_images.map(|errors| build_image_context(errors, dataset));
    Ok(context! {
        best,
        plot => Value::from_safe_string(plot_threshold_curves(&analysis.curve)?),
        matrix => build_matrix_context(analysis, dataset),
        worst_images => worst_images.collect::<Result<Vec<_>>>()?,
    })
}

/// Plots F1, precision and recall against the score threshold, as SVG.
fn plot_threshold_curves(curve: &[ThresholdMetrics]) -> Result<String> {
    // Most scores are near zero, so a fixed stride alone would skip the high thresholds. The curve is
    // therefore subsampled within bins of 0.5% of the threshold.
    let get_bin = |point: &ThresholdMetrics| (200.0 * point.threshold) as u8;
    let stride = curve.len().div_ceil(300).max(1);
    let build_line = |name: &str, get_metric: fn(&ThresholdMetrics) -> f64| {
        let bins = curve.chunk_by(|a, b| get_bin(a) == get_bin(b));
        let samples = bins.flat_map(|bin| bin.iter().step_by(stride));
        let points = samples.map(|point| (100.0 * point.threshold, 100.0 * get_metric(point)));
        Line { name: name.into(), points: points.collect() }
    };
    let lines = [
        build_line("F1", |point| point.f1),
        build_line("precision", |point| point.precision),
        build_line("recall", |point| point.recall),
    ];
    plot::plot_lines(&lines, "score threshold, %", "metric, %")
}

/// Returns the confusion matrix, with a row for each target class and a last one for background.
fn build_matrix_context(analysis: &ErrorAnalysis, dataset: &dyn Dataset) -> Value {
    let mut row_totals = BTreeMap::<Option<usize>, usize>::new();
    let mut class_counts = BTreeMap::<usize, usize>::new();
    for (&(target, predicted), count) in &analysis.confusion_matrix {
        *row_totals.entry(target).or_default() += count;
        for class in target.into_iter().chain(predicted) {
            *class_counts.entry(class).or_default() += count;
        }
    }
    let mut classes: Vec<_> = class_counts.keys().copied().collect();
    classes.sort_by_key(|class| std::cmp::Reverse(class_counts[class]));
    classes.truncate(MAX_CLASSES);
    classes.sort_unstable();
    let classes: Vec<_> = classes.into_iter().map(Some).chain([None]).collect();
    let get_name = |class: Option<usize>| {
        class.map_or("(background)", |class| &dataset.categories()[class].name)
    };
    let build_row = |&target: &Option<usize>| {
        let build_cell = |&predicted: &Option<usize>| {
            let count = *analysis.confusion_matrix.get(&(target, predicted))?;
            let opacity = 0.12 + 0.5 * count as f64 / row_totals[&target] as f64;
            Some(context! {
                count,
                opacity => format!("{opacity:.2}"),
                is_correct => target == predicted,
                predicted => get_name(predicted),
            })
        };
        context! { name => get_name(target), cells => Vec::from_iter(classes.iter().map(build_cell)) }
    };
    context! {
        rows => Vec::from_iter(classes.iter().map(build_row)),
        omitted_count => class_counts.len().saturating_sub(MAX_CLASSES),
    }
}

/// Returns an image's error counts and its annotated thumbnail, as base64 JPEG.
fn build_image_context(errors: &ImageErrors, dataset: &dyn Dataset) -> Result<Value> {
    let (true_positives, false_positives, false_negatives) =
        (&errors.true_positives, &errors.false_positives, &errors.false_negatives);
    let groups = [
        (true_positives, TRUE_POSITIVE_COLOUR, false),
        (false_negatives, FALSE_NEGATIVE_COLOUR, true),
        (false_positives, FALSE_POSITIVE_COLOUR, true),
    ];
    let boxes = groups.into_iter().flat_map(|(boxes, colour, has_label)| {
        boxes.iter().map(move |&(class, bbox)| {
            (has_label.then(|| dataset.categories()[class].name.as_str()), bbox, colour)
        })
    });
    let encode_thumbnail = |image| encode_jpeg(&draw_thumbnail(&image, THUMBNAIL_SIZE, boxes)?);
    // A result file can be evaluated without the image files, so a missing one is not an error.
    let jpeg = dataset.load_image(errors.image_index).ok().map(encode_thumbnail).transpose()?;
    let name = dataset.record(errors.image_index).name.clone();
    Ok(context! {
        name,
        jpeg,
        true_positive_count => true_positives.len(),
        false_positive_count => false_positives.len(),
        false_negative_count => false_negatives.len(),
    })
}

/// Returns `image` as base64 JPEG.
pub fn encode_jpeg(image: &RgbImage) -> Result<Value> {
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, 85).encode_image(image)?;
    Ok(Value::from_safe_string(BASE64_STANDARD.encode(jpeg)))
}

//! The report's error types with their examples, its reliability diagram, and AP by object count.

use super::draw::boxes::draw_thumbnail;
use super::error_analysis::{FALSE_NEGATIVE_COLOUR, FALSE_POSITIVE_COLOUR, encode_jpeg};
use super::plot::{self, Line};
use crate::eval::scores::Scores;
use crate::process::console::{format_count, format_percentage};
use anyhow::Result;
use detr_core::{Corners, Size};
use detr_data::score::{
    ApScores, CalibrationBin, ErrorExample, ErrorMetrics, ErrorType, ObjectCountAp,
};
use detr_data::{Dataset, RgbImage, get_image_size};
use image::{Pixel, imageops};
use minijinja::{Value, context};
use rayon::prelude::*;

const EXAMPLE_SIZE: Size = Size { width: 256, height: 192 };
/// The side of an example's crop, as a multiple of that of its boxes.
const CROP_SCALE: f32 = 1.6;
/// The minimum width of an example's crop, in pixels of the image.
const MIN_CROP_WIDTH: f32 = 96.0;

/// Returns the `diagnostics` variable of the report's template: an item for boxes and one for masks.
pub fn build_context(scores: &Scores, dataset: &dyn Dataset) -> Result<Vec<Value>> {
    let named_scores = [("boxes", &scores.bbox), ("masks", &scores.segm)];
    let build_item = |(name, scores): (&str, &ApScores)| {
        let errors = scores.errors.iter().flat_map(|errors| errors.iter());
        let error_types = errors.map(|error| build_type_context(error, scores, dataset));
        let calibration = scores.calibration.as_ref().map(|calibration| -> Result<_> {
            Ok(context! {
                ece => format_percentage(Some(calibration.ece)),
                plot => Value::from_safe_string(plot_reliability(&calibration.bins)?),
                rows => Vec::from_iter(calibration.bins.iter().map(format_bin)),
            })
        });
        let groups = &scores.by_object_count;
        Ok(context! {
            name,
            error_types => error_types.collect::<Result<Vec<_>>>()?,
            calibration => calibration.transpose()?,
            object_count_plot => Value::from_safe_string(plot_object_counts(groups)?),
            object_count_rows => Vec::from_iter(groups.iter().map(format_group)),
        })
    };
    let items =
        named_scores.into_iter().filter_map(|(name, scores)| Some((name, scores.as_ref()?)));
    items.map(build_item).collect()
}

fn build_type_context(
    (error_type, metrics): (ErrorType, ErrorMetrics),
    scores: &ApScores,
    dataset: &dyn Dataset,
) -> Result<Value> {
    let description = match error_type {
        ErrorType::Classification => "The detection fits an object of another class.",
        ErrorType::Localization => "The class is correct, but the IoU is only 0.1 to 0.5.",
        ErrorType::Both => "The class is wrong, and the IoU is only 0.1 to 0.5.",
        ErrorType::Duplicate => "A detection with a higher score already matches the object.",
        ErrorType::Background => "The detection has an IoU of at most 0.1 with every object.",
        ErrorType::Missed => {
            "The object has no match, and no classification or localization error."
        }
    };
    let examples = scores.error_examples.par_iter();
    let examples = examples.filter(|example| example.error_type == error_type);
    let examples = examples.map(|example| build_example_context(example, dataset));
    Ok(context! {
        name => error_type.as_str(),
        description,
        count => format_count(metrics.count as usize),
        gain => format_percentage(Some(metrics.ap50_gain)),
        examples => examples.collect::<Result<Vec<_>>>()?,
    })
}

fn build_example_context(example: &ErrorExample, dataset: &dyn Dataset) -> Result<Value> {
    let get_name = |class: usize| dataset.categories()[class].name.as_str();
    // A result file can be evaluated without the image files, so a missing one is not an error.
    let image = dataset.load_image(example.image_index).ok();
    Ok(context! {
        name => dataset.record(example.image_index).name.clone(),
        jpeg => image.map(|image| encode_jpeg(&draw_example(image, example)?)).transpose()?,
        detection => example.detection.as_ref().map(|(region, _)| get_name(region.class)),
        score => example.detection.as_ref().map(|(_, score)| format!("{score:.2}")),
        object => example.object.as_ref().map(|region| get_name(region.class)),
        iou => format!("{:.2}", example.iou),
    })
}

/// Returns a crop of `image` around the object and the detection of `example`, with both drawn.
fn draw_example(mut image: RgbImage, example: &ErrorExample) -> Result<RgbImage> {
    let object = example.object.iter().map(|region| (region, FALSE_NEGATIVE_COLOUR));
    let detection = example.detection.iter().map(|(region, _)| (region, FALSE_POSITIVE_COLOUR));
    let regions = object.chain(detection);
    for (region, colour) in regions.clone() {
        let Some(mask) = &region.mask else { continue };
        mask.for_each_pixel(|x, y| {
            if let Some(pixel) = image.get_pixel_mut_checked(x as u32, y as u32) {
                pixel.apply2(&colour, u8::midpoint);
            }
        });
    }
    let boxes: Vec<_> = regions.clone().map(|(region, _)| region.bbox).collect();
    let [left, top, width, height] = choose_crop(&boxes, get_image_size(&image));
    let crop = imageops::crop_imm(&image, left, top, width, height).to_image();
    let boxes = regions.map(|(region, colour)| {
        (None, region.bbox.translate(-(left as f32), -(top as f32)), colour)
    });
    draw_thumbnail(&crop, EXAMPLE_SIZE, boxes)
}

/// Returns `[left, top, width, height]` of a non-empty crop that is inside the image and shows `boxes`
/// with a margin. It has the aspect ratio of [`EXAMPLE_SIZE`] if the image is large enough.
fn choose_crop(boxes: &[Corners], image_size: Size) -> [u32; 4] {
    let boxes = boxes.iter().map(|bbox| bbox.clip_to_image(image_size));
    let compute_span = |get_ends: fn(Corners) -> [f32; 2]| {
        let ends = boxes.clone().flat_map(get_ends);
        let [min, max] = [f32::min, f32::max].map(|pick| ends.clone().reduce(pick).unwrap_or(0.0));
        (min.midpoint(max), max - min)
    };
    let (centre_x, box_width) = compute_span(|bbox| [bbox.x0, bbox.x1]);
    let (centre_y, box_height) = compute_span(|bbox| [bbox.y0, bbox.y1]);
    let aspect_ratio = EXAMPLE_SIZE.width as f32 / EXAMPLE_SIZE.height as f32;
    let width = (CROP_SCALE * box_width.max(box_height * aspect_ratio)).max(MIN_CROP_WIDTH);
    let fit_axis = |centre: f32, length: f32, image_length: usize| {
        let length = (length as u32).min(image_length as u32);
        (((centre - length as f32 / 2.0) as u32).min(image_length as u32 - length), length)
    };
    let (top, height) = fit_axis(centre_y, width / aspect_ratio, image_size.height);
    let (left, width) = fit_axis(centre_x, width, image_size.width);
    [left, top, width, height]
}

/// Plots the precision of each bin against its mean score, as SVG.
fn plot_reliability(bins: &[CalibrationBin]) -> Result<String> {
    let points = bins.iter().map(|bin| (100.0 * bin.mean_score, 100.0 * bin.precision));
    let lines = [
        Line { name: "perfect calibration".into(), points: vec![(0.0, 0.0), (100.0, 100.0)] },
        Line { name: "detections".into(), points: points.collect() },
    ];
    plot::plot_lines(&lines, "mean score, %", "precision, %")
}

fn format_bin(bin: &CalibrationBin) -> [String; 4] {
    [
        format!("{:.0} to {:.0}", 100.0 * bin.min_score, 100.0 * bin.max_score),
        format_count(bin.count),
        format_percentage(Some(bin.mean_score)),
        format_percentage(Some(bin.precision)),
    ]
}

/// Plots AP and AP50 against the middle of each group's range, as SVG.
fn plot_object_counts(groups: &[ObjectCountAp]) -> Result<String> {
    let build_line = |name: &str, get_metric: fn(&ObjectCountAp) -> Option<f64>| {
        let points = groups.iter().filter_map(|group| {
            let object_count = (group.min_objects + group.max_objects) as f64 / 2.0;
            Some((object_count, 100.0 * get_metric(group)?))
        });
        Line { name: name.into(), points: points.collect() }
    };
    let lines = [build_line("AP", |group| group.ap), build_line("AP50", |group| group.ap50)];
    plot::plot_lines(&lines, "objects in the image", "metric, %")
}

fn format_group(group: &ObjectCountAp) -> [String; 4] {
    let ObjectCountAp { min_objects: min, max_objects: max, image_count, ap, ap50 } = *group;
    let range = if min == max { min.to_string() } else { format!("{min} to {max}") };
    [range, format_count(image_count), format_percentage(ap), format_percentage(ap50)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crop_surrounds_boxes_and_stays_inside_image() {
        let crop =
            |bbox, width, height| choose_crop(&[Corners::from_xywh(bbox)], Size { width, height });
        assert_eq!(crop([200.0, 200.0, 100.0, 20.0], 640, 480), [170, 150, 160, 120]);
        assert_eq!(crop([1e30, -50.0, 5.0, 5.0], 640, 480), [544, 0, 96, 72]);
        assert_eq!(crop([0.0, 0.0, 0.0, 0.0], 3000, 1), [0, 0, 96, 1]);
    }
}

//! Draws a model's prediction over its input image.

use super::primitives::{blend_pixel, draw_box, draw_label, get_palette_colour};
use detr::{Prediction, Predictor};
use detr_data::RgbImage;

const MASK_OPACITY: f32 = 0.5;

/// Returns `image` with the panoptic segments or instance masks, and labelled boxes on top.
pub fn draw_prediction(
    mut image: RgbImage,
    prediction: &Prediction,
    predictor: &Predictor,
) -> RgbImage {
    let (categories, width) = (&predictor.blueprint().categories, image.width() as usize);
    let font_size = (image.width().max(image.height()) as f32 / 45.0).max(10.0).round();
    // In ascending order of score, so that the highest score is drawn on top.
    let detections = prediction.detections.iter().enumerate().rev();
    if let Some(segments) = &prediction.segments {
        for (offset, &id) in segments.ids.iter().enumerate().filter(|&(_, &id)| id > 0) {
            let colour = get_palette_colour(id as usize);
            blend_pixel(&mut image, offset % width, offset / width, colour, MASK_OPACITY);
        }
    } else {
        for (index, detection) in detections.clone() {
            let Some(mask) = &detection.mask else { continue };
            let colour = get_palette_colour(index);
            mask.for_each_pixel(|x, y| blend_pixel(&mut image, x, y, colour, MASK_OPACITY));
        }
    }
    for (index, detection) in detections {
        let has_instance_mask = detection.mask.is_some() && prediction.segments.is_none();
        let colour = get_palette_colour(if has_instance_mask { index } else { detection.class });
        if categories[detection.class].is_thing {
            draw_box(&mut image, detection.bbox, colour, (font_size / 7.0).round());
        }
        let text = format!("{} {:.2}", predictor.label(detection), detection.score);
        let position = (detection.bbox.x0, detection.bbox.y0 - font_size);
        draw_label(&mut image, &text, position, font_size, colour);
    }
    image
}

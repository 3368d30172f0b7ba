//! Thumbnails of images with their boxes.

use super::primitives::{Colour, arrange_grid, draw_box, draw_label, get_palette_colour};
use anyhow::Result;
use detr_core::{Corners, Size};
use detr_data::{Dataset, RgbImage, get_image_size, resize_image};
use image::{Rgb, imageops};

const MAX_SAMPLES: usize = 16;
const PANEL_SIZE: Size = Size { width: 400, height: 320 };
const PANEL_BACKGROUND: Colour = Rgb([235; 3]);
const CROWD_COLOUR: Colour = Rgb([190; 3]);
const FONT_SIZE: f32 = 13.0;

/// Resizes `image` to fit `max_size` and draws `boxes` on it: `(label, box, colour)`, with each box
/// in the pixels of `image`.
pub fn draw_thumbnail<'a>(
    image: &RgbImage,
    max_size: Size,
    boxes: impl IntoIterator<Item = (Option<&'a str>, Corners, Colour)>,
) -> Result<RgbImage> {
    let Size { width, height } = get_image_size(image);
    let scale = (max_size.width as f32 / width as f32).min(max_size.height as f32 / height as f32);
    let [width, height] = [width, height].map(|side| ((side as f32 * scale) as usize).max(1));
    let mut thumbnail = resize_image(image, Size { width, height })?;
    for (label, bbox, colour) in boxes {
        let bbox = bbox.scale(scale, scale);
        draw_box(&mut thumbnail, bbox, colour, 2.0);
        if let Some(label) = label {
            draw_label(&mut thumbnail, label, (bbox.x0, bbox.y0 - FONT_SIZE), FONT_SIZE, colour);
        }
    }
    Ok(thumbnail)
}

/// Returns a grid of evenly spaced images of `dataset`, with their annotations as they were loaded.
pub fn draw_samples(dataset: &dyn Dataset) -> Result<RgbImage> {
    let sample_count = MAX_SAMPLES.min(dataset.len());
    let draw_panel = |sample_index: usize| {
        let index = sample_index * dataset.len() / sample_count;
        let record = dataset.record(index);
        let boxes = record.objects.iter().map(|object| {
            let colour =
                if object.is_crowd { CROWD_COLOUR } else { get_palette_colour(object.class) };
            (Some(dataset.categories()[object.class].name.as_str()), object.to_corners(), colour)
        });
        let thumbnail = draw_thumbnail(&dataset.load_image(index)?, PANEL_SIZE, boxes)?;
        let Size { width, height } = PANEL_SIZE;
        let mut panel = RgbImage::from_pixel(width as u32, height as u32, PANEL_BACKGROUND);
        imageops::replace(&mut panel, &thumbnail, 0, 0);
        Ok(panel)
    };
    Ok(arrange_grid(&(0..sample_count).map(draw_panel).collect::<Result<Vec<_>>>()?, 4))
}

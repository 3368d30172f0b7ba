//! Attention maps and query slots, as in the paper's Figures 3, 6 and 7.

use super::primitives::{Colour, WHITE, arrange_grid, blend_pixel, draw_box, draw_label, fill_box};
use anyhow::Result;
use detr_core::{Centered, Corners, Size};
use detr_data::{Resize, RgbImage, get_image_size, resize_image};
use detr_nn::ops::Interpolation;
use image::{Pixel, Rgb};
use imageproc::pixelops::interpolate;

const PANEL_RESIZE: Resize = Resize { short_side: 300, long_side: 400 };
const MARKER_COLOUR: Colour = Rgb([80, 220, 255]);
/// The side of a query slot's panel, in pixels.
const SLOT_PANEL_SIDE: usize = 128;
/// The side of a point in a query slot's panel, in pixels.
const POINT_SIDE: usize = 3;

/// The attention map of one query.
pub struct AttentionPanel {
    pub title: String,
    /// The attention weights over the feature map, `[height * width]` in row-major order.
    pub weights: Vec<f32>,
    /// The query's location in image pixels: a detection's box, or an empty box for a point.
    pub marker: Corners,
}

/// Returns a grid in which each of `panels` is a heat map over a darkened greyscale copy of `image`.
/// `map_size` is the size of the feature map. Each heat map is normalised by its maximum.
pub fn draw_attention_maps(
    image: &RgbImage,
    map_size: Size,
    panels: &[AttentionPanel],
) -> Result<RgbImage> {
    let size = PANEL_RESIZE.compute_output_size(get_image_size(image));
    let (resized, scale) = (resize_image(image, size)?, size.width as f32 / image.width() as f32);
    let rows = Interpolation::for_resize(map_size.height, size.height);
    let columns = Interpolation::for_resize(map_size.width, size.width);
    let draw_panel = |panel: &AttentionPanel| {
        let max_weight = panel.weights.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let mut output = RgbImage::from_fn(resized.width(), resized.height(), |x, y| {
            let (row, column) = (rows[y as usize], columns[x as usize]);
            let [top, bottom] = [row.low, row.high].map(|row_index| {
                let weights = &panel.weights[row_index * map_size.width..];
                column.interpolate(weights[column.low], weights[column.high])
            });
            let intensity = row.interpolate(top, bottom) / max_weight;
            let colour = Rgb([255, (60.0 + 195.0 * intensity) as u8, 40]);
            let background = Rgb([resized[(x, y)].to_luma()[0] / 2; 3]);
            interpolate(colour, background, (1.3 * intensity).min(0.9))
        });
        let marker = panel.marker.scale(scale, scale);
        if marker.has_area() {
            draw_box(&mut output, marker, MARKER_COLOUR, 2.0);
        } else {
            let square = Corners::from_xywh([marker.x0 - 4.0, marker.y0 - 4.0, 8.0, 8.0]);
            fill_box(&mut output, square, MARKER_COLOUR);
        }
        draw_label(&mut output, &panel.title, (0.0, 0.0), 16.0, WHITE);
        output
    };
    Ok(arrange_grid(&panels.iter().map(draw_panel).collect::<Vec<_>>(), 4))
}

/// Returns a grid with a scatter plot of the box centres of each query slot. `boxes` is indexed by
/// query, then by image, and is normalised. Small boxes are green, wide ones red and tall ones blue.
pub fn draw_query_slots(boxes: &[Vec<Centered>]) -> RgbImage {
    let draw_panel = |(query_index, boxes): (usize, &Vec<Centered>)| {
        let side = SLOT_PANEL_SIDE as u32;
        let mut panel = RgbImage::from_pixel(side, side, Rgb([244; 3]));
        for &Centered { cx, cy, w, h } in boxes {
            let colour = Rgb([w, (1.0 - w.max(h)) * 0.75, h].map(|value| (255.0 * value) as u8));
            let [left, top] = [cx, cy]
                .map(|fraction| (fraction * (SLOT_PANEL_SIDE - POINT_SIDE) as f32) as usize);
            for offset in 0..POINT_SIDE * POINT_SIDE {
                let (x, y) = (left + offset % POINT_SIDE, top + offset / POINT_SIDE);
                blend_pixel(&mut panel, x, y, colour, 0.6);
            }
        }
        draw_label(&mut panel, &query_index.to_string(), (0.0, 0.0), 13.0, WHITE);
        panel
    };
    arrange_grid(&boxes.iter().enumerate().map(draw_panel).collect::<Vec<_>>(), 10)
}

//! Boxes, labels and image grids, drawn with `imageproc`. Coordinates are in pixels.

use ab_glyph::FontRef;
use detr_core::Corners;
use detr_data::{RgbImage, get_image_size};
use image::{Rgb, imageops};
use imageproc::drawing::{draw_filled_rect_mut, draw_text_mut, text_size};
use imageproc::pixelops::interpolate;
use imageproc::rect::Rect;
use std::sync::LazyLock;

pub type Colour = Rgb<u8>;

pub const BLACK: Colour = Rgb([0; 3]);
pub const WHITE: Colour = Rgb([255; 3]);

static FONT: LazyLock<FontRef> = LazyLock::new(|| {
    FontRef::try_from_slice(epaint_default_fonts::HACK_REGULAR).expect("the embedded font is valid")
});

/// Returns a light colour, on which black text is legible. Consecutive indices get distant hues.
pub fn get_palette_colour(index: usize) -> Colour {
    let hue = (index as f32 * 0.618_034).fract() * std::f32::consts::TAU;
    Rgb([0.0, 2.094, 4.189].map(|phase| (165.0 + 90.0 * (hue - phase).cos()) as u8))
}

/// Alpha-blends `colour` over the pixel `(x, y)`. Does nothing if that is out of bounds.
pub fn blend_pixel(image: &mut RgbImage, x: usize, y: usize, colour: Colour, opacity: f32) {
    if let Some(pixel) = image.get_pixel_mut_checked(x as u32, y as u32) {
        *pixel = interpolate(colour, *pixel, opacity);
    }
}

/// Fills the intersection of `bbox` and the image.
pub fn fill_box(image: &mut RgbImage, bbox: Corners, colour: Colour) {
    let Corners { x0, y0, x1, y1 } = bbox.clip_to_image(get_image_size(image));
    let [left, top, right, bottom] = [x0, y0, x1, y1].map(|coordinate| coordinate as u32);
    // An empty `Rect` panics.
    if left < right && top < bottom {
        let rect = Rect::at(left as i32, top as i32).of_size(right - left, bottom - top);
        draw_filled_rect_mut(image, rect, colour);
    }
}

/// Draws a border of `line_width` pixels inside `bbox`, which is first clamped to the image.
pub fn draw_box(image: &mut RgbImage, bbox: Corners, colour: Colour, line_width: f32) {
    let bbox = bbox.clip_to_image(get_image_size(image));
    let Corners { x0, y0, x1, y1 } = bbox;
    let edges = [
        Corners { y1: y0 + line_width, ..bbox },
        Corners { y0: y1 - line_width, ..bbox },
        Corners { x1: x0 + line_width, ..bbox },
        Corners { x0: x1 - line_width, ..bbox },
    ];
    edges.into_iter().for_each(|edge| fill_box(image, edge, colour));
}

/// Draws black `text` on `background`. Its top-left corner is `(x, y)`, moved to fit in the image.
pub fn draw_label(
    image: &mut RgbImage,
    text: &str,
    (x, y): (f32, f32),
    font_size: f32,
    background: Colour,
) {
    let padding = (font_size / 8.0).round();
    let width = text_size(font_size, &*FONT, text).0 as f32 + 2.0 * padding;
    let x = x.min(image.width() as f32 - width).max(0.0).round();
    let y = y.min(image.height() as f32 - font_size).max(0.0).round();
    fill_box(image, Corners::from_xywh([x, y, width, font_size]), background);
    draw_text_mut(image, BLACK, (x + padding) as i32, y as i32, font_size, &*FONT, text);
}

/// Arranges `panels`, which have equal sizes, row by row in a grid of up to `max_columns` columns.
pub fn arrange_grid(panels: &[RgbImage], max_columns: u32) -> RgbImage {
    const GAP: u32 = 4;
    let (stride_x, stride_y) =
        panels.first().map_or((1, 1), |panel| (panel.width() + GAP, panel.height() + GAP));
    let column_count = max_columns.min(panels.len() as u32).max(1);
    let row_count = (panels.len() as u32).div_ceil(column_count);
    let mut grid =
        RgbImage::from_pixel(column_count * stride_x + GAP, row_count * stride_y + GAP, WHITE);
    for (index, panel) in (0..).zip(panels) {
        let (x, y) = (index % column_count * stride_x, index / column_count * stride_y);
        imageops::replace(&mut grid, panel, (GAP + x).into(), (GAP + y).into());
    }
    grid
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the rows of `image`, with `#` for each pixel that is not black.
    fn format_rows(image: &RgbImage) -> Vec<String> {
        let format_pixel = |&pixel| if pixel == BLACK { '.' } else { '#' };
        image.rows().map(|row| row.map(format_pixel).collect()).collect()
    }

    #[test]
    fn box_is_clamped_to_image() {
        let mut image = RgbImage::new(5, 4);
        draw_box(&mut image, Corners::from_xywh([1.0, -1e9, 1e9, 2e9]), WHITE, 1.0);
        assert_eq!(format_rows(&image), [".####", ".#..#", ".#..#", ".####"]);
    }

    #[test]
    fn empty_box_fills_no_pixel() {
        let mut image = RgbImage::new(2, 1);
        for xywh in [[1.0, 0.0, 0.0, 1.0], [2.0, 1.0, -2.0, -1.0], [9.0; 4], [f32::NAN; 4]] {
            fill_box(&mut image, Corners::from_xywh(xywh), WHITE);
        }
        assert_eq!(format_rows(&image), [".."]);
    }

    #[test]
    fn label_is_moved_inside_image() {
        let grey = Rgb([128; 3]);
        let mut image = RgbImage::from_pixel(60, 30, grey);
        draw_label(&mut image, "cat", (100.0, 100.0), 16.0, WHITE);
        assert_eq!([image[(59, 13)], image[(59, 14)], image[(59, 29)]], [grey, WHITE, WHITE]);
        assert!(image.pixels().any(|pixel| pixel[0] < 64), "no text was drawn");
    }
}

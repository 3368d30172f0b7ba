//! Renders copies of one object in a 10 x 10 grid, and counts those that are not detected.

use anyhow::{Result, ensure};
use detr_core::{Corners, Detection, Seed};
use detr_data::{Resize, RgbImage, get_image_size, resize_image};
use image::{Rgb, imageops};
use rand::seq::SliceRandom;

const COLUMN_COUNT: usize = 10;
/// The number of cells, which is the maximum number of copies.
pub const CELL_COUNT: usize = COLUMN_COUNT * COLUMN_COUNT;
/// The minimum side of a cell, in pixels.
const MIN_CELL_SIDE: usize = 4;
/// The minimum IoU of a detection with the copy that it detects.
const IOU_THRESHOLD: f32 = 0.5;

/// A square image of equal cells. A copy has the same size whatever the number of copies.
pub struct Grid {
    /// The object, resized to fit a cell with a gap to its neighbours.
    object: RgbImage,
    background: Rgb<u8>,
    image_side: usize,
}

impl Grid {
    /// Prepares images of `image_side` pixels from `crop`, which must not be empty.
    pub fn new(crop: &RgbImage, image_side: usize) -> Result<Self> {
        let (cell_side, min_side) = (image_side / COLUMN_COUNT, COLUMN_COUNT * MIN_CELL_SIDE);
        ensure!(
            image_side >= min_side,
            "`--image-size` must be at least {min_side} for the grid, got {image_side}"
        );
        let max_side = cell_side * 9 / 10;
        let resize = Resize { short_side: max_side, long_side: max_side };
        let object = resize_image(crop, resize.compute_output_size(get_image_size(crop)))?;
        Ok(Self { object, background: compute_border_colour(crop), image_side })
    }

    /// Returns an image with copies in `instance_count` random cells, and their boxes. For one
    /// `seed`, the cells of a larger count include those of a smaller one.
    pub fn render_image(&self, instance_count: usize, seed: Seed) -> (RgbImage, Vec<Corners>) {
        let mut cells = Vec::from_iter(0..CELL_COUNT);
        cells.shuffle(&mut seed.create_rng());
        let (side, size) = (self.image_side, get_image_size(&self.object));
        let mut image = RgbImage::from_pixel(side as u32, side as u32, self.background);
        let compute_offset =
            |index: usize, length: usize| ((2 * index + 1) * side / COLUMN_COUNT - length) / 2;
        let paste_copy = |&cell: &usize| {
            let x = compute_offset(cell % COLUMN_COUNT, size.width);
            let y = compute_offset(cell / COLUMN_COUNT, size.height);
            imageops::replace(&mut image, &self.object, x as i64, y as i64);
            Corners::from_xywh([x, y, size.width, size.height].map(|value| value as f32))
        };
        let boxes = cells.iter().take(instance_count).map(paste_copy).collect();
        (image, boxes)
    }
}

/// Returns the mean colour of the outermost pixels of `image`.
fn compute_border_colour(image: &RgbImage) -> Rgb<u8> {
    let (width, height) = image.dimensions();
    let border = image
        .enumerate_pixels()
        .filter(|&(x, y, _)| x == 0 || y == 0 || x + 1 == width || y + 1 == height);
    let pixels = Vec::from_iter(border.map(|(.., pixel)| pixel));
    let compute_sum =
        |channel| pixels.iter().map(|pixel| usize::from(pixel[channel])).sum::<usize>();
    Rgb([0, 1, 2].map(|channel| (compute_sum(channel) / pixels.len()) as u8))
}

/// Counts the `targets` that no detection of `class` overlaps with an IoU of at least 0.5. There
/// are gaps between the targets, so no detection does that for two.
pub fn count_missed_instances(
    targets: &[Corners],
    class: usize,
    detections: &[Detection],
) -> usize {
    let is_detected = |target: &Corners| {
        detections.iter().any(|detection| {
            detection.class == class && detection.bbox.iou(target) >= IOU_THRESHOLD
        })
    };
    targets.iter().filter(|target| !is_detected(target)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_have_one_size_disjoint_boxes_and_exact_pixels() {
        // The border is red, and so becomes the background.
        let is_inside = |x, y| (1..17).contains(&x) && (1..8).contains(&y);
        let crop =
            RgbImage::from_fn(18, 9, |x, y| Rgb([200, if is_inside(x, y) { 255 } else { 0 }, 0]));
        let grid = Grid::new(&crop, 205).unwrap();
        let (_, all_boxes) = grid.render_image(CELL_COUNT, Seed(1));
        for (index, bbox) in all_boxes.iter().enumerate() {
            assert_eq!(
                bbox.clip_to_image(detr_core::Size::new(205, 205)).to_xywh()[2..],
                [18.0, 9.0]
            );
            assert!(all_boxes[..index].iter().all(|other| other.iou(bbox) == 0.0));
        }
        for instance_count in [1, 37, 100] {
            let (image, boxes) = grid.render_image(instance_count, Seed(1));
            assert_eq!(boxes, all_boxes[..instance_count]);
            let foreground = image.pixels().filter(|&&pixel| pixel != Rgb([200, 0, 0]));
            assert_eq!(foreground.count(), instance_count * 16 * 7);
            for bbox in boxes {
                assert_eq!(
                    imageops::crop_imm(&image, bbox.x0 as u32, bbox.y0 as u32, 18, 9).to_image(),
                    crop
                );
            }
        }
        assert_ne!(grid.render_image(10, Seed(2)).1, all_boxes[..10]);
    }

    #[test]
    fn instance_needs_a_detection_of_its_class_with_half_overlap() {
        let create_box = |x, width| Corners::from_xywh([x, 0.0, width, 10.0]);
        let targets = [0.0, 20.0, 40.0, 60.0, 80.0].map(|x| create_box(x, 10.0));
        // A duplicate pair, an IoU of 0.5, an IoU of 0.4, and another class.
        let detections =
            [(0, 0.0, 10.0), (0, 0.0, 9.0), (0, 20.0, 5.0), (0, 40.0, 4.0), (1, 60.0, 10.0)].map(
                |(class, x, width)| Detection {
                    class,
                    score: 0.9,
                    bbox: create_box(x, width),
                    query: 0,
                    mask: None,
                },
            );
        assert_eq!(count_missed_instances(&targets, 0, &detections), 3);
        assert_eq!(count_missed_instances(&targets, 1, &detections), 4);
    }
}

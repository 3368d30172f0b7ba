//! Tiled inference: a large image is also processed in overlapping crops, which enlarges small objects.

use crate::error::{Error, Result};
use detr_core::{Corners, Detection, Size, apply_nms_across_views};

const MIN_TILE_SIZE: usize = 16;
const MAX_TILE_COUNT: usize = 1024;
/// The minimum overlap of neighbouring tiles, as a fraction of their side.
const MIN_OVERLAP: f32 = 0.25;
/// A box within this distance of a tile's inner border, as a fraction of its side, counts as truncated.
const BORDER_MARGIN: f32 = 0.01;
const NMS_IOU_THRESHOLD: f32 = 0.5;

/// Returns an error if `tile_size` is too small, or is set for a model with masks. 0 means no tiles.
pub fn check_tile_size(tile_size: usize, has_masks: bool) -> Result<()> {
    match tile_size {
        1..MIN_TILE_SIZE => Err(Error::Invalid(format!(
            "`model.tile` or `--tile` must be 0 or at least {MIN_TILE_SIZE} pixels, got {tile_size}"
        ))),
        MIN_TILE_SIZE.. if has_masks => Err(Error::Invalid(format!(
            "`model.tile` or `--tile` must be 0 for a model with masks, got {tile_size}: tiles merge boxes only"
        ))),
        _ => Ok(()),
    }
}

/// Returns an error if an image of `size` needs more than 1,024 tiles with a side of `tile_size`
/// pixels. 0 means no tiles.
pub fn check_tile_count(size: Size, tile_size: usize) -> Result<()> {
    if count_tiles(size, tile_size) > MAX_TILE_COUNT {
        return Err(Error::Invalid(format!(
            "an image of {size} needs more than {MAX_TILE_COUNT} tiles of {tile_size} pixels; raise `model.tile` or `--tile`"
        )));
    }
    Ok(())
}

fn count_tiles(image: Size, tile_size: usize) -> usize {
    if tile_size == 0 || image.width.max(image.height) <= tile_size {
        return 0;
    }
    (count_steps(image.width, tile_size) + 1)
        .saturating_mul(count_steps(image.height, tile_size) + 1)
}

/// Returns the number of steps from the first tile to the last, along an axis of `length` pixels.
fn count_steps(length: usize, tile_size: usize) -> usize {
    let max_step = (1.0 - MIN_OVERLAP) * tile_size as f32;
    (length.saturating_sub(tile_size) as f32 / max_step).ceil() as usize
}

/// Lists equal tiles that cover `image`, in row-major order; none if it fits in one, or if
/// `tile_size` is 0.
pub fn list_tiles(image: Size, tile_size: usize) -> Vec<Corners> {
    if count_tiles(image, tile_size) == 0 {
        return Vec::new();
    }
    let iter_ranges = |length: usize| {
        let (side, step_count) = (tile_size.min(length), count_steps(length, tile_size));
        (0..=step_count)
            .map(move |step| step * (length - side) / step_count.max(1))
            .map(move |start| [start as f32, (start + side) as f32])
    };
    let iter_row = |[y0, y1]: [f32; 2]| {
        iter_ranges(image.width).map(move |[x0, x1]| Corners { x0, y0, x1, y1 })
    };
    iter_ranges(image.height).flat_map(iter_row).collect()
}

/// Converts the `detections` of `tile` to image coordinates, and drops those that its inner borders
/// truncate. A small object is complete in a neighbouring tile, and a large one in the full image.
pub fn to_image_coordinates(
    mut detections: Vec<Detection>,
    tile: Corners,
    image: Size,
) -> Vec<Detection> {
    let margin = BORDER_MARGIN * (tile.x1 - tile.x0).max(tile.y1 - tile.y0);
    let clears_start = |edge: f32, border: f32| border == 0.0 || edge > border + margin;
    let clears_end =
        |edge: f32, border: f32, length: usize| border == length as f32 || edge < border - margin;
    detections.retain_mut(|Detection { bbox, .. }| {
        *bbox = bbox.translate(tile.x0, tile.y0);
        clears_start(bbox.x0, tile.x0)
            && clears_start(bbox.y0, tile.y0)
            && clears_end(bbox.x1, tile.x1, image.width)
            && clears_end(bbox.y1, tile.y1, image.height)
    });
    detections
}

/// Merges the detections of the tiles and the full image, by descending score. NMS applies only
/// between views: within one, the model has already removed duplicates.
pub fn merge_views(views: Vec<Vec<Detection>>) -> Vec<Detection> {
    apply_nms_across_views(views, NMS_IOU_THRESHOLD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_at_any_position_is_detected_once_and_untruncated() {
        let image = Size::new(250, 130);
        for x in 0..230 {
            let object = Corners::from_xywh([x as f32, (x % 110) as f32, 20.0, 20.0]);
            let detect = |tile: Corners| {
                let bbox = object.translate(-tile.x0, -tile.y0).clip_to_image(Size::new(100, 100));
                let detection = Detection { class: 0, score: 0.9, bbox, query: 0, mask: None };
                to_image_coordinates(
                    Vec::from_iter(bbox.has_area().then_some(detection)),
                    tile,
                    image,
                )
            };
            let merged = merge_views(list_tiles(image, 100).into_iter().map(detect).collect());
            assert_eq!(Vec::from_iter(merged.iter().map(|detection| detection.bbox)), [object]);
        }
        assert!(list_tiles(image, 250).is_empty());
    }

    #[test]
    fn tile_count_is_checked_without_listing_tiles() {
        for (width, height, expected) in [(250, 130, 6), (101, 40, 2), (100, 100, 0), (176, 175, 6)]
        {
            let image = Size::new(width, height);
            assert_eq!([count_tiles(image, 100), list_tiles(image, 100).len()], [expected; 2]);
        }
        // Listing these would need exabytes.
        let huge = Size::new(u32::MAX as usize, u32::MAX as usize);
        assert!(check_tile_count(huge, 16).is_err() && check_tile_count(huge, 0).is_ok());
    }
}

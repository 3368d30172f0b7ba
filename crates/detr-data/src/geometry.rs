//! Boxes and polygons in annotation coordinates. A box is `[left, top, width, height]`, and a
//! polygon is `[x, y, x, y, ...]`.

use detr_core::{Rle, Size};

/// Returns the box with a non-negative width and height, whichever corner it was drawn from.
pub fn normalize_box([x, y, width, height]: [f64; 4]) -> [f64; 4] {
    [x + width.min(0.0), y + height.min(0.0), width.abs(), height.abs()]
}

/// Returns the box between two opposite corners.
pub fn convert_corners([x0, y0, x1, y1]: [f64; 4]) -> [f64; 4] {
    [x0.min(x1), y0.min(y1), (x1 - x0).abs(), (y1 - y0).abs()]
}

/// Converts `[cx, cy, width, height]` to a box.
pub fn convert_centered([cx, cy, width, height]: [f64; 4]) -> [f64; 4] {
    normalize_box([cx - width / 2.0, cy - height / 2.0, width, height])
}

/// Returns the axis-aligned box around a box that is rotated about its centre.
pub fn enclose_rotated_box(bbox @ [x, y, width, height]: [f64; 4], degrees: f64) -> [f64; 4] {
    let (sin, cos) = match degrees.rem_euclid(180.0) {
        0.0 => return bbox,
        90.0 => (1.0, 0.0),
        degrees => degrees.to_radians().sin_cos(),
    };
    let (rotated_width, rotated_height) =
        (width * cos.abs() + height * sin, width * sin + height * cos.abs());
    convert_centered([x + width / 2.0, y + height / 2.0, rotated_width, rotated_height])
}

/// Returns the bounding box of all vertices of `polygons`.
pub fn enclose_polygons(polygons: &[Vec<f64>]) -> [f64; 4] {
    let points = polygons.iter().flat_map(|polygon| polygon.as_chunks::<2>().0);
    let start = [f64::MAX, f64::MAX, f64::MIN, f64::MIN];
    convert_corners(
        points
            .fold(start, |[x0, y0, x1, y1], &[x, y]| [x0.min(x), y0.min(y), x1.max(x), y1.max(y)]),
    )
}

/// Converts a box to a polygon.
pub fn convert_box_to_polygon([x, y, width, height]: [f64; 4]) -> Vec<f64> {
    vec![x, y, x + width, y, x + width, y + height, x, y + height]
}

/// Returns the union of `polygons` in an image of `size`, pixel for pixel as in pycocotools.
pub fn rasterize_polygons(polygons: &[Vec<f64>], size: Size) -> Result<Rle, String> {
    let rle = hotcoco::mask::fr_polys(polygons, size.height as u32, size.width as u32);
    rle.map(|rle| Rle { size, runs: rle.counts }).map_err(|error| error.to_string())
}

/// Whether `coordinates` are fractions of an image's size: as pixels, they would all be within
/// its first pixel. Normalised shapes often overflow the image slightly.
pub fn are_normalized(coordinates: impl IntoIterator<Item = f64>) -> bool {
    let mut has_fraction = false;
    let are_in_range = coordinates.into_iter().all(|coordinate| {
        has_fraction |= coordinate.fract() != 0.0;
        coordinate.abs() <= 1.25
    });
    are_in_range && has_fraction
}

/// Returns the error message for a `subject` whose coordinates [`are_normalized`].
pub fn describe_normalized(subject: &str) -> String {
    format!(
        "the {subject} are fractions of the image size, but must be pixels; multiply them by the image's width and height"
    )
}

//! The rows of YOLO label files: a class index, then coordinates in fractions of the image size.

use super::class_lists::ClassIds;
use crate::dataset::Segmentation;
use crate::error::{Error, Result};
use crate::files::{read_text, split_lines};
use crate::geometry;
use crate::number::parse_number;
use crate::raw::{AnnotationKind, RawAnnotation};
use detr_core::{Id, Size};
use std::path::PathBuf;

/// Coordinates may overflow the image, but beyond this they are assumed to be pixels.
const MAX_COORDINATE: f64 = 2.0;

pub struct LabelFile {
    path: PathBuf,
    rows: Vec<Row>,
}

struct Row {
    line_number: usize,
    class: f64,
    /// The numbers after the class.
    values: Vec<f64>,
}

/// The format of a data set's rows with more than five values.
#[derive(Clone, Copy, PartialEq)]
pub enum RowFormat {
    /// A box, and then keypoints or a track id.
    Box,
    Polygon,
}

impl RowFormat {
    /// Infers the format from the rows of `files`, or returns an error if it is ambiguous.
    pub fn infer<'a>(files: impl Iterator<Item = &'a LabelFile>) -> Result<Self> {
        let rows = files.flat_map(|file| file.rows.iter().map(move |row| (file, row)));
        let rows: Vec<_> = rows.filter(|(_, row)| row.values.len() > 5).collect();
        let Some(&(file, first)) = rows.first() else { return Ok(Self::Polygon) };
        if rows.iter().any(|(_, row)| row.has_visibility_flags() || row.has_track_id()) {
            return Ok(Self::Box);
        }
        // Keypoint rows have one length, and their points are in their box. So may a polygon's, but
        // then its second vertex, which takes the position of the box's width and height, does too.
        let have_equal_length = rows.iter().all(|(_, row)| row.values.len() == first.values.len());
        let are_keypoints = |stride| {
            let fitting = rows.iter().map(|(_, row)| row).filter(|row| row.fits_keypoints(stride));
            let decisive = fitting.clone().filter(|row| !row.contains_point(&row.values[2..]));
            10 * fitting.count() >= 9 * rows.len() && 10 * decisive.count() >= rows.len()
        };
        if have_equal_length && (are_keypoints(2) || are_keypoints(3)) {
            return Err(file.create_error(
                first,
                "the rows look like a box followed by keypoints, not like polygons; state their shape in `data.yaml`, for example `kpt_shape: [17, 2]`",
            ));
        }
        Ok(Self::Polygon)
    }
}

impl Row {
    /// Whether a box is followed by `x y visibility` triples, one of which is visible: no fraction
    /// is 2.
    fn has_visibility_flags(&self) -> bool {
        let mut flags = self.values[4..].as_chunks().0.iter().map(|&[_, _, flag]| flag);
        flags.clone().all(|flag| [0.0, 1.0, 2.0].contains(&flag)) && flags.any(|flag| flag == 2.0)
    }

    /// Whether a box is followed by a score and a track id that cannot be a fraction.
    fn has_track_id(&self) -> bool {
        matches!(self.values[4..], [score, id] if score <= 1.0 && id >= 2.0 && id.fract() == 0.0)
    }

    /// Whether the values read as a box inside the image, and points of `stride` values inside it.
    fn fits_keypoints(&self, stride: usize) -> bool {
        let is_inside_image =
            |axis: usize| (self.values[axis] - 0.5).abs() + self.values[axis + 2] / 2.0 <= 0.51;
        let mut points =
            self.values[4..].chunks_exact(stride).filter(|point| point[..2] != [0.0; 2]);
        (0..2).all(is_inside_image) && points.all(|point| self.contains_point(point))
    }

    /// Whether `point` is in the box of the first four values, enlarged by 10% on each side.
    fn contains_point(&self, point: &[f64]) -> bool {
        (0..2).all(|axis| (point[axis] - self.values[axis]).abs() <= 0.6 * self.values[axis + 2])
    }
}

impl LabelFile {
    pub fn read(path: PathBuf) -> Result<Self> {
        let text = read_text(&path)?;
        let parse_row = |(line_number, row): (usize, &str)| {
            let parse = |word| {
                let error =
                    || Error::file(&path, format!("line {line_number}: `{word}` is not a number"));
                parse_number(word).ok_or_else(error)
            };
            let mut values = row.split_whitespace().map(parse).collect::<Result<Vec<_>>>()?;
            Ok(Row { line_number, class: values.remove(0), values })
        };
        let rows = split_lines(&text).filter(|(_, row)| !row.starts_with('#')).map(parse_row);
        Ok(Self { rows: rows.collect::<Result<_>>()?, path })
    }

    /// Converts the rows to annotations of `image_id`, in pixels of an image of `size`.
    pub fn to_annotations(
        &self,
        format: RowFormat,
        class_ids: &ClassIds,
        image_id: &Id,
        size: Size,
    ) -> Result<Vec<RawAnnotation>> {
        // A single polygon with an odd number of values is invalid; if all have one, it is a score.
        let have_scores = self.rows.iter().all(|row| row.values.len() % 2 == 1);
        let convert_row = |row: &Row| {
            let Row { class, values, .. } = row;
            let category_id =
                class_ids.get(&(*class as usize)).filter(|_| *class >= 0.0 && class.fract() == 0.0);
            let Some(category_id) = category_id.cloned() else {
                return Err(format!(
                    "class {class} is not one of the {} listed classes",
                    class_ids.len()
                ));
            };
            let coordinates = match values.len() {
                count @ 4.. if count <= 5 || format == RowFormat::Box => &values[..4],
                count @ 6.. if count % 2 == 0 || have_scores => &values[..count - count % 2],
                count => {
                    return Err(format!(
                        "{count} numbers after the class are neither a box nor a polygon"
                    ));
                }
            };
            if let Some(coordinate) =
                coordinates.iter().find(|coordinate| coordinate.abs() > MAX_COORDINATE)
            {
                return Err(format!(
                    "coordinates must be fractions of the image size, not pixels, got {coordinate}"
                ));
            }
            let sides = [size.width as f64, size.height as f64];
            let scale = |index: usize| coordinates[index] * sides[index % 2];
            let (bbox, segmentation) = match coordinates.len() {
                4 => (
                    Some(geometry::convert_centered(std::array::from_fn(scale))),
                    Segmentation::None,
                ),
                count => (None, Segmentation::Polygons(vec![(0..count).map(scale).collect()])),
            };
            Ok(RawAnnotation {
                image_id: image_id.clone(),
                category_id,
                bbox,
                area: None,
                kind: AnnotationKind::Object,
                segmentation,
            })
        };
        self.rows
            .iter()
            .map(|row| convert_row(row).map_err(|reason: String| self.create_error(row, &reason)))
            .collect()
    }

    fn create_error(&self, row: &Row, reason: &str) -> Error {
        Error::file(&self.path, format!("line {}: {reason}", row.line_number))
    }
}

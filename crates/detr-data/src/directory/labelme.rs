//! LabelMe: a JSON file of shapes for each image.

use super::file_tree::{self, FileTree};
use super::sidecar::{self, Shape, Sidecar};
use crate::dataset::Segmentation;
use crate::error::{Error, Result};
use crate::files::{is_json_array, read_json};
use crate::geometry;
use crate::number::{Number, deserialize_optional_number};
use crate::raw::{AnnotationKind, RawDataset, deserialize_name};
use detr_core::Id;
use serde::Deserialize;
use std::collections::HashMap;
use std::f64::consts::TAU;
use std::path::Path;

/// The number of vertices of the polygon that approximates a circle.
const CIRCLE_VERTEX_COUNT: u32 = 64;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Annotation {
    shapes: Option<Vec<ShapeJson>>,
    image_path: Option<String>,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    image_width: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_optional_number")]
    image_height: Option<f64>,
}

#[derive(Deserialize)]
struct ShapeJson {
    #[serde(deserialize_with = "deserialize_name")]
    label: String,
    points: Vec<[Number; 2]>,
    /// Early versions omit it, and have only polygons.
    shape_type: Option<String>,
    /// Shapes with the same label and group are parts of one object.
    group_id: Option<Id>,
}

/// Reads the JSON files under `labels`, or returns `None` if none is LabelMe's.
pub fn read_dataset(labels: &FileTree, images: &FileTree) -> Result<Option<RawDataset>> {
    let (files, parsed) = sidecar::parse_files(labels, "json", parse_file)?;
    if files.is_empty() {
        return Ok(None);
    }
    let (sidecars, skipped_counts): (Vec<_>, Vec<_>) = parsed.into_iter().unzip();
    let mut raw_dataset = RawDataset::default();
    let skipped = files.iter().zip(skipped_counts).filter(|&(_, count)| count > 0);
    let skipped = skipped.map(|(file, _)| file.display());
    raw_dataset
        .add_warning("points and lines have no area, and are skipped in these files", skipped);
    let splits = file_tree::group_by_split(&files);
    Ok(Some(sidecar::build_splits(labels, images, &files, sidecars, splits, raw_dataset)))
}

/// Returns a file's objects, and the number of its shapes that are points or lines.
fn parse_file(path: &Path) -> Result<Option<(Sidecar, usize)>> {
    if is_json_array(path)? {
        return Ok(None);
    }
    let Annotation { shapes, image_path, image_width, image_height } = read_json(path)?;
    let Some(shapes) = shapes else { return Ok(None) };
    let (mut objects, mut groups, mut skipped_count) = (Vec::new(), HashMap::new(), 0);
    for (index, shape) in shapes.iter().enumerate() {
        let create_error = |reason| Error::file(path, format!("`shapes[{index}]`: {reason}"));
        let Some(polygon) = shape.to_polygon().map_err(create_error)? else {
            skipped_count += 1;
            continue;
        };
        let name = shape.label.as_str();
        let object_index = match &shape.group_id {
            Some(group) => *groups.entry((name, group.to_canonical())).or_insert(objects.len()),
            None => objects.len(),
        };
        if object_index == objects.len() {
            objects.push((name, Vec::new(), true));
        }
        let (_, polygons, has_segmentation) = &mut objects[object_index];
        polygons.push(polygon);
        // The points of a `mask` are only the box around an embedded image.
        *has_segmentation &= shape.shape_type.as_deref() != Some("mask");
    }
    let to_shape = |(name, polygons, has_segmentation): (&str, Vec<_>, bool)| Shape {
        name: name.into(),
        bbox: geometry::enclose_polygons(&polygons),
        kind: AnnotationKind::Object,
        segmentation: if has_segmentation {
            Segmentation::Polygons(polygons)
        } else {
            Segmentation::None
        },
    };
    let sidecar = Sidecar {
        image_name: image_path.unwrap_or_default(),
        width: image_width,
        height: image_height,
        shapes: objects.into_iter().map(to_shape).collect(),
    };
    Ok(Some((sidecar, skipped_count)))
}

impl ShapeJson {
    /// Returns the shape's boundary, or `None` for a point or a line.
    fn to_polygon(&self) -> Result<Option<Vec<f64>>, String> {
        if self.label.is_empty() {
            return Err("`label` is empty".into());
        }
        let coordinates: Vec<_> =
            self.points.as_flattened().iter().map(|number| number.0).collect();
        match (self.shape_type.as_deref().unwrap_or("polygon"), &coordinates[..]) {
            ("point" | "points" | "line" | "linestrip", _) | ("polygon", [] | [_, _]) => Ok(None),
            ("rectangle" | "mask" | "polygon", &[x0, y0, x1, y1]) => {
                Ok(Some(geometry::convert_box_to_polygon(geometry::convert_corners([
                    x0, y0, x1, y1,
                ]))))
            }
            ("circle", &[cx, cy, x, y]) => {
                let radius = (x - cx).hypot(y - cy);
                let angles = (0..CIRCLE_VERTEX_COUNT)
                    .map(|index| TAU * f64::from(index) / f64::from(CIRCLE_VERTEX_COUNT));
                Ok(Some(
                    angles
                        .flat_map(|angle| [cx + radius * angle.cos(), cy + radius * angle.sin()])
                        .collect(),
                ))
            }
            ("polygon" | "rectangle" | "rotation" | "oriented_rectangle", _)
                if coordinates.len() >= 6 =>
            {
                Ok(Some(coordinates))
            }
            (shape_type, _) => Err(format!(
                "`shape_type` `{shape_type}` with {} points is not a rectangle, a polygon or a circle",
                self.points.len()
            )),
        }
    }
}

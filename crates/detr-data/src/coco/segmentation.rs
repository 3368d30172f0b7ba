//! The forms of an annotation's `segmentation` field.

use crate::dataset::Segmentation;
use crate::geometry;
use crate::number::{Number, parse_number};
use detr_core::{Rle, Size};
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::fmt;

const EXPECTED: &str = "a `segmentation`: a list of polygons, or `size` and `counts`";

/// A type that a `segmentation` is deserialised to.
pub trait SegmentationField: DeserializeOwned + Default {
    /// Whether the field is known to contain no mask, as `[]` is.
    fn is_empty(&self) -> bool;

    /// Converts the field of an object whose box is `bbox`.
    fn into_segmentation(self, bbox: Option<[f64; 4]>) -> Result<Segmentation, String>;
}

/// A `segmentation` whose elements are not parsed, so that `[[]]` does not count as empty.
#[derive(Default)]
pub struct SkippedSegmentation {
    has_content: bool,
}

impl SegmentationField for SkippedSegmentation {
    fn is_empty(&self) -> bool {
        !self.has_content
    }

    fn into_segmentation(self, _: Option<[f64; 4]>) -> Result<Segmentation, String> {
        Ok(Segmentation::None)
    }
}

impl<'de> Deserialize<'de> for SkippedSegmentation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for SkippedSegmentation {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(EXPECTED)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        let Some(_) = list.next_element::<IgnoredAny>()? else { return Ok(self) };
        IgnoredAny.visit_seq(list).map(|_| Self { has_content: true })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let Some(_) = map.next_entry::<IgnoredAny, IgnoredAny>()? else { return Ok(self) };
        IgnoredAny.visit_map(map).map(|_| Self { has_content: true })
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}

/// A parsed `segmentation`, or an element of one.
#[derive(Default)]
pub enum ParsedSegmentation {
    #[default]
    Empty,
    Coordinate(f64),
    /// Coordinates from a list of numbers, or from a list of `[x, y]` pairs.
    Polygon(Vec<f64>),
    Polygons(Vec<Vec<f64>>),
    Rle(Box<RleField>),
}

impl<'de> Deserialize<'de> for ParsedSegmentation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::Empty)
    }
}

impl<'de> Visitor<'de> for ParsedSegmentation {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(EXPECTED)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        let (mut coordinates, mut polygons) = (Vec::new(), Vec::new());
        while let Some(element) = list.next_element()? {
            match element {
                Self::Empty => {}
                Self::Coordinate(coordinate) => coordinates.push(coordinate),
                Self::Polygon(polygon) => polygons.push(polygon),
                Self::Polygons(nested) => polygons.extend(nested),
                Self::Rle(_) => return Err(Error::invalid_type(Unexpected::Map, &"a polygon")),
            }
        }
        match (coordinates.is_empty(), polygons.is_empty()) {
            (true, true) => Ok(Self::Empty),
            (false, true) => Ok(Self::Polygon(coordinates)),
            (true, false) if polygons.iter().all(|pair| pair.len() == 2) => {
                Ok(Self::Polygon(polygons.concat()))
            }
            (true, false) => Ok(Self::Polygons(polygons)),
            (false, false) => Err(Error::custom("a polygon mixes numbers and lists")),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        RleField::deserialize(MapAccessDeserializer::new(map)).map(|rle| Self::Rle(rle.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self, E> {
        Ok(Self::Coordinate(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Coordinate(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Coordinate(number as f64))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        let error = || E::invalid_value(Unexpected::Str(text), &"a finite coordinate");
        parse_number(text).map(Self::Coordinate).ok_or_else(error)
    }
}

impl SegmentationField for ParsedSegmentation {
    fn is_empty(&self) -> bool {
        matches!(self, Self::Empty | Self::Coordinate(_))
    }

    fn into_segmentation(self, bbox: Option<[f64; 4]>) -> Result<Segmentation, String> {
        match self {
            Self::Empty | Self::Coordinate(_) => Ok(Segmentation::None),
            Self::Polygon(polygon) => convert_polygons(vec![polygon], bbox),
            Self::Polygons(polygons) => convert_polygons(polygons, bbox),
            Self::Rle(rle) => rle.decode().map(Segmentation::Rle),
        }
    }
}

fn convert_polygons(
    mut polygons: Vec<Vec<f64>>,
    bbox: Option<[f64; 4]>,
) -> Result<Segmentation, String> {
    if let Some(polygon) = polygons.iter().find(|polygon| polygon.len() % 2 == 1) {
        return Err(format!("a polygon has an odd number of coordinates, {}", polygon.len()));
    }
    // Next to valid polygons, two points are a degenerate contour and not a rectangle.
    if polygons.iter().any(|polygon| polygon.len() >= 6) {
        polygons.retain(|polygon| polygon.len() >= 6);
        return Ok(Segmentation::Polygons(polygons));
    }
    let rectangles = polygons.iter().filter_map(|polygon| polygon.as_array().copied());
    // Some converters copy the `bbox` into the field.
    let convert =
        |values| if Some(values) == bbox { values } else { geometry::convert_corners(values) };
    let polygons: Vec<_> = rectangles.map(convert).map(geometry::convert_box_to_polygon).collect();
    Ok(if polygons.is_empty() { Segmentation::None } else { Segmentation::Polygons(polygons) })
}

/// A run-length mask, compressed or not.
#[derive(Deserialize)]
pub struct RleField {
    /// `[height, width]`.
    size: [Number; 2],
    counts: Counts,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`counts` must be a string or a list of numbers")]
enum Counts {
    Compressed(String),
    Runs(Vec<Number>),
}

impl RleField {
    fn decode(self) -> Result<Rle, String> {
        let to_index = |number: Number| {
            number.to_index().map_err(|error: serde::de::value::Error| format!("RLE: {error}"))
        };
        let (height, width) = (to_index(self.size[0])?, to_index(self.size[1])?);
        let runs = match self.counts {
            Counts::Compressed(text) => {
                let rle = hotcoco::mask::rle_from_string(&text, height, width);
                rle.map_err(|error| error.to_string())?.counts
            }
            Counts::Runs(runs) => runs.into_iter().map(to_index).collect::<Result<_, _>>()?,
        };
        let rle = hotcoco::Rle::new(height, width, runs).map_err(|error| error.to_string())?;
        Ok(Rle { size: Size::new(width as usize, height as usize), runs: rle.counts })
    }
}

/// A mask in COCO's compressed run-length form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RleJson {
    /// `[height, width]`.
    pub size: [u32; 2],
    /// The run lengths, in COCO's text encoding.
    pub counts: String,
}

impl From<&Rle> for RleJson {
    fn from(rle: &Rle) -> Self {
        let rle = hotcoco::Rle {
            h: rle.size.height as u32,
            w: rle.size.width as u32,
            counts: rle.runs.clone(),
        };
        Self { size: [rle.h, rle.w], counts: hotcoco::mask::rle_to_string(&rle) }
    }
}

//! The [`Dataset`] trait, and the annotations that it returns.

use crate::error::{Error, Result};
use crate::geometry;
use detr_core::{Category, Corners, Id, Rle, SegmentMap, Size};
use image::RgbImage;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// The task that a model is trained for, which determines the annotations that are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// Object detection: a box for each object.
    #[default]
    Boxes,
    /// Instance segmentation: a box and a mask for each object.
    Instances,
    /// Panoptic segmentation: one segment, of a thing or of stuff, for each pixel.
    Panoptic,
}

/// Annotated images, addressed by an `index` from 0 to `len() - 1`.
pub trait Dataset: Send + Sync {
    /// Returns the categories by class index. All splits of a data set have the same names in the
    /// same order.
    fn categories(&self) -> &[Category];

    /// Returns the number of images.
    fn len(&self) -> usize;

    /// Returns whether there are no images.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the annotations of image `index`.
    fn record(&self, index: usize) -> Cow<'_, Record>;

    /// Loads image `index`, with its EXIF orientation applied.
    fn load_image(&self, index: usize) -> Result<RgbImage>;

    /// Returns the path of image `index`, if it is stored in a file.
    fn find_image_file(&self, _index: usize) -> Option<std::path::PathBuf> {
        None
    }

    /// Loads the panoptic map of image `index`, which each [`Segmentation::Segment`] refers to.
    fn load_segment_map(&self, index: usize) -> Result<SegmentMap> {
        Err(Error::Invalid(format!("{} has no panoptic annotation", self.record(index).name)))
    }

    /// Returns the areas, in pixels, from which an object is scored as medium and as large.
    fn area_thresholds(&self) -> [f64; 2] {
        [32.0 * 32.0, 96.0 * 96.0]
    }

    /// Returns the warnings from reading the whole data set, such as on skipped files.
    fn warnings(&self) -> &[String] {
        &[]
    }

    /// Checks that every image exists and has the annotated size, and that every panoptic map
    /// agrees with its list of segments.
    fn verify(&self) -> Result<()> {
        Ok(())
    }
}

impl dyn Dataset + '_ {
    /// Returns a mask for each of the [`Record::objects`] of image `index`, or `None` for an object
    /// without a segmentation.
    pub fn load_masks(&self, index: usize) -> Result<Vec<Option<Rle>>> {
        let record = self.record(index);
        let needs_map = record
            .objects
            .iter()
            .any(|object| matches!(object.segmentation, Segmentation::Segment(_)));
        let map = if needs_map { self.load_segment_map(index)? } else { SegmentMap::default() };
        let create_error = |reason: String| Error::Invalid(format!("{}: {reason}", record.name));
        let to_mask = |object: &Object| match &object.segmentation {
            Segmentation::None => Ok(None),
            Segmentation::Segment(id) => Ok(Some(map.encode_segment(*id))),
            Segmentation::Rle(rle) if rle.size == record.size => Ok(Some(rle.clone())),
            Segmentation::Rle(rle) => Err(create_error(format!(
                "size mismatch: an RLE mask is {}, but the image is {}",
                rle.size, record.size
            ))),
            Segmentation::Polygons(polygons) => {
                geometry::rasterize_polygons(polygons, record.size).map(Some).map_err(create_error)
            }
        };
        record.objects.iter().map(to_mask).collect()
    }
}

/// The annotations of one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The image id in the annotation files.
    pub id: Id,
    /// The path of the image as annotated, or another name that identifies it in messages.
    pub name: String,
    /// The size of the image, with its EXIF orientation applied.
    pub size: Size,
    /// The annotated objects.
    pub objects: Vec<Object>,
}

impl Record {
    /// Returns the number of objects that are trained on.
    pub fn count_training_objects(&self) -> usize {
        self.objects.iter().filter_map(|object| object.get_training_box(self.size)).count()
    }

    /// Returns the last component of `name`, which stays the same when the data set is moved.
    pub fn get_file_name(&self) -> &str {
        self.name.rsplit(['/', '\\']).next().unwrap_or_default()
    }
}

/// One object as annotated: its box is not clamped to the image, and may have no area.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    /// The class index.
    pub class: usize,
    /// The box as `[left, top, width, height]`, in pixels.
    pub bbox: [f64; 4],
    /// The area in pixels, by which the object is scored as small, medium or large.
    pub area: f64,
    /// Whether scoring ignores the region: a crowd, or a [difficult](Object::is_difficult) object.
    pub is_crowd: bool,
    /// The pixels of the object.
    pub segmentation: Segmentation,
}

/// The pixels of an object, in the form in which they are annotated.
#[derive(Clone, Debug, PartialEq)]
pub enum Segmentation {
    /// Not annotated, or not read because the task does not need it.
    None,
    /// Polygons, each as `[x, y, x, y, ...]` in pixels.
    Polygons(Vec<Vec<f64>>),
    /// A run-length encoded mask.
    Rle(Rle),
    /// The id of a segment in the map from [`Dataset::load_segment_map`].
    Segment(u32),
}

impl Object {
    /// Returns the box clamped to an image of `size`, or `None` for a crowd or a box without area.
    /// Panoptic crowds are trained on, as in the original implementation.
    pub fn get_training_box(&self, size: Size) -> Option<Corners> {
        let is_ignored = self.is_crowd && !matches!(self.segmentation, Segmentation::Segment(_));
        Some(self.to_corners().clip_to_image(size)).filter(|bbox| bbox.has_area() && !is_ignored)
    }

    /// Marks the object as [difficult](Object::is_difficult).
    pub fn mark_difficult(&mut self) {
        (self.is_crowd, self.area) = (true, f64::INFINITY);
    }

    /// Whether this is a `difficult` object of Pascal VOC. A crowd ignores any detection inside it;
    /// a difficult object only those that match it by IoU. It is stored as a crowd whose `area` is
    /// infinite, because COCO's protocol applies that rule to objects outside the area range.
    pub fn is_difficult(&self) -> bool {
        self.is_crowd && self.area == f64::INFINITY
    }

    /// Whether the annotation has neither a box nor a mask. It is not trained on or scored.
    pub fn is_placeholder(&self) -> bool {
        self.bbox == [0.0; 4] && self.segmentation == Segmentation::None
    }

    /// Returns the corners of `bbox`, not clamped.
    pub fn to_corners(&self) -> Corners {
        Corners::from_xywh(self.bbox.map(|value| value as f32))
    }
}

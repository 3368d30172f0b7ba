//! An image with its boxes and masks, and the geometric operations that keep them aligned.

use super::lazy_mask::LazyMask;
use crate::dataset::{Dataset, Segmentation};
use crate::error::{Error, Result};
use crate::image_io::get_image_size;
use crate::resize::InputFormat;
use detr_core::{Corners, Size};
use image::{RgbImage, imageops};
use rand::{Rng, RngExt};

/// An image and its objects during augmentation.
#[derive(Clone, Debug)]
pub struct AnnotatedImage {
    /// The pixels.
    pub image: RgbImage,
    /// The objects to train on.
    pub instances: Vec<Instance>,
}

/// One object of an [`AnnotatedImage`].
#[derive(Clone, Debug)]
pub struct Instance {
    /// The class index.
    pub class: usize,
    /// The box, in pixels of the current image.
    pub bbox: Corners,
    /// The mask, at the size of the current image. It is `None` if masks are not trained, or if the
    /// object has no segmentation.
    pub mask: Option<LazyMask>,
}

impl AnnotatedImage {
    /// Loads image `index` of `dataset` with the objects that are trained on.
    pub(super) fn load(dataset: &dyn Dataset, index: usize, with_masks: bool) -> Result<Self> {
        if index >= dataset.len() {
            return Err(Error::Invalid(format!(
                "image index {index} is out of range for {} images",
                dataset.len()
            )));
        }
        let (record, image) = (dataset.record(index), dataset.load_image(index)?);
        let mut masks =
            if with_masks { dataset.load_masks(index)? } else { Vec::new() }.into_iter();
        let has_stuff = dataset.categories().iter().any(|category| !category.is_thing);
        let mut instances = Vec::new();
        for object in &record.objects {
            let mask = masks.next().flatten();
            let Some(mut bbox) = object.get_training_box(record.size) else { continue };
            if has_stuff && matches!(object.segmentation, Segmentation::Segment(_)) {
                // In the original implementation, the maximum of a panoptic box is inclusive.
                bbox.x1 = (bbox.x1 - 1.0).max(bbox.x0 + 0.5);
                bbox.y1 = (bbox.y1 - 1.0).max(bbox.y0 + 0.5);
            }
            let mask = mask.map(LazyMask::from_rle);
            instances.push(Instance { class: object.class, bbox, mask });
        }
        let sample = Self { image, instances };
        sample
            .check_sizes()
            .map_err(|error| Error::invalid(format!("{}: {error}", record.name)))?;
        Ok(sample)
    }

    /// Returns the size of the image.
    pub fn size(&self) -> Size {
        get_image_size(&self.image)
    }

    /// Mirrors the image, the boxes and the masks from left to right.
    pub fn flip_horizontally(&mut self) {
        let width = self.size().width;
        self.image.as_chunks_mut::<3>().0.chunks_mut(width.max(1)).for_each(<[_]>::reverse);
        for Instance { bbox, mask, .. } in &mut self.instances {
            (bbox.x0, bbox.x1) = (width as f32 - bbox.x1, width as f32 - bbox.x0);
            mask.iter_mut().for_each(LazyMask::flip_horizontally);
        }
    }

    /// Resizes the image (bilinear), the boxes and the masks (nearest neighbour) to `size`.
    pub fn resize(&mut self, size: Size) -> Result<()> {
        self.resize_with(InputFormat::default(), size)
    }

    /// Like [`AnnotatedImage::resize`], with the filter of `format`.
    pub(super) fn resize_with(&mut self, format: InputFormat, size: Size) -> Result<()> {
        let input_size = self.size();
        if size == input_size {
            return Ok(());
        } else if size.area() == 0 {
            return Err(Error::Invalid(format!(
                "the `size` of a resize must not be empty, got {size}"
            )));
        }
        self.check_sizes()?;
        self.image = format.resize_image(&self.image, size)?;
        let x_scale = size.width as f32 / input_size.width as f32;
        let y_scale = size.height as f32 / input_size.height as f32;
        for Instance { bbox, mask, .. } in &mut self.instances {
            *bbox = bbox.scale(x_scale, y_scale);
            mask.iter_mut().for_each(|mask| mask.resize(size));
        }
        Ok(())
    }

    /// Crops to the region of `size` whose top-left pixel is (`left`, `top`), and
    /// [clamps the boxes](AnnotatedImage::clamp_boxes). Fails unless the region is inside the
    /// image.
    pub fn crop(&mut self, left: usize, top: usize, size: Size) -> Result<()> {
        self.check_sizes()?;
        let input_size = self.size();
        if left.saturating_add(size.width) > input_size.width
            || top.saturating_add(size.height) > input_size.height
        {
            return Err(Error::Invalid(format!(
                "a crop of {size} at ({left}, {top}) is out of bounds for an image of {input_size}"
            )));
        }
        let [x, y, width, height] = [left, top, size.width, size.height].map(|value| value as u32);
        self.image = imageops::crop_imm(&self.image, x, y, width, height).to_image();
        for Instance { bbox, mask, .. } in &mut self.instances {
            *bbox = bbox.translate(-(left as f32), -(top as f32));
            mask.iter_mut().for_each(|mask| mask.crop(left, top, size));
        }
        self.clamp_boxes();
        Ok(())
    }

    /// [Crops](AnnotatedImage::crop) to a region of `size` at a uniformly random offset.
    pub fn crop_randomly(&mut self, size: Size, rng: &mut dyn Rng) -> Result<()> {
        let left = rng.random_range(0..=self.size().width.saturating_sub(size.width));
        let top = rng.random_range(0..=self.size().height.saturating_sub(size.height));
        self.crop(left, top, size)
    }

    /// Clamps each box to the image, and removes the objects whose box then has no area.
    pub fn clamp_boxes(&mut self) {
        let size = self.size();
        self.instances.retain_mut(|Instance { bbox, .. }| {
            *bbox = bbox.clip_to_image(size);
            bbox.has_area()
        });
    }

    /// Checks that the image is not empty, and that every mask has its size.
    pub(super) fn check_sizes(&self) -> Result<()> {
        let size = self.size();
        if size.area() == 0 {
            return Err(Error::Invalid(format!("the image must not be empty, got {size} pixels")));
        }
        let mut masks = self.instances.iter().filter_map(|instance| instance.mask.as_ref());
        match masks.find(|mask| !mask.is_valid(size)) {
            None => Ok(()),
            Some(mask) => Err(Error::Invalid(format!(
                "a mask must have one value for each pixel of its {size} image, got a mask of {}",
                mask.size()
            ))),
        }
    }
}

//! Resizing an image to the input size of a model.

use crate::error::{Error, Result};
use crate::image_io::get_image_size;
use detr_core::Size;
use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use serde::{Deserialize, Serialize};

/// A resize that keeps the aspect ratio: the input size of a model. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resize {
    /// The length of the shorter side in pixels, unless `long_side` forces a smaller one.
    pub short_side: usize,
    /// The maximum length of the longer side, in pixels.
    #[doc(alias = "max_size")]
    pub long_side: usize,
}

impl Default for Resize {
    fn default() -> Self {
        Self { short_side: 800, long_side: 1333 }
    }
}

impl Resize {
    /// The maximum of `long_side`.
    pub const MAX_SIDE: usize = 8192;

    /// Returns `self` if 1 <= `short_side` <= `long_side` <= [`Resize::MAX_SIDE`], or else an
    /// error.
    pub fn check(self) -> Result<Self> {
        let Self { short_side, long_side } = self;
        if (1..=long_side).contains(&short_side) && long_side <= Self::MAX_SIDE {
            return Ok(self);
        }
        Err(Error::Invalid(format!(
            "the image size must satisfy 1 <= `short_side` <= `long_side` <= {}, got {short_side} and {long_side}",
            Self::MAX_SIDE
        )))
    }

    /// Returns a resize with `short_side`, and with `long_side` scaled by the same factor.
    pub fn with_short_side(self, short_side: usize) -> Self {
        Self {
            short_side,
            long_side: self.long_side.saturating_mul(short_side) / self.short_side.max(1),
        }
    }

    /// Returns the maximum side of any output. It exceeds `long_side` by 2%, because the longer
    /// side is computed from the rounded shorter side.
    pub fn get_max_output_side(self) -> usize {
        self.long_side + self.long_side / 50
    }

    /// Returns the output size for an image of size `input`, rounded as in the original
    /// implementation.
    pub fn compute_output_size(self, input: Size) -> Size {
        let input_short = input.width.min(input.height) as f64;
        let input_long = input.width.max(input.height) as f64;
        let mut short = self.short_side as f64;
        if input_long / input_short * short > self.long_side as f64 {
            short = (self.long_side as f64 * input_short / input_long).round_ties_even().max(1.0);
        }
        let long = ((short * input_long / input_short) as usize).min(self.get_max_output_side());
        if input.width < input.height {
            Size::new(short as usize, long)
        } else {
            Size::new(long, short as usize)
        }
    }
}

/// A model's requirements on its input, which apply after a [`Resize`]. The default has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InputFormat {
    /// Whether each image is stretched to a square of [`Resize::short_side`].
    pub square: bool,
    /// Each side is stretched to the nearest positive multiple of this, such as a patch size.
    pub multiple: usize,
    /// Whether the filter of the last resize widens as the image shrinks.
    pub antialias: bool,
}

impl Default for InputFormat {
    fn default() -> Self {
        Self { square: false, multiple: 1, antialias: true }
    }
}

impl InputFormat {
    /// The maximum of `multiple`.
    pub const MAX_MULTIPLE: usize = 1024;

    /// Returns `self` if `multiple` is from 1 to [`InputFormat::MAX_MULTIPLE`], or else an error.
    pub fn check(self) -> Result<Self> {
        let (multiple, limit) = (self.multiple, Self::MAX_MULTIPLE);
        (1..=limit).contains(&multiple).then_some(self).ok_or_else(|| {
            Error::Invalid(format!(
                "`model.input.multiple` must be from 1 to {limit}, got {multiple}"
            ))
        })
    }

    /// Returns the size of the model's input for an image of size `original`.
    pub fn compute_input_size(self, resize: Resize, original: Size) -> Size {
        self.conform_size(resize, resize.compute_output_size(original))
    }

    /// Returns the size that meets the requirements for an image that is already `resized`.
    pub fn conform_size(self, resize: Resize, resized: Size) -> Size {
        let multiple = self.multiple.max(1);
        let conform = |side: usize| {
            let side = if self.square { resize.short_side } else { side };
            ((side + multiple / 2) / multiple).max(1) * multiple
        };
        Size::new(conform(resized.width), conform(resized.height))
    }

    /// Resizes `image` to `size` with this format's bilinear filter.
    pub fn resize_image(self, image: &RgbImage, size: Size) -> Result<RgbImage> {
        let algorithm =
            if self.antialias { ResizeAlg::Convolution } else { ResizeAlg::Interpolation };
        resample_image(image, size, algorithm(FilterType::Bilinear))
    }
}

/// Resizes `image` to `size` with an antialiasing bilinear filter on 8-bit values, as Pillow does.
pub fn resize_image(image: &RgbImage, size: Size) -> Result<RgbImage> {
    InputFormat::default().resize_image(image, size)
}

fn resample_image(image: &RgbImage, size: Size, algorithm: ResizeAlg) -> Result<RgbImage> {
    if size == get_image_size(image) {
        return Ok(image.clone());
    }
    let mut resized = RgbImage::new(size.width as u32, size.height as u32);
    let source = ImageRef::new(image.width(), image.height(), image, PixelType::U8x3)
        .map_err(Error::invalid)?;
    let mut destination =
        Image::from_slice_u8(size.width as u32, size.height as u32, &mut resized, PixelType::U8x3)
            .map_err(Error::invalid)?;
    let options = ResizeOptions::new().resize_alg(algorithm);
    Resizer::new().resize(&source, &mut destination, &options).map_err(Error::invalid)?;
    Ok(resized)
}

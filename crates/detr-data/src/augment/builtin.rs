//! The built-in transforms, which are the steps of the paper's augmentation.

use super::annotated_image::AnnotatedImage;
use super::transform::{Transform, TransformContext};
use crate::error::{Error, Result};
use crate::resize::Resize;
use detr_core::{Registry, Size};
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};

/// The settings give lengths in pixels for this [`Resize::short_side`], and scale with it.
const REFERENCE_SHORT_SIDE: usize = 800;

/// Returns the registry of the built-in transforms: `horizontal-flip`, `random-crop` and
/// `random-resize`.
pub fn create_transform_registry() -> Registry<dyn Transform> {
    let mut registry = Registry::<dyn Transform>::new("transform");
    registry.register::<HorizontalFlip>("horizontal-flip", |config| Box::new(config));
    registry.register::<RandomCrop>("random-crop", |config| Box::new(config));
    registry.register::<RandomResize>("random-resize", |config| Box::new(config));
    registry
}

/// Mirrors the image from left to right.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HorizontalFlip {
    /// The probability of the flip.
    pub probability: f64,
}

impl Default for HorizontalFlip {
    fn default() -> Self {
        Self { probability: 0.5 }
    }
}

impl Transform for HorizontalFlip {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        _: &TransformContext,
        rng: &mut dyn Rng,
    ) -> Result<()> {
        if draw_bernoulli(self.probability, rng) {
            sample.flip_horizontally();
        }
        Ok(())
    }

    fn check_settings(&self) -> Result<()> {
        check_probability("horizontal-flip", self.probability)
    }
}

/// Resizes the image to a random short side, then crops a region of random size and offset.
///
/// Lengths are in pixels for a [`Resize::short_side`] of 800, and scale with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RandomCrop {
    /// The probability of the resize and the crop.
    pub probability: f64,
    /// The short sides to choose from before the crop, each from 1 to 3200.
    pub short_sides: Vec<usize>,
    /// The minimum width and height of the region.
    pub min_side: usize,
    /// The maximum width and height of the region, up to 3200.
    pub max_side: usize,
}

impl RandomCrop {
    /// The resize before the crop is at most this many times as large as that of evaluation. The
    /// original implementation has no limit, so an extreme aspect ratio could exhaust the memory.
    const MAX_SCALE: usize = 4;
}

impl Default for RandomCrop {
    fn default() -> Self {
        Self { probability: 0.5, short_sides: vec![400, 500, 600], min_side: 384, max_side: 600 }
    }
}

impl Transform for RandomCrop {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        context: &TransformContext,
        rng: &mut dyn Rng,
    ) -> Result<()> {
        self.check_settings()?;
        if !draw_bernoulli(self.probability, rng) {
            return Ok(());
        }
        let resize = context.options.resize;
        let short_side = draw_short_side(&self.short_sides, resize, rng);
        let long_side = Self::MAX_SCALE * resize.long_side;
        sample.resize(Resize { short_side, long_side }.compute_output_size(sample.size()))?;
        let [min_side, max_side] =
            [self.min_side, self.max_side].map(|side| scale_length(side, resize));
        let [width, height] = [sample.size().width, sample.size().height]
            .map(|side| rng.random_range(min_side.min(side)..=max_side.min(side)));
        sample.crop_randomly(Size { width, height }, rng)
    }

    fn check_settings(&self) -> Result<()> {
        let &Self { min_side, max_side, .. } = self;
        let limit = Self::MAX_SCALE * REFERENCE_SHORT_SIDE;
        if !(1..=max_side).contains(&min_side) || max_side > limit {
            return Err(Error::Invalid(format!(
                "in the transform `random-crop`: expected 1 <= `min_side` <= `max_side` <= {limit}, got {min_side} and {max_side}"
            )));
        }
        check_probability("random-crop", self.probability)?;
        check_short_sides("random-crop", &self.short_sides, limit)
    }
}

/// Resizes the image to a random short side, with the long side limited as in evaluation.
///
/// Lengths are in pixels for a [`Resize::short_side`] of 800, and scale with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RandomResize {
    /// The short sides to choose from, each from 1 to 800.
    pub short_sides: Vec<usize>,
}

impl Default for RandomResize {
    fn default() -> Self {
        Self { short_sides: (480..=800).step_by(32).collect() }
    }
}

impl Transform for RandomResize {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        context: &TransformContext,
        rng: &mut dyn Rng,
    ) -> Result<()> {
        self.check_settings()?;
        let resize = context.options.resize;
        let short_side = draw_short_side(&self.short_sides, resize, rng);
        sample.resize(Resize { short_side, ..resize }.compute_output_size(sample.size()))
    }

    fn check_settings(&self) -> Result<()> {
        check_short_sides("random-resize", &self.short_sides, REFERENCE_SHORT_SIDE)
    }

    fn sets_output_size(&self) -> bool {
        true
    }
}

/// Returns true with `probability`. The result for a given seed is part of a stored run, and at 0.5
/// it must equal `rng.random::<bool>()`, which `rng.random_bool(0.5)` does not.
fn draw_bernoulli(probability: f64, rng: &mut dyn Rng) -> bool {
    f64::from(rng.next_u32()) >= (1.0 - probability) * 2f64.powi(32)
}

fn draw_short_side(short_sides: &[usize], resize: Resize, rng: &mut dyn Rng) -> usize {
    scale_length(short_sides[rng.random_range(0..short_sides.len())], resize)
}

/// Converts a `length` for [`REFERENCE_SHORT_SIDE`] to one for the short side of `resize`.
fn scale_length(length: usize, resize: Resize) -> usize {
    (length * resize.short_side).div_ceil(REFERENCE_SHORT_SIDE)
}

fn check_probability(kind: &str, probability: f64) -> Result<()> {
    if (0.0..=1.0).contains(&probability) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "in the transform `{kind}`: `probability` must be from 0 to 1, got {probability}"
    )))
}

fn check_short_sides(kind: &str, short_sides: &[usize], limit: usize) -> Result<()> {
    if !short_sides.is_empty() && short_sides.iter().all(|side| (1..=limit).contains(side)) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "in the transform `{kind}`: `short_sides` must list one or more lengths from 1 to {limit}, \
         where {REFERENCE_SHORT_SIDE} stands for `pictures.short_side`, got {short_sides:?}"
    )))
}

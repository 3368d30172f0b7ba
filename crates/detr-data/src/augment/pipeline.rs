//! Applies a list of transforms, and converts the result to a training sample.

use super::annotated_image::{AnnotatedImage, Instance};
use super::transform::{SampleOptions, Transform, TransformContext};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use detr_core::{Corners, Mask, Seed, Size, Target};
use image::RgbImage;
use rand::RngExt;

/// The probability that a sample is cropped to a tile, if the model predicts on tiles.
const TILE_PROBABILITY: f64 = 0.75;

/// A training sample: the input of the model, and its target.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The image, before normalisation.
    #[doc(alias = "image")]
    pub picture: RgbImage,
    /// The objects in the image.
    pub target: Target,
}

/// A sequence of transforms.
///
/// Whatever they do, the short side of a sample is at most that of [`SampleOptions::resize`], and
/// its long side at most that resize's [maximum](crate::Resize::get_max_output_side): a larger
/// image is scaled down. Learned position encodings and memory estimates rely on this. The sample
/// is then stretched to [`SampleOptions::format`].
#[doc(alias = "Compose")]
pub struct Pipeline {
    transforms: Vec<Box<dyn Transform>>,
}

impl Pipeline {
    /// Creates a pipeline that applies `transforms` in order. Fails if a setting is invalid.
    pub fn new(transforms: Vec<Box<dyn Transform>>) -> Result<Self> {
        transforms.iter().try_for_each(|transform| transform.check_settings())?;
        Ok(Self::from_valid(transforms))
    }

    pub(super) fn from_valid(transforms: Vec<Box<dyn Transform>>) -> Self {
        Self { transforms }
    }

    /// Loads and augments image `index` of `dataset`. The result depends only on the arguments.
    pub fn load_sample(
        &self,
        dataset: &dyn Dataset,
        index: usize,
        options: SampleOptions,
        seed: Seed,
    ) -> Result<Sample> {
        let SampleOptions { resize, format, with_masks, tile_side } = options;
        let (context, mut rng) = (TransformContext { dataset, options }, seed.create_rng());
        let mut sample = context.load_image(index)?;
        if tile_side > 0 && rng.random_bool(TILE_PROBABILITY) {
            let Size { width, height } = sample.size();
            sample
                .crop_randomly(Size::new(tile_side.min(width), tile_side.min(height)), &mut rng)?;
        }
        for (transform_index, transform) in self.transforms.iter().enumerate() {
            let result = transform.apply(&mut sample, &context, &mut rng);
            result.and_then(|()| check_sample(&sample, dataset)).map_err(|error| {
                let name = &dataset.record(index).name;
                Error::Invalid(format!("{name}: transform {transform_index} failed: {error}"))
            })?;
        }
        let Size { width, height } = sample.size();
        let is_too_large = width.min(height) > resize.short_side
            || width.max(height) > resize.get_max_output_side();
        let size = match self.transforms.iter().any(|transform| transform.sets_output_size()) {
            true if !is_too_large => format.conform_size(resize, sample.size()),
            _ => format.compute_input_size(resize, sample.size()),
        };
        sample.resize_with(format, size)?;
        Ok(Sample { target: create_target(&sample, with_masks), picture: sample.image })
    }
}

/// Checks the output of a transform, so that a defect in it is not reported by the loss instead.
fn check_sample(sample: &AnnotatedImage, dataset: &dyn Dataset) -> Result<()> {
    let class_count = dataset.categories().len();
    for &Instance { class, bbox, .. } in &sample.instances {
        if class >= class_count {
            return Err(Error::Invalid(format!(
                "class index {class} is out of range for {class_count} classes"
            )));
        }
        let Corners { x0, y0, x1, y1 } = bbox;
        if ![x1 - x0, y1 - y0].iter().all(|side| side.is_finite() && *side >= 0.0) {
            return Err(Error::Invalid(format!(
                "a box must be finite with x0 <= x1 and y0 <= y1, got {bbox:?}"
            )));
        }
    }
    sample.check_sizes()
}

/// Normalises the boxes and computes the masks. Leaves out the objects whose mask was cropped away.
fn create_target(sample: &AnnotatedImage, with_masks: bool) -> Target {
    let (size, mut target) = (sample.size(), Target::default());
    for Instance { class, bbox, mask } in &sample.instances {
        if with_masks {
            let mask = mask.as_ref().map_or(Some(Mask::default()), |mask| mask.to_visible_mask());
            let Some(mask) = mask else { continue };
            target.masks.push(mask);
        }
        target.classes.push(*class);
        target.boxes.push(bbox.scale(1.0 / size.width as f32, 1.0 / size.height as f32).into());
    }
    target
}

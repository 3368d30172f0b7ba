//! The trait of one augmentation step, and its inputs.

use super::annotated_image::AnnotatedImage;
use crate::dataset::Dataset;
use crate::error::Result;
use crate::resize::{InputFormat, Resize};
use rand::Rng;

/// One step of augmentation. A type that also implements serde's traits can be registered, and then
/// listed by its `kind` in a recipe's `train.augment`.
///
/// ```
/// use detr_data::detr_core::{Part, Seed};
/// use detr_data::rand::{Rng, RngExt};
/// use detr_data::*;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Invert {
///     probability: f64,
/// }
///
/// impl Transform for Invert {
///     fn apply(&self, sample: &mut AnnotatedImage, _: &TransformContext, rng: &mut dyn Rng) -> Result<()> {
///         if rng.random::<f64>() < self.probability {
///             image::imageops::invert(&mut sample.image);
///         }
///         Ok(())
///     }
/// }
///
/// let mut registry = create_transform_registry();
/// registry.register::<Invert>("invert", |config| Box::new(config));
/// let parts = vec![Part::new("invert").with("probability", 0.2), Part::new("horizontal-flip")];
/// let pipeline = AugmentConfig::Transforms(parts).build(&registry)?;
///
/// let dataset = ScenesConfig::default().open(Task::Boxes)?.validation()?.dataset;
/// let resize = Resize { short_side: 96, long_side: 96 };
/// let options = SampleOptions { resize, ..Default::default() };
/// let sample = pipeline.load_sample(&*dataset, 0, options, Seed(0))?;
/// assert_eq!(sample.picture.dimensions(), (96, 96));
/// # Ok::<(), Error>(())
/// ```
pub trait Transform: Send + Sync {
    /// Transforms `sample` in place. Its boxes and masks must stay aligned with its image.
    ///
    /// All randomness must come from `rng`, which is seeded by the run's seed, the epoch and the
    /// image index, and shared by the transforms of one sample.
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        context: &TransformContext,
        rng: &mut dyn Rng,
    ) -> Result<()>;

    /// Validates the settings. A pipeline calls it once, when it is built.
    fn check_settings(&self) -> Result<()> {
        Ok(())
    }

    /// Returns whether this transform chooses the size at which the model sees the image. If no
    /// transform of a pipeline does, the pipeline ends with the resize of evaluation.
    fn sets_output_size(&self) -> bool {
        false
    }
}

/// The options of a training sample that depend on the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleOptions {
    /// The image size of evaluation, which is also the maximum size of a sample.
    pub resize: Resize,
    /// The model's requirements on the final size.
    pub format: InputFormat,
    /// Whether to load masks. An object without a segmentation then gets an empty mask.
    pub with_masks: bool,
    /// The side of the tiles that the model also predicts on, in pixels, or 0 for none. With tiles,
    /// 75% of the samples are cropped to a random tile before the first transform.
    pub tile_side: usize,
}

/// The inputs of a [`Transform`] besides its sample.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct TransformContext<'a> {
    /// The split that the sample is from.
    pub dataset: &'a dyn Dataset,
    /// The options of the sample.
    pub options: SampleOptions,
}

impl TransformContext<'_> {
    /// Loads image `index` of the data set at its original size, untransformed, as a mosaic or a
    /// copy-paste needs. It has masks if the sample has.
    pub fn load_image(&self, index: usize) -> Result<AnnotatedImage> {
        AnnotatedImage::load(self.dataset, index, self.options.with_masks)
    }
}

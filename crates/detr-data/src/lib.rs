//! Data sets, augmentation, and COCO's metrics: AP and PQ. This crate uses no tensor library.
//!
//! ```
//! use detr_data::{Augment, DatasetConfig, Resize, ScenesConfig, Task, score};
//!
//! let splits = ScenesConfig { train: 10, validation: 10, ..Default::default() }.open(Task::Boxes)?;
//! let scenes = splits.validation()?.dataset;
//!
//! let resize = Resize { short_side: 128, long_side: 128 };
//! let sample = Augment::Flip.sample(&*scenes, 0, resize, false, detr_data::detr_core::Seed(0))?;
//! assert_eq!(sample.picture.dimensions(), (128, 128));
//!
//! // The ground truth, scored as detections, has an AP of 1.
//! let perfect: Vec<Vec<_>> = (0..scenes.len())
//!     .map(|index| scenes.record(index).objects.iter().map(|object| score::Found::boxed(object.class, 1.0, object.bbox)).collect())
//!     .collect();
//! assert!(score::box_ap(&*scenes, &perfect, 100)?.ap > Some(0.999));
//! # Ok::<(), detr_data::Error>(())
//! ```
//!
//! To add a data source, implement [`Dataset`] and [`DatasetConfig`]. To add an augmentation,
//! implement [`Transform`].

mod augment;
pub mod coco;
mod config;
mod dataset;
mod directory;
mod error;
pub mod files;
mod geometry;
mod image_io;
mod names;
mod number;
mod raw;
mod resize;
mod scenes;
pub mod score;
mod splits;
mod stats;

pub use augment::{
    AnnotatedImage, Augment, AugmentConfig, HorizontalFlip, Instance, LazyMask, Pipeline,
    RandomCrop, RandomResize, Sample, SampleOptions, Transform, TransformContext,
    create_transform_registry,
};
pub use config::DatasetConfig;
pub use dataset::{Dataset, Object, Record, Segmentation, Task};
pub use detr_core;
pub use directory::DirectoryConfig;
pub use error::{Error, Result};
pub use image::{self, RgbImage};
pub use image_io::{
    MAX_PIXEL_COUNT, get_image_size, has_image_extension, read_image_size, read_picture,
};
pub use names::match_classes;
pub use rand;
pub use resize::{InputFormat, Resize, resize_image};
pub use scenes::{ScenesConfig, Style};
pub use splits::{HoldOut, Split, Splits};
pub use stats::{DatasetStats, ObjectDistribution};

use detr_core::Registry;

/// The `kind` of a data set on disk, which `--data` selects.
pub const DIRECTORY_KIND: &str = "folder";

/// Returns the registry of the built-in data sets: `folder` and `scenes`.
pub fn create_dataset_registry() -> Registry<dyn DatasetConfig> {
    let mut registry = Registry::<dyn DatasetConfig>::new("data set");
    registry.register::<DirectoryConfig>(DIRECTORY_KIND, |config| Box::new(config));
    registry.register::<ScenesConfig>("scenes", |config| Box::new(config));
    registry
}

//! The DETR object detector (Carion et al. 2020): the assembled model, its weights, and prediction.
//!
//! ```no_run
//! let predictor = detr::Predictor::load("facebook/detr-resnet-50")?;
//! let image = detr::read_picture("photo.jpg")?;
//! for detection in predictor.predict(&image)?.detections {
//!     println!("{} {:.2} {:?}", predictor.label(&detection), detection.score, detection.bbox);
//! }
//! # Ok::<(), detr::Error>(())
//! ```
//!
//! A model is described by a [`Blueprint`], whose parts are looked up by name in [`Parts`]:
//!
//! ```
//! use detr::{Blueprint, Parts, candle_core::Device, detr_core::{Part, Seed}, detr_nn::Params};
//!
//! let mut blueprint = Blueprint::coco();
//! blueprint.model.encoder = Part::new("transformer").with("layers", 0);
//!
//! let params = Params::new(Seed(0), &Device::Cpu);
//! let _model = blueprint.build(&Parts::default(), params.builder())?;
//! let trainable: usize = params.trainable().iter().map(|(_, weight)| weight.elem_count()).sum();
//! assert_eq!(trainable, 33_411_936);
//! # Ok::<(), detr::Error>(())
//! ```

mod attention;
mod blueprint;
mod coco_classes;
mod config;
mod error;
mod finite;
mod introspection;
mod model;
mod parts;
mod postprocess;
mod predictor;
mod prefixes;
mod raw_output;
mod settings;
mod tiles;
mod weights;
mod zero_ablation;

pub use attention::AttentionWeights;
pub use blueprint::{Blueprint, Thresholds};
pub use config::{ModelConfig, SublayersConfig};
pub use detr_data::{RgbImage, read_picture};
pub use error::{Error, Result};
pub use finite::check_finite;
pub use model::{Detr, Output};
pub use parts::Parts;
pub use predictor::{Prediction, Predictor};
pub use prefixes::{
    OPTIONAL_PREFIXES, get_part_prefix, is_backbone_parameter, is_mask_head_parameter,
};
pub use raw_output::RawOutput;
pub use settings::ChangedSetting;
pub use tiles::check_tile_count;
pub use weights::{Initialisation, InitialisedModel, RELEASED_WEIGHTS, TensorFile, Weights};
pub use zero_ablation::{ZeroAblation, format_all_layers_pattern};
pub use {
    candle_core, candle_nn, detr_backbone, detr_core, detr_data, detr_nn, detr_panoptic,
    detr_transformer,
};

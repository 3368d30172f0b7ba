use crate::coco_classes;
use crate::config::ModelConfig;
use crate::error::{Error, Result};
use crate::model::{Detr, list_mask_levels};
use crate::parts::Parts;
use crate::prefixes::{BACKBONE, DECODER, ENCODER, MASK_HEAD, NECK, POSITION};
use crate::tiles::check_tile_size;
use candle_core::Shape;
use candle_nn::VarBuilder;
use detr_core::Category;
use detr_data::{HoldOut, Resize, Task};
use detr_transformer::{Dimensions, LayerConfig};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The complete description of a model, without its weights. Each weight file stores its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[doc(alias = "DetrConfig")]
pub struct Blueprint {
    /// The architecture.
    pub model: ModelConfig,
    /// The task that the model was trained for.
    pub task: Task,
    /// The size to which input images are resized.
    #[serde(rename = "pictures")]
    pub resize: Resize,
    /// The category of each class logit.
    pub categories: Vec<Category>,
    /// The score thresholds that training selected.
    #[serde(default)]
    pub thresholds: Thresholds,
    /// How validation images were held out of its training, if the data had no `val` split.
    #[serde(default = "get_format_1_hold_out")]
    pub hold_out: HoldOut,
}

/// Returns the hold-out method of files that do not store one.
pub(crate) fn get_format_1_hold_out() -> HoldOut {
    HoldOut::Shuffle
}

/// A trained model's score thresholds. Imported and format-1 weights have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// The initial [`Predictor::threshold`](crate::Predictor::threshold).
    pub detection: Option<f32>,
    /// The initial [`Predictor::panoptic_threshold`](crate::Predictor::panoptic_threshold).
    pub panoptic: Option<f32>,
}

impl Blueprint {
    /// Returns the paper's detector, with a class for each of COCO's 91 category ids.
    pub fn coco() -> Self {
        Self {
            model: ModelConfig::default(),
            task: Task::Boxes,
            resize: Resize::default(),
            categories: coco_classes::create_categories(coco_classes::DETECTION_CLASS_COUNT),
            thresholds: Thresholds::default(),
            hold_out: HoldOut::default(),
        }
    }

    /// Whether the class at `index` is an id that COCO does not use, and so is never predicted.
    pub fn is_unused_class(&self, index: usize) -> bool {
        coco_classes::is_unused(&self.categories, index)
    }

    /// Builds the model, with parameters from `vb`.
    pub fn build(&self, parts: &Parts, vb: VarBuilder) -> Result<Detr> {
        let configs = self.model.parse_parts(parts)?;
        if self.model.top_k == 0 {
            return Err(Error::Invalid("`model.top` must be at least 1, got 0".into()));
        } else if self.categories.is_empty() {
            return Err(Error::Invalid("a model needs at least one class, got 0".into()));
        }
        check_tile_size(self.model.tile_size, configs.mask_head.is_some())?;

        let Dimensions { width, heads, .. } = self.model.transformer;
        let backbone = configs.backbone.build(vb.pp(BACKBONE))?;
        let neck = configs.neck.build(&backbone.levels(), width, vb.pp(NECK))?;
        let strides = neck.list_strides();
        let Some(&min_stride) = strides.iter().min() else {
            return Err(Error::Invalid(
                "`model.neck` must return at least one level, got 0".into(),
            ));
        };
        let max_side =
            self.resize.check()?.get_max_output_side() + self.model.input.check()?.multiple - 1;
        let max_side = max_side.div_ceil(min_stride.max(1));
        let layers = LayerConfig { level_count: strides.len(), ..configs.layers };
        let mask_levels = list_mask_levels(&*backbone, &*neck);
        Ok(Detr {
            backbone,
            neck,
            position: configs.position.build(width, max_side, vb.pp(POSITION))?,
            encoder: configs.encoder.build_with_layers(&layers, vb.pp(ENCODER))?,
            decoder: configs.decoder.build_with_layers(
                &layers,
                self.categories.len(),
                vb.pp(DECODER),
            )?,
            mask_head: (configs.mask_head)
                .map(|head| head.build(&mask_levels, width, heads, vb.pp(MASK_HEAD)))
                .transpose()?,
        })
    }

    /// Returns the shape of each of the model's parameters and buffers, without allocating them.
    pub fn list_parameter_shapes(&self, parts: &Parts) -> Result<BTreeMap<String, Shape>> {
        let (result, shapes) = detr_nn::list_shapes(|vb| self.build(parts, vb).map(drop));
        result.map(|()| shapes)
    }
}

//! transformers' models with deformable attention. Each is a set of built-in parts with other names.

mod deformable_detr;
mod names;
mod rf_detr;

use super::transformers_config::ConfigFile;
use crate::config::ModelConfig;
use crate::error::Result;
use candle_core::Tensor;
use serde_json::Value;
use std::collections::BTreeMap;

pub type Tensors = BTreeMap<String, Tensor>;

/// The conversions between one model type of transformers and this project's parts.
pub trait Family {
    /// Returns the `model_type` of its config.
    fn get_model_type(&self) -> &'static str;

    /// Returns the prefix of its class names.
    fn get_class_prefix(&self) -> &'static str;

    /// Returns a model with the kinds of parts that the family has.
    fn create_base_model(&self) -> ModelConfig;

    /// Returns the model of `config`, and `tensors` with this project's names and layouts.
    fn import_model(&self, config: &ConfigFile, tensors: Tensors)
    -> Result<(ModelConfig, Tensors)>;

    /// The inverse of [`Family::import_model`], for a `model` with the base model's kinds of parts,
    /// as JSON with its defaults filled in. Settings that the config has no field for are ignored.
    fn export_model(&self, model: &Value, tensors: Tensors) -> Result<(Value, Tensors)>;
}

/// Returns the family whose config has this `model_type`.
pub fn find_by_model_type(model_type: &Value) -> Option<&'static dyn Family> {
    let families: [&dyn Family; _] = [&deformable_detr::DeformableDetr, &rf_detr::RfDetr];
    families.into_iter().find(|family| model_type == family.get_model_type())
}

/// Returns the only family that may be able to express `model`, if there is one.
pub fn find_for_model(model: &ModelConfig) -> Option<&'static dyn Family> {
    match (model.sublayers.cross_attention.kind.as_str(), model.backbone.kind.as_str()) {
        ("deformable", "vit") => Some(&rf_detr::RfDetr),
        ("deformable", _) => Some(&deformable_detr::DeformableDetr),
        _ => None,
    }
}

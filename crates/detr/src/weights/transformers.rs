//! Imports a model that transformers has saved.

use super::Weights;
use super::families::{self, Family};
use super::preprocessor;
use super::pytorch::{self, ExplicitSettings};
use super::transformers_config::ConfigFile;
use super::transformers_names::import_name;
use crate::blueprint::{Blueprint, Thresholds};
use crate::coco_classes;
use crate::error::Result;
use candle_core::Tensor;
use detr_core::Category;
use detr_data::{Error, HoldOut, Task, files};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

/// The default of `temperature_height` and `temperature_width`.
const DAB_TEMPERATURE: f64 = 20.0;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    id2label: BTreeMap<usize, String>,
    detr_rust: Option<ExportMetadata>,
}

/// The fields that an export adds to the config, so that importing it again loses nothing.
#[derive(Serialize, Deserialize)]
pub struct ExportMetadata {
    pub format: u32,
    pub task: Task,
    pub categories: Vec<Category>,
    #[serde(default)]
    pub thresholds: Thresholds,
    #[serde(default = "crate::blueprint::get_format_1_hold_out")]
    pub hold_out: HoldOut,
    /// `model.top`, if it is known.
    #[serde(rename = "top")]
    pub top_k: Option<usize>,
}

/// Converts the `tensors` of the file at `path`, with the `config.json` in the same directory.
pub fn import_weights(path: &Path, tensors: BTreeMap<String, Tensor>) -> Result<Weights> {
    let config_path = path.with_file_name("config.json");
    let is_class_head =
        |name: &String| name.contains("class_labels_classifier.") || name.contains("class_embed.");
    if !tensors.keys().any(is_class_head) {
        return Err(
            Error::file(path, "does not hold a DETR: it has no `class_labels_classifier`").into()
        );
    }
    let (config, file): (Config, _) =
        (files::read_json(&config_path)?, ConfigFile::read(&config_path)?);
    if config.detr_rust.as_ref().is_some_and(|metadata| metadata.format > super::FORMAT) {
        return Err(file.create_field_error("detr_rust.format", format!("up to {}", super::FORMAT)));
    }
    let mut weights = match families::find_by_model_type(file.get("model_type")) {
        Some(family) => import_family(family, &file, tensors)?,
        None => import_detr(path, &file, tensors)?,
    };
    let blueprint = &mut weights.blueprint;
    if let Some(id) = config.id2label.keys().find(|&&id| id >= blueprint.categories.len()) {
        let reason = format!(
            "`id2label` has the id {id}, but the weights have {} classes",
            blueprint.categories.len()
        );
        return Err(Error::file(&config_path, reason).into());
    }
    for (id, category) in blueprint.categories.iter_mut().enumerate() {
        category.name = config.id2label.get(&id).cloned().unwrap_or_else(|| format!("LABEL_{id}"));
    }
    // The model may have been given other classes in transformers since it was exported.
    let list_names = |categories: &[Category]| {
        categories.iter().map(|category| category.name.clone()).collect::<Vec<_>>()
    };
    if let Some(metadata) = config
        .detr_rust
        .filter(|metadata| list_names(&metadata.categories) == list_names(&blueprint.categories))
    {
        (blueprint.task, blueprint.categories) = (metadata.task, metadata.categories);
        (blueprint.thresholds, blueprint.hold_out) = (metadata.thresholds, metadata.hold_out);
        blueprint.model.top_k = metadata.top_k.unwrap_or(blueprint.model.top_k);
    }
    (blueprint.resize, blueprint.model.input.square) =
        preprocessor::read_resize(&path.with_file_name(preprocessor::FILE_NAME))?;
    Ok(weights)
}

/// Converts a DETR, a Conditional DETR or a DAB-DETR, whose `tensors` were read from `path`.
fn import_detr(
    path: &Path,
    file: &ConfigFile,
    tensors: BTreeMap<String, Tensor>,
) -> Result<Weights> {
    let model_type = file.get("model_type").as_str().unwrap_or_default();
    if !["detr", "conditional_detr", "dab-detr"].contains(&model_type) {
        let supported = "detr, conditional_detr, dab-detr, deformable_detr or rf_detr";
        return Err(file.create_field_error("model_type", supported));
    }
    let heads = file.get_count("decoder_attention_heads", 8)? as usize;
    let settings = ExplicitSettings { heads, dilated: file.is_dilated() };
    let mut weights =
        pytorch::infer_weights(path, pytorch::import_tensors(tensors, import_name)?, settings)?;
    let model = &mut weights.blueprint.model;
    model.transformer.dropout = file.get("dropout").as_f64().unwrap_or(model.transformer.dropout);
    if model_type == "dab-detr" {
        let temperature = file.get("temperature_height").as_f64().unwrap_or(DAB_TEMPERATURE);
        model.position.settings.insert("temperature".into(), temperature.into());
    }
    file.check_model(&weights.blueprint).map(|()| weights)
}

fn import_family(
    family: &dyn Family,
    file: &ConfigFile,
    tensors: BTreeMap<String, Tensor>,
) -> Result<Weights> {
    let (model, tensors) = family.import_model(file, tensors)?;
    let names = ["decoder.class_head.bias", "decoder.layers.0.class_head.bias"];
    let Some(bias) = names.iter().find_map(|&name| tensors.get(name)) else {
        return Err(file.create_error(format!(
            "the weights are not those of a `{}ForObjectDetection`",
            family.get_class_prefix()
        )));
    };
    let categories = coco_classes::create_categories(bias.elem_count());
    Ok(Weights { blueprint: Blueprint { model, categories, ..Blueprint::coco() }, tensors })
}

//! Exports a directory that transformers loads with `from_pretrained`.

use super::families::{self, Family, Tensors};
use super::transformers::ExportMetadata;
use super::transformers_config::ConfigFile;
use super::{Weights, pytorch, transformers_names};
use crate::blueprint::Blueprint;
use crate::config::{ModelConfig, PartConfigs};
use crate::error::{Error, Result};
use crate::parts::Parts;
use crate::settings::ChangedSetting;
use detr_core::{Part, Size, format_truncated_list};
use detr_data::{InputFormat, files};
use detr_nn::Transfer;
use detr_transformer::NormPlacement;
use serde_json::{Value, json};
use std::path::Path;

impl Weights {
    /// The files that [`Weights::export`] writes.
    pub const EXPORT_FILE_NAMES: [&str; 3] =
        [super::HUB_FILE, super::preprocessor::FILE_NAME, "config.json"];

    /// Writes the model into `directory` in the layout of transformers' DETR, or with deformable
    /// attention of its Deformable DETR or RF-DETR. A setting that this cannot express is an error
    /// that names it, as is a missing or non-finite tensor, and then nothing is written.
    pub fn export(&self, directory: &Path, parts: &Parts) -> Result<()> {
        let mut blueprint = self.blueprint.clone();
        blueprint.model.fill_defaults(parts)?;
        let configs = blueprint.model.parse_parts(parts)?;
        let mut tensors = self.tensors.clone();
        tensors.retain(|name, _| configs.get_transfer(name) != Transfer::TrainingOnly);
        let family = families::find_for_model(&blueprint.model);
        let class_prefix = family.map_or("Detr", Family::get_class_prefix);
        let (mut config, tensors) = match family {
            Some(family) => self.convert_to_family(family, &blueprint.model, tensors, parts)?,
            None => {
                check_supported("DETR", self.list_unsupported_settings(&blueprint.model, parts)?)?;
                self.validate(parts)?;
                let with_masks = blueprint.model.masks.is_some();
                let convert = |(name, tensor): (&String, _)| {
                    Ok((
                        transformers_names::export_name(name, with_masks),
                        pytorch::export_tensor(name, tensor)?,
                    ))
                };
                (
                    create_config(&blueprint.model, &configs),
                    tensors.iter().map(convert).collect::<Result<_>>()?,
                )
            }
        };
        add_metadata(&mut config, &blueprint);

        let [weights, preprocessor, config_path] =
            Self::EXPORT_FILE_NAMES.map(|name| directory.join(name));
        std::fs::create_dir_all(directory)
            .map_err(|error| detr_data::Error::file(directory, error))?;
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        files::replace_atomically(&weights, |temporary_path| {
            safetensors::serialize_to_file(&tensors, Some(metadata), temporary_path)
        })?;
        let (resize, input) = (blueprint.resize, blueprint.model.input);
        let size = match input.conform_size(resize, Size::default()).width {
            side if input.square => json!({ "height": side, "width": side }),
            _ => json!({ "shortest_edge": resize.short_side, "longest_edge": resize.long_side }),
        };
        let processor = json!({ "image_processor_type": format!("{class_prefix}ImageProcessor"), "size": size });
        files::write(&preprocessor, format!("{processor:#}"))?;
        Ok(files::write(&config_path, format!("{config:#}"))?)
    }

    /// Returns the config and the `tensors` of `model` in the layout of `family`. The result is
    /// imported again, to find the settings that it lost.
    fn convert_to_family(
        &self,
        family: &dyn Family,
        model: &ModelConfig,
        tensors: Tensors,
        parts: &Parts,
    ) -> Result<(Value, Tensors)> {
        let (name, base) = (family.get_class_prefix(), family.create_base_model());
        let mut unsupported = list_unsupported_inputs(model, &base);
        let base_parts = base.list_parts();
        for (key, part) in model.list_parts() {
            if !base_parts.iter().any(|(base_key, base)| *base_key == key && base.kind == part.kind)
            {
                unsupported.push(format!("model.{key}.kind = \"{}\"", part.kind));
            }
        }
        check_supported(name, unsupported)?;
        self.validate(parts)?;
        let (mut config, tensors) = family.export_model(&json!(model), tensors)?;
        config["model_type"] = family.get_model_type().into();
        config["architectures"] = json!([format!("{name}ForObjectDetection")]);
        let file = ConfigFile { root: config, path: Path::new(Self::EXPORT_FILE_NAMES[2]) };
        let changes = model.list_changes(&family.import_model(&file, tensors.clone())?.0, parts)?;
        check_supported(name, changes.iter().map(ChangedSetting::format_request).collect())?;
        Ok((file.root, tensors))
    }

    /// Lists the settings of `model`, whose defaults are filled in, that differ from the paper's and
    /// that transformers' config has no field for.
    fn list_unsupported_settings(&self, model: &ModelConfig, parts: &Parts) -> Result<Vec<String>> {
        let (dimensions, configs) = (model.transformer, model.parse_parts(parts)?);
        let masks = Some(pytorch::create_mask_head(dimensions.width));
        let mut supported = ModelConfig { masks, ..ModelConfig::default() };
        if model.position.kind == "learned" {
            supported.position = Part::new("learned");
        }
        supported.fill_defaults(parts)?;
        let mut unsupported = list_unsupported_inputs(model, &supported);
        for ((name, actual), (_, expected)) in
            model.list_parts().into_iter().zip(supported.list_parts())
        {
            if actual.kind != expected.kind {
                unsupported.push(format!("model.{name}.kind = \"{}\"", actual.kind));
                continue;
            }
            let exportable_keys = match name {
                "backbone" => configs.backbone.list_exportable_keys(),
                "position" => configs.position.list_exportable_keys(),
                "encoder" => configs.encoder.list_exportable_keys(),
                "decoder" => configs.decoder.list_exportable_keys(),
                _ => &[],
            };
            let changed = actual.settings.iter().filter(|(key, value)| {
                expected.settings.get(*key) != Some(value)
                    && !exportable_keys.contains(&key.as_str())
            });
            unsupported.extend(changed.map(|(key, value)| format!("model.{name}.{key} = {value}")));
        }
        let entries =
            self.tensors.get("position.rows.table").map(|table| table.dim(0)).transpose()?;
        let others = [
            (dimensions.norm == NormPlacement::Pre, "model.transformer.norm = \"pre\""),
            (dimensions.prelu, "model.transformer.prelu = true"),
            (model.fused_maps, "model.fused_maps = true"),
            (dimensions.feed_forward == 0, "model.transformer.feed_forward = 0"),
            (entries.is_some_and(|entries| entries != 50), "other than 50 model.position.entries"),
        ];
        unsupported.extend(
            others.iter().filter(|(applies, _)| *applies).map(|(_, setting)| setting.to_string()),
        );
        Ok(unsupported)
    }
}

/// Returns an error if the model type `name` cannot express some settings, the `unsupported` ones.
fn check_supported(name: &str, unsupported: Vec<String>) -> Result<()> {
    if unsupported.is_empty() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "transformers' {name} cannot express {}",
        format_truncated_list(unsupported, 20)
    )))
}

/// Lists the preprocessing settings of `model` that the image processor of `base` cannot follow.
fn list_unsupported_inputs(model: &ModelConfig, base: &ModelConfig) -> Vec<String> {
    let InputFormat { square, multiple, antialias } = model.input;
    let settings = [
        (model.tile_size > 0, "model.tile".into()),
        (antialias != base.input.antialias, format!("model.input.antialias = {antialias}")),
        // transformers' vision transformer partitions only square images into windows correctly.
        (
            !square && (multiple > 1 || model.backbone.kind == "vit"),
            "model.input.square = false".into(),
        ),
    ];
    settings.into_iter().filter_map(|(applies, setting)| applies.then_some(setting)).collect()
}

/// Returns the fields of `config.json` that describe a DETR.
fn create_config(model: &ModelConfig, configs: &PartConfigs) -> Value {
    let (dimensions, backbone) = (model.transformer, &model.backbone.settings);
    json!({
        "model_type": "detr",
        "architectures": [if model.masks.is_some() { "DetrForSegmentation" } else { "DetrForObjectDetection" }],
        "backbone": format!("resnet{}", backbone["depth"]),
        "use_timm_backbone": true,
        "use_pretrained_backbone": false,
        "dilation": backbone["dilated"],
        "position_embedding_type": model.position.kind,
        "d_model": dimensions.width,
        "encoder_layers": configs.encoder.count_attention_layers(),
        "decoder_layers": configs.decoder.count_attention_layers(),
        "encoder_attention_heads": dimensions.heads,
        "decoder_attention_heads": dimensions.heads,
        "encoder_ffn_dim": dimensions.feed_forward,
        "decoder_ffn_dim": dimensions.feed_forward,
        "num_queries": configs.decoder.queries(),
        "activation_function": "relu",
        "dropout": dimensions.dropout,
        // With it on, transformers feeds the shared norm into the next layer, and the logits change.
        "auxiliary_loss": false,
    })
}

/// Adds the class names to `config`, and what importing it again would otherwise lose.
fn add_metadata(
    config: &mut Value,
    Blueprint { model, task, categories, thresholds, hold_out, .. }: &Blueprint,
) {
    let iter_names = || categories.iter().map(|category| category.name.clone()).enumerate();
    config["id2label"] = iter_names().map(|(id, name)| (id.to_string(), name)).collect();
    config["label2id"] = iter_names().map(|(id, name)| (name, id)).collect();
    config["detr_rust"] = json!(ExportMetadata {
        format: super::FORMAT,
        task: *task,
        categories: categories.clone(),
        thresholds: *thresholds,
        hold_out: *hold_out,
        top_k: Some(model.top_k),
    });
}

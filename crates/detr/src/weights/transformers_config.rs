//! Checks the fields of transformers' config files against the model that is built from them.
//!
//! Fields that act only in training, such as loss coefficients, are a recipe's concern. Fields that
//! transformers does not know have no effect there either.

use crate::blueprint::Blueprint;
use crate::error::{Error, Result};
use detr_data::files;
use serde_json::{Value, json};
use std::fmt::Display;
use std::path::Path;

const MAX_COUNT: i64 = 1 << 16;

/// A JSON config file.
pub struct ConfigFile<'a> {
    pub root: Value,
    pub path: &'a Path,
}

impl<'a> ConfigFile<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        Ok(Self { root: Value::Object(files::read_json(path)?), path })
    }

    /// Returns the value at a dotted `key`, or null.
    pub fn get(&self, key: &str) -> &Value {
        key.split('.').fold(&self.root, |value, name| &value[name])
    }

    /// Returns the count at a dotted `key`, or `default` if the field is not set.
    pub fn get_count(&self, key: &str, default: i64) -> Result<i64> {
        let count = if self.get(key).is_null() { Some(default) } else { self.get(key).as_i64() };
        count.filter(|count| (0..=MAX_COUNT).contains(count)).ok_or_else(|| {
            self.create_field_error(key, format!("an integer from 0 to {MAX_COUNT}"))
        })
    }

    /// Returns whether the ResNet's last stage is dilated. transformers' own ResNet ignores `dilation`.
    pub fn is_dilated(&self) -> bool {
        let stride_keys = ["backbone_config.output_stride", "backbone_kwargs.output_stride"];
        self.get("backbone_config.model_type") != "resnet"
            && (self.get("dilation") == true || stride_keys.iter().any(|key| self.get(key) == 16))
    }

    /// Returns an error that names the file.
    pub fn create_error(&self, reason: String) -> Error {
        detr_data::Error::file(self.path, reason).into()
    }

    /// Returns the error for a field whose value is not `expected`.
    pub fn create_field_error(&self, key: &str, expected: impl Display) -> Error {
        self.create_error(format!("`{key}` is {}, but only {expected} is supported", self.get(key)))
    }

    /// Returns an error for the first field that is set and differs from its expected value.
    pub fn require_values(
        &self,
        expected: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> Result<()> {
        let differs = |(key, expected): &(&str, Value)| {
            !self.get(key).is_null() && !is_close(self.get(key), expected)
        };
        match expected.into_iter().find(differs) {
            Some((key, expected)) => {
                Err(self.create_field_error(key, format!("{expected}, for these weights,")))
            }
            None => Ok(()),
        }
    }

    /// Checks `config.json` against `blueprint`, whose settings were derived from the tensors.
    pub fn check_model(&self, blueprint: &Blueprint) -> Result<()> {
        let (model, dimensions) = (&blueprint.model, blueprint.model.transformer);
        let (encoder, decoder) = (json!(model.encoder), json!(model.decoder));
        let model_type = match (decoder["conditional"] == true, decoder["anchors"] == true) {
            (false, _) => "detr",
            (true, false) => "conditional_detr",
            (true, true) => "dab-detr",
        };
        let has_encoder = encoder["layers"] != 0;
        self.require_values(
            has_encoder.then(|| ("encoder_ffn_dim", json!(dimensions.feed_forward))),
        )?;
        self.require_values([
            ("model_type", json!(model_type)),
            ("d_model", json!(dimensions.width)),
            ("hidden_size", json!(dimensions.width)),
            ("encoder_layers", encoder["layers"].clone()),
            ("decoder_layers", decoder["layers"].clone()),
            ("decoder_ffn_dim", json!(dimensions.feed_forward)),
            ("encoder_attention_heads", json!(dimensions.heads)),
            ("num_queries", decoder["queries"].clone()),
            ("num_labels", json!(blueprint.categories.len())),
            ("num_channels", json!(3)),
            ("activation_function", json!(if dimensions.prelu { "prelu" } else { "relu" })),
            ("position_embedding_type", json!(model.position.kind)),
            ("sine_position_embedding_scale", json!(std::f64::consts::TAU)),
            ("normalize_before", json!(false)),
            ("keep_query_pos", json!(false)),
            ("num_patterns", json!(0)),
            ("query_dim", json!(4)),
        ])?;
        if model_type == "dab-detr" {
            let temperature = json!(model.position)["temperature"].take();
            self.require_values([("temperature_width", temperature)])?;
        } else if self.get("auxiliary_loss") == true {
            let expected = "false (with true, transformers feeds the decoder's last norm into each next layer, which DETR does not)";
            return Err(self.create_field_error("auxiliary_loss", expected));
        }
        self.check_backbone(&json!(model.backbone))
    }

    /// Checks the fields that describe the ResNet against `backbone`, its settings as JSON.
    pub fn check_backbone(&self, backbone: &Value) -> Result<()> {
        let (depth, stride) =
            (&backbone["depth"], if backbone["dilated"] == true { 16 } else { 32 });
        self.require_values([
            ("backbone_config.hidden_act", json!("relu")),
            ("backbone_config.num_channels", json!(3)),
            ("backbone_config.downsample_in_bottleneck", json!(false)),
            ("backbone_config.downsample_in_first_stage", json!(false)),
            ("backbone_config.output_stride", json!(stride)),
            ("backbone_kwargs.output_stride", json!(stride)),
        ])?;
        let kind = self.get("backbone_config.model_type");
        if kind.as_str().is_some_and(|kind| !["resnet", "timm_backbone"].contains(&kind)) {
            return Err(self.create_field_error("backbone_config.model_type", "a ResNet"));
        }
        // `backbone_config` takes precedence. Names are timm's, with an optional tag, or Hub ids.
        let key = if kind.is_null() { "backbone" } else { "backbone_config.backbone" };
        let name = self.get(key).as_str().map(|name| name.replace('-', ""));
        let expected = format!("resnet{depth}");
        if name.is_some_and(|name| {
            !name.split(['/', '.']).any(|component| component.trim_start_matches("tv_") == expected)
        }) {
            return Err(self.create_field_error(key, format!("{expected}, for these weights,")));
        }
        Ok(())
    }
}

/// Equality, with numbers compared to the precision of f32.
fn is_close(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_close(a, b))
        }
        _ => match actual.as_f64().zip(expected.as_f64()) {
            Some((a, b)) => (a - b).abs() <= 1e-6 * b.abs(),
            None => actual == expected,
        },
    }
}

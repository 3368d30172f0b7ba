//! The settings in which two models differ.

use crate::config::{ModelConfig, PartConfigs};
use crate::error::{Error, Result};
use crate::parts::Parts;
use detr_nn::SettingEffect;
use serde_json::Value;
use std::fmt;

/// A setting that differs between trained weights and the model that they are loaded into.
#[derive(Clone, Debug, PartialEq)]
pub struct ChangedSetting {
    /// Its dotted key in a recipe, such as `model.backbone.dilated`.
    pub key: String,
    trained: Value,
    requested: Value,
    effect: SettingEffect,
}

impl ChangedSetting {
    /// Whether the trained backbone's tensors cannot initialise the new backbone.
    pub fn replaces_backbone(&self) -> bool {
        self.effect == SettingEffect::ReplacesBackbone
    }

    /// Whether the trained class head's rows cannot initialise the new class head.
    pub fn replaces_class_head(&self) -> bool {
        self.effect == SettingEffect::ReplacesClassHead
    }

    /// Returns `KEY = VALUE`, with the value that differs from the weights'.
    pub(crate) fn format_request(&self) -> String {
        format!("{} = {}", self.key, self.requested)
    }

    /// Whether it is a setting of the mask head, and so leaves the detector unchanged.
    pub fn is_in_mask_head(&self) -> bool {
        self.key.starts_with("model.masks.")
    }
}

impl fmt::Display for ChangedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, trained, requested, .. } = self;
        write!(f, "`{key}` is {trained} in the weights and {requested} in the recipe")
    }
}

impl ModelConfig {
    /// Lists the settings in which this model is another architecture than `trained`. A part of
    /// another `kind` counts once. A mask head that only one of the two has does not count.
    pub fn list_changes(&self, trained: &Self, parts: &Parts) -> Result<Vec<ChangedSetting>> {
        let to_tree = |model: &Self| {
            let mut model = model.clone();
            model.fill_defaults(parts)?;
            serde_json::to_value(model).map_err(|error| Error::Invalid(error.to_string()))
        };
        let differences = compare_trees("model", &to_tree(trained)?, &to_tree(self)?);
        let configs = self.parse_parts(parts)?;
        let changes = differences.into_iter().map(|(key, trained, requested)| ChangedSetting {
            effect: get_setting_effect(&configs, &key),
            key,
            trained,
            requested,
        });
        Ok(changes.filter(|change| change.effect != SettingEffect::Compatible).collect())
    }
}

/// Returns the effect of a change of the dotted `key`, as the part that owns it reports it.
fn get_setting_effect(configs: &PartConfigs, key: &str) -> SettingEffect {
    match key.splitn(3, '.').skip(1).collect::<Vec<_>>()[..] {
        ["top" | "tile" | "masks"] | ["input", _] | ["transformer", "dropout"] => {
            SettingEffect::Compatible
        }
        ["backbone", "kind"] => SettingEffect::ReplacesBackbone,
        [_, "kind"] => SettingEffect::ChangesArchitecture,
        ["backbone", key] => configs.backbone.get_setting_effect(key),
        ["neck", key] => configs.neck.get_setting_effect(key),
        ["position", key] => configs.position.get_setting_effect(key),
        ["encoder", key] => configs.encoder.get_setting_effect(key),
        ["decoder", key] => configs.decoder.get_setting_effect(key),
        _ => SettingEffect::ChangesArchitecture,
    }
}

/// Lists the dotted key and the two values of each leaf that differs.
fn compare_trees(key: &str, trained: &Value, requested: &Value) -> Vec<(String, Value, Value)> {
    let compare_field =
        |name: &str| compare_trees(&format!("{key}.{name}"), &trained[name], &requested[name]);
    match (trained, requested) {
        _ if trained == requested => Vec::new(),
        (Value::Object(a), Value::Object(b)) if a.get("kind") != b.get("kind") => {
            compare_field("kind")
        }
        (Value::Object(fields), Value::Object(_)) => {
            fields.keys().flat_map(|name| compare_field(name)).collect()
        }
        _ => vec![(key.into(), trained.clone(), requested.clone())],
    }
}

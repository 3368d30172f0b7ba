//! A recipe's `[optimizer]` table.

use anyhow::{Result, ensure};
use detr_core::Part;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use toml::Table;

/// The optimiser of a recipe without `optimizer.kind`.
pub(crate) const DEFAULT_OPTIMIZER: &str = "adamw";

/// The `[optimizer]` table: the settings that all optimisers share, and those of one `kind`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptimizerConfig {
    /// The name under which the optimiser is registered. A stored recipe omits `adamw`.
    #[serde(skip_serializing_if = "is_default_kind")]
    pub kind: String,
    /// The learning rate.
    #[serde(rename = "rate")]
    pub learning_rate: f64,
    /// The learning rates of parameter groups. A key, such as `backbone`, selects the parameters
    /// whose dotted name has that segment. A rate of 0 freezes them.
    #[serde(rename = "rates")]
    pub group_learning_rates: BTreeMap<String, f64>,
    /// Layer-wise decay: the learning rate of a backbone's layer is that of the next one times this.
    pub layer_decay: f64,
    /// All other keys: the settings of this `kind`, such as AdamW's `betas` and `epsilon`.
    #[serde(flatten)]
    pub settings: Table,
    /// The weight decay of every parameter, including biases and normalisation layers.
    pub weight_decay: f64,
    /// The global L2 norm to which gradients are clipped; 0 disables clipping.
    #[serde(rename = "clip")]
    pub max_gradient_norm: f64,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        Self {
            kind: DEFAULT_OPTIMIZER.into(),
            learning_rate: 1e-4,
            group_learning_rates: BTreeMap::new(),
            layer_decay: 1.0,
            settings: Table::new(),
            weight_decay: 1e-4,
            max_gradient_norm: 0.1,
        }
    }
}

impl OptimizerConfig {
    /// The keys that every `kind` has, and that keep their values when `kind` changes.
    pub(crate) const SHARED_KEYS: [&str; 5] =
        ["rate", "rates", "layer_decay", "weight_decay", "clip"];

    /// Returns the learning rate of the parameter `name`. If several segments of the name select a
    /// group, the last one applies.
    pub fn get_learning_rate(&self, name: &str) -> f64 {
        let group_rate =
            name.rsplit('.').find_map(|segment| self.group_learning_rates.get(segment));
        group_rate.copied().unwrap_or(self.learning_rate)
    }

    /// Returns `kind` and `settings`, as a registry reads them.
    pub fn to_part(&self) -> Part {
        Part { kind: self.kind.clone(), settings: self.settings.clone() }
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        let shared = [
            ("rate".into(), self.learning_rate),
            ("weight_decay".into(), self.weight_decay),
            ("clip".into(), self.max_gradient_norm),
        ];
        let group_rates =
            self.group_learning_rates.iter().map(|(group, &rate)| (format!("rates.{group}"), rate));
        for (key, value) in shared.into_iter().chain(group_rates) {
            ensure!(value >= 0.0, "`optimizer.{key}` cannot be negative, got {value}");
        }
        let decay = self.layer_decay;
        ensure!(
            decay > 0.0 && decay <= 1.0,
            "`optimizer.layer_decay` must be above 0 and at most 1, got {decay}"
        );
        Ok(())
    }
}

fn is_default_kind(kind: &str) -> bool {
    kind == DEFAULT_OPTIMIZER
}

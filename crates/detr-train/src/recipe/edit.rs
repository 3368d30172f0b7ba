//! Overrides of a recipe's keys.

use super::{DEFAULT_OPTIMIZER, OptimizerConfig};
use anyhow::{Result, anyhow};
use serde::Deserialize;
use std::str::FromStr;
use toml::{Table, Value};

/// A change to a recipe: a TOML tree that is merged into it.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Edit(pub Table);

/// A named edit.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ablation {
    pub description: String,
    /// The change in AP that the paper reports for it, in percentage points.
    pub paper_change: Option<f64>,
    #[serde(default, rename = "set")]
    pub edit: Edit,
}

impl Edit {
    /// Returns the edit that sets the dotted `key` to `value`.
    pub fn set(key: &str, value: impl Into<Value>) -> Self {
        let nest = |value: Value, name: &str| Table::from_iter([(name.trim().to_owned(), value)]);
        let (parent, leaf) =
            key.rsplit_once('.').map_or((None, key), |(parent, leaf)| (Some(parent), leaf));
        let names = parent.into_iter().flat_map(|parent| parent.rsplit('.'));
        Self(names.fold(nest(value.into(), leaf), |inner, name| nest(inner.into(), name)))
    }

    /// Merges the edit into the recipe `tree`.
    ///
    /// - A part whose `kind` changes loses the previous kind's settings. The optimiser keeps those
    ///   that all kinds share.
    /// - Setting one of `train.epochs` and `train.steps` removes the other.
    /// - Setting the image size or the run length removes its entry from `train.fit`.
    pub fn apply(&self, tree: &mut Table) {
        self.switch_optimizer(tree);
        merge_tables(tree, &self.0);
        if let Some(Value::Array(fit)) =
            tree.get_mut("train").and_then(|train| train.get_mut("fit"))
        {
            fit.retain(|entry| !entry.as_str().is_some_and(|entry| self.overrides_fit(entry)));
        }
        if let Some((edit, Value::Table(train))) = self.0.get("train").zip(tree.get_mut("train")) {
            for (key, alternative) in [("epochs", "steps"), ("steps", "epochs")] {
                if edit.get(key).is_some() && edit.get(alternative).is_none() {
                    train.remove(alternative);
                }
            }
        }
    }

    /// Sets `optimizer.kind` in `tree` before the merge, which would otherwise clear the whole table.
    fn switch_optimizer(&self, tree: &mut Table) {
        if let Some(kind) = self.0.get("optimizer").and_then(|optimizer| optimizer.get("kind"))
            && let Some(Value::Table(optimizer)) = tree.get_mut("optimizer")
        {
            if optimizer.get("kind").unwrap_or(&DEFAULT_OPTIMIZER.into()) != kind {
                optimizer.retain(|key, _| OptimizerConfig::SHARED_KEYS.contains(&key));
            }
            optimizer.insert("kind".into(), kind.clone());
        }
    }

    /// Returns whether the edit sets a key that this `entry` of `train.fit` would derive.
    fn overrides_fit(&self, entry: &str) -> bool {
        match entry {
            _ if self.has_key("train.fit") => false,
            "length" => self.has_key("train.epochs") || self.has_key("train.steps"),
            "pictures" => self.has_key("pictures"),
            _ => false,
        }
    }

    /// Returns whether the edit sets the dotted `key`, or a key under it.
    pub(crate) fn has_key(&self, key: &str) -> bool {
        let mut names = key.split('.');
        let root = names.next().and_then(|name| self.0.get(name));
        root.and_then(|root| names.try_fold(root, |value, name| value.get(name))).is_some()
    }

    /// Returns a dotted key that this edit and `other` set to different values.
    pub(crate) fn find_conflict(&self, other: &Self) -> Option<String> {
        find_conflicting_key(&self.0, &other.0)
    }
}

fn find_conflicting_key(left: &Table, right: &Table) -> Option<String> {
    left.iter().find_map(|(key, value)| match (value, right.get(key)?) {
        (Value::Table(left), Value::Table(right)) => {
            Some(format!("{key}.{}", find_conflicting_key(left, right)?))
        }
        (left, right) => (left != right).then(|| key.clone()),
    })
}

fn merge_tables(tree: &mut Table, edit: &Table) {
    if edit.get("kind").is_some_and(|kind| tree.get("kind") != Some(kind)) {
        tree.clear();
    }
    for (key, value) in edit {
        match (tree.get_mut(key), value) {
            (Some(Value::Table(tree)), Value::Table(edit)) => merge_tables(tree, edit),
            _ => drop(tree.insert(key.clone(), value.clone())),
        }
    }
}

/// Parses `KEY=VALUE`. The value is TOML, or else a string without quotes.
impl FromStr for Edit {
    type Err = anyhow::Error;

    fn from_str(setting: &str) -> Result<Self> {
        let (key, value) = setting.split_once('=').ok_or_else(|| {
            anyhow!("`{setting}` is not KEY=VALUE, such as model.decoder.queries=50")
        })?;
        Ok(Self::set(key, value.trim().parse::<Value>().unwrap_or_else(|_| value.trim().into())))
    }
}

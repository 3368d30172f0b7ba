//! The contents of a study file, and their expansion into rows.

use super::metric::ComparisonMetric;
use crate::recipe::Edit;
use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use toml::{Table, Value};

/// The name of every study's first row, which has the unchanged recipe.
pub const BASELINE: &str = "baseline";
/// The maximum number of rows that a `grid` may expand to.
const MAX_GRID_ROWS: usize = 1000;

/// An ablation study: one table of recipe variants, each compared with the baseline.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Study {
    /// The table's title.
    pub description: String,
    /// The names of ablations, each of which becomes a row.
    pub ablations: Vec<String>,
    /// The baseline's recipe if `--recipe` is not given.
    pub recipe: Option<String>,
    /// The metric whose difference from the baseline is reported.
    pub compare: ComparisonMetric,
    /// Whether the table has columns for the training and evaluation times.
    pub timed: bool,
    /// Custom rows.
    rows: Vec<RowConfig>,
    /// Recipe keys with an array of values each. Every combination becomes a row.
    grid: Table,
}

/// One row of a study: its changes to the baseline's recipe.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RowConfig {
    /// A multiplier of the number of training steps.
    pub length: Option<f64>,
    pub name: String,
    #[serde(default)]
    pub ablations: Vec<String>,
    /// Recipe overrides, applied after `ablations`.
    #[serde(default)]
    pub set: Table,
}

impl Study {
    /// Returns the baseline, followed by the rows of `ablations`, `rows` and `grid`.
    pub(super) fn list_rows(&self) -> Result<Vec<RowConfig>> {
        let ablations = self.ablations.iter().filter(|name| *name != BASELINE);
        let mut rows = vec![RowConfig { name: BASELINE.into(), ..RowConfig::default() }];
        rows.extend(ablations.map(|name| RowConfig {
            name: name.clone(),
            ablations: vec![name.clone()],
            ..RowConfig::default()
        }));
        rows.extend(self.rows.clone());
        rows.extend(self.expand_grid()?);
        ensure!(
            rows.len() > 1,
            "a study needs `ablations`, `rows` or a `grid`, but has only the baseline"
        );
        Ok(rows)
    }

    /// Returns a row for each element of the Cartesian product of `grid`.
    fn expand_grid(&self) -> Result<Vec<RowConfig>> {
        let mut rows = vec![RowConfig::default(); usize::from(!self.grid.is_empty())];
        for (key, entry) in flatten_table(&self.grid) {
            let Some(values) = entry.as_array().filter(|values| !values.is_empty()) else {
                bail!("`grid.{key}` must be a non-empty array of values, got {entry}")
            };
            let row_count = rows.len() * values.len();
            ensure!(
                row_count <= MAX_GRID_ROWS,
                "`grid` must have at most {MAX_GRID_ROWS} rows, but reaches {row_count} with `grid.{key}`"
            );
            let add_override = |mut row: RowConfig, value: &Value| {
                let value_text = value.as_str().map_or_else(|| value.to_string(), String::from);
                row.name = format!("{} {key}={value_text}", row.name).trim_start().into();
                row.set.insert(key.clone(), value.clone());
                row
            };
            rows = rows
                .iter()
                .flat_map(|row| values.iter().map(|value| add_override(row.clone(), value)))
                .collect();
        }
        Ok(rows)
    }
}

impl RowConfig {
    /// Returns `set` as one edit. Its keys may be quoted dotted paths or nested tables.
    pub fn to_edit(&self) -> Edit {
        let (mut edit, mut overrides) = (Edit::default(), flatten_table(&self.set));
        // Setting `kind` resets a part's other keys, so it is applied before them.
        overrides.sort_by_key(|(key, _)| !key.ends_with(".kind"));
        for (key, value) in overrides {
            Edit::set(&key, value.clone()).apply(&mut edit.0);
        }
        edit
    }
}

/// Returns the leaf values of `table`, each with its dotted key.
fn flatten_table(table: &Table) -> Vec<(String, &Value)> {
    let mut leaves = Vec::new();
    for (key, value) in table {
        match value {
            Value::Table(nested) => leaves.extend(
                flatten_table(nested)
                    .into_iter()
                    .map(|(suffix, value)| (format!("{key}.{suffix}"), value)),
            ),
            _ => leaves.push((key.clone(), value)),
        }
    }
    leaves
}

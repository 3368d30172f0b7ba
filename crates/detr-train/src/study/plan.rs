//! Resolves the rows of studies into distinct recipes, so that equal rows share their runs.

use super::config::{RowConfig, Study};
use crate::recipe::{Draft, Recipe};
use crate::train::data::RunData;
use crate::train::lab::Lab;
use crate::train::manifest::Fingerprint;
use crate::train::prepare::PreparedRun;
use crate::train::run_directory::{SCORES_FILE, slugify};
use crate::train::size::ModelSize;
use anyhow::{Context, Result, ensure};
use candle_core::Device;
use std::path::{Path, PathBuf};

/// The index of the baseline in [`Plan::variants`].
pub const BASELINE_INDEX: usize = 0;
/// The file that marks a diverged run, in its directory. It holds the run's error message.
pub const DIVERGENCE_FILE: &str = "diverged.txt";

/// The recipes that a list of studies needs, and the table rows that refer to them.
pub struct Plan {
    /// The distinct recipes. The first is the baseline.
    pub variants: Vec<Variant>,
    pub tables: Vec<PlannedTable>,
}

/// A distinct resolved recipe.
pub struct Variant {
    /// The name of the directory of its runs, unique within the plan.
    pub directory_name: String,
    /// The digests of its data and its initial weights.
    pub fingerprint: Fingerprint,
    pub recipe: Recipe,
    pub size: ModelSize,
}

/// A study with its rows resolved.
pub struct PlannedTable {
    pub name: String,
    pub study: Study,
    pub rows: Vec<PlannedRow>,
}

pub struct PlannedRow {
    pub name: String,
    /// The name of the row's ablation, if that is its only change.
    pub ablation: Option<String>,
    /// An index into [`Plan::variants`].
    pub variant_index: usize,
}

/// One variant with one seed.
pub struct Run {
    /// An index into [`Plan::variants`].
    pub variant_index: usize,
    pub seed: u64,
    pub directory: PathBuf,
}

impl Run {
    /// Returns whether it has its final scores or has diverged, so that it needs no more training.
    pub fn is_finished(&self) -> bool {
        self.directory.join(SCORES_FILE).exists() || self.has_diverged()
    }

    pub fn has_diverged(&self) -> bool {
        self.directory.join(DIVERGENCE_FILE).exists() && !self.directory.join(SCORES_FILE).exists()
    }
}

/// Returns whether `a` and `b` are equal, ignoring their names, descriptions and ablation names.
pub fn have_equal_settings(a: &Recipe, b: &Recipe) -> bool {
    let remove_metadata = |recipe: &Recipe| Recipe {
        name: String::new(),
        description: String::new(),
        ablations: Vec::new(),
        ..recipe.clone()
    };
    remove_metadata(a) == remove_metadata(b)
}

/// The data sets that have been opened, each with the first recipe that used it.
#[derive(Default)]
struct DataCache(Vec<(Recipe, RunData)>);

impl DataCache {
    fn get_or_open(&mut self, lab: &Lab, recipe: &Recipe) -> Result<RunData> {
        let get_key = |Recipe { data, task, train, eval, .. }: &Recipe| {
            (data.clone(), *task, train.max_image_count, eval.on_training_set, eval.hold_out)
        };
        let key = get_key(recipe);
        if let Some((_, data)) = self.0.iter().find(|(cached, _)| get_key(cached) == key) {
            return Ok(data.clone());
        }
        let data = RunData::open(lab, recipe)?;
        self.0.push((recipe.clone(), data.clone()));
        Ok(data)
    }
}

impl Plan {
    /// Plans the studies `study_names`, which are registered names or file paths. Builds the model
    /// of every row, so that an invalid one fails before any training.
    pub fn new(
        lab: &Lab,
        baseline: Draft,
        study_names: &[String],
        device: &Device,
    ) -> Result<Self> {
        let mut plan = Self { variants: Vec::new(), tables: Vec::new() };
        let studies =
            study_names.iter().map(|name| lab.find_study(name)).collect::<Result<Vec<_>>>()?;
        let mut cache = DataCache::default();
        for (name, study) in study_names.iter().zip(studies) {
            let mut rows = Vec::new();
            for row in study.list_rows().with_context(|| format!("in the study {name}"))? {
                let planned_row = prepare_row(lab, baseline.clone(), &row, &mut cache)
                    .and_then(|prepared| plan.add_row(lab, &row, prepared, device))
                    .with_context(|| format!("in the row `{}` of the study {name}", row.name))?;
                rows.push(planned_row);
            }
            let name = Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into();
            plan.tables.push(PlannedTable { name, study, rows });
        }
        Ok(plan)
    }

    /// Adds the variant of `row` unless an equal one exists. The returned row's name has a suffix
    /// for each of its ablations that has no effect.
    fn add_row(
        &mut self,
        lab: &Lab,
        row: &RowConfig,
        prepared: PreparedRun,
        device: &Device,
    ) -> Result<PlannedRow> {
        let dropped_ablations =
            prepared.dropped_ablations.iter().filter(|label| row.ablations.contains(&label.name));
        let suffix: String = dropped_ablations.map(|label| format!(" ({label})")).collect();
        let is_single_ablation =
            row.ablations.len() == 1 && row.set.is_empty() && row.length.is_none();
        let ablation =
            row.ablations.first().filter(|_| is_single_ablation && suffix.is_empty()).cloned();
        let is_equal = |variant: &Variant| have_equal_settings(&variant.recipe, &prepared.recipe);
        let variant_index = match self.variants.iter().position(is_equal) {
            Some(index) => index,
            None => self.add_variant(lab, &row.name, prepared, device)?,
        };
        Ok(PlannedRow { name: row.name.clone() + &suffix, ablation, variant_index })
    }

    /// Returns the new variant's index.
    fn add_variant(
        &mut self,
        lab: &Lab,
        name: &str,
        prepared: PreparedRun,
        device: &Device,
    ) -> Result<usize> {
        let mut directory_name = slugify(name).to_lowercase();
        while directory_name.is_empty()
            || self.variants.iter().any(|variant| variant.directory_name == directory_name)
        {
            directory_name.push('_');
        }
        if device.is_cpu() {
            prepared.build_learner(lab, device)?;
        }
        let PreparedRun { recipe, data, mut manifest, .. } = prepared;
        manifest.record_data(&data, &recipe);
        let size = ModelSize::measure(lab, &recipe, data.training.dataset.categories())?;
        let fingerprint = manifest.fingerprint;
        self.variants.push(Variant { directory_name, fingerprint, size, recipe });
        Ok(self.variants.len() - 1)
    }
}

/// Resolves the recipe of `row`. Its edits are applied after those in `draft`, so that a
/// command-line flag cannot override the setting under study.
fn prepare_row(
    lab: &Lab,
    mut draft: Draft,
    row: &RowConfig,
    cache: &mut DataCache,
) -> Result<PreparedRun> {
    draft.add_ablations(lab, &row.ablations)?;
    draft.add_edit(lab, row.to_edit())?;
    let mut prepared = PreparedRun::new(lab, draft, |recipe| cache.get_or_open(lab, recipe))?;
    if let Some(length) = row.length {
        ensure!(
            0.0 < length && length <= 100.0,
            "a row's `length` must be above 0 and at most 100, got {length}"
        );
        let PreparedRun { recipe, data, .. } = &mut prepared;
        let step_count = length * recipe.count_steps(data.training.dataset.len()) as f64;
        (recipe.train.steps, recipe.train.epochs) = (Some((step_count as usize).max(1)), None);
    }
    Ok(prepared)
}

//! Writes a run's recipe, metrics and checkpoints to its directory.

use super::checkpoint::{Checkpoint, EvaluationState, Header, NEW_RUN_HINT};
use super::learner::Learner;
use super::manifest::Manifest;
use super::run_directory::{
    BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE, MANIFEST_FILE, RECIPE_FILE, SCORES_FILE, STATE_FILE,
    TIMING_FILE, Timing, check_files_absent, create_directory, try_lock,
};
use crate::eval::scores::Scores;
use crate::recipe::Recipe;
use crate::report::REPORT_FILE;
use crate::report::metrics::METRICS_FILE;
use crate::report::tensorboard::EventWriter;
use anyhow::{Context, Result, ensure};
use detr::check_finite;
use detr_data::files;
use serde::Serialize;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

/// Exists from the start of a run's first save until its checkpoint is written.
const FIRST_SAVE_MARKER_FILE: &str = "first-save.marker";

/// Exclusive write access to a run directory, by a lock on its metrics log.
pub struct RunWriter {
    pub directory: PathBuf,
    pub timing: Timing,
    /// The digest of the run's labels, which each checkpoint records.
    label_digest: Option<u64>,
    metrics_log: File,
    /// Opened with the first row of the log.
    tensorboard: Option<EventWriter>,
}

impl RunWriter {
    /// Returns an error if `directory` contains files of an earlier run.
    pub fn check_unused(directory: &Path) -> Result<()> {
        ensure!(
            !directory.join(RECIPE_FILE).exists(),
            "{0} holds an earlier run; choose another `--out`, or continue it with `train --resume {0}`",
            directory.display()
        );
        // An empty log is only the lock.
        if directory.join(METRICS_FILE).metadata().is_ok_and(|log| log.len() > 0) {
            check_files_absent(directory, &[METRICS_FILE])?;
        }
        let file_names = [
            MANIFEST_FILE,
            SCORES_FILE,
            TIMING_FILE,
            REPORT_FILE,
            STATE_FILE,
            LAST_WEIGHTS_FILE,
            BEST_WEIGHTS_FILE,
        ];
        check_files_absent(directory, &file_names)
    }

    /// Returns an error if restarting the run in `directory` from step 0 would overwrite results.
    pub fn check_restartable(directory: &Path) -> Result<()> {
        let has_file = |name: &str| directory.join(name).exists();
        let has_weights = has_file(LAST_WEIGHTS_FILE) || has_file(BEST_WEIGHTS_FILE);
        ensure!(
            !has_file(SCORES_FILE) && (has_file(FIRST_SAVE_MARKER_FILE) || !has_weights),
            "the run in {} cannot be resumed without its {STATE_FILE}; restore that file, or {NEW_RUN_HINT}",
            directory.display()
        );
        Ok(())
    }

    /// Creates the `directory` of a new run, and writes `recipe`. The lock precedes the first write,
    /// so that of two simultaneous starts one fails and changes nothing.
    pub fn create(directory: &Path, recipe: &Recipe) -> Result<Self> {
        Self::check_unused(directory)?;
        create_directory(directory)?;
        let writer = Self::open(directory)?;
        Self::check_unused(directory)?;
        writer.write_recipe(recipe).map(|()| writer)
    }

    /// Locks an existing `directory`, and opens its metrics log for appending.
    pub fn open(directory: &Path) -> Result<Self> {
        let log_path = directory.join(METRICS_FILE);
        let metrics_log = File::options()
            .create(true)
            .append(true)
            .open(&log_path)
            .with_context(|| log_path.display().to_string())?;
        ensure!(try_lock(&metrics_log), "another process is training in {}", directory.display());
        Ok(Self {
            directory: directory.into(),
            timing: files::read_json(&directory.join(TIMING_FILE)).unwrap_or_default(),
            label_digest: None,
            metrics_log,
            tensorboard: None,
        })
    }

    pub fn write_recipe(&self, recipe: &Recipe) -> Result<()> {
        Ok(files::write(&self.directory.join(RECIPE_FILE), recipe.to_toml()?)?)
    }

    /// Writes `manifest`, whose label digest then goes into each checkpoint.
    pub fn write_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        self.label_digest = Some(manifest.fingerprint.labels);
        manifest.write(&self.directory)
    }

    /// Removes the files of a run that has logged and saved nothing, so that its directory can be reused.
    pub fn discard_if_unstarted(self) {
        if self.sync_log().is_ok_and(|length| length == 0)
            && !self.directory.join(LAST_WEIGHTS_FILE).exists()
        {
            for name in [MANIFEST_FILE, RECIPE_FILE, METRICS_FILE] {
                let _ = fs::remove_file(self.directory.join(name));
            }
        }
    }

    /// Appends `row` to the metrics log and to the TensorBoard event file.
    pub fn log_metrics(&mut self, step: usize, row: &impl Serialize) -> Result<()> {
        let events = self
            .tensorboard
            .take()
            .map_or_else(|| EventWriter::create(&self.directory, step as u64), Ok)?;
        self.tensorboard.insert(events).write_scalars(step as u64, &serde_json::to_value(row)?)?;
        let line = serde_json::to_string(row)? + "\n";
        self.metrics_log.write_all(line.as_bytes()).with_context(|| {
            format!("could not write to {}", self.directory.join(METRICS_FILE).display())
        })
    }

    /// Flushes the metrics log to the disk, and returns its length in bytes.
    fn sync_log(&self) -> Result<u64> {
        self.metrics_log.sync_all()?;
        Ok(self.metrics_log.metadata()?.len())
    }

    /// Truncates the metrics log to `byte_count`, which drops the rows of steps that will be repeated.
    pub fn truncate_log(&self, byte_count: u64) -> Result<()> {
        Ok(self.metrics_log.set_len(byte_count.min(self.metrics_log.metadata()?.len()))?)
    }

    /// Saves the inference weights, and then the checkpoint. If a value is not finite, nothing is written.
    ///
    /// Resuming reads only the checkpoint and repeats the steps after it, so the process may be
    /// killed between any two writes.
    pub fn save_checkpoint(
        &mut self,
        recipe: &Recipe,
        image_count: usize,
        learner: &Learner,
        evaluation_state: &EvaluationState,
        is_best: bool,
    ) -> Result<()> {
        let mut weights = learner.get_weights();
        weights.blueprint.thresholds = evaluation_state.thresholds;
        let checkpoint = Checkpoint {
            header: Header {
                recipe: recipe.to_toml()?,
                blueprint: weights.blueprint.clone(),
                image_count,
                label_digest: self.label_digest,
                step_count: learner.optimizer.step_count,
                metrics_bytes: self.sync_log()?,
                evaluation_state: evaluation_state.clone(),
            },
            weights: learner.params.values(),
            optimizer_state: learner.optimizer.get_state_dict(),
        };
        check_finite(&checkpoint.weights)?;
        check_finite(&checkpoint.optimizer_state)?;
        let marker_path = self.directory.join(FIRST_SAVE_MARKER_FILE);
        if !self.directory.join(STATE_FILE).exists() {
            files::write(&marker_path, "")?;
        }
        let weights_path = self.directory.join(LAST_WEIGHTS_FILE);
        weights.save(&weights_path)?;
        if is_best {
            files::replace_atomically(&self.directory.join(BEST_WEIGHTS_FILE), |temporary_path| {
                fs::copy(&weights_path, temporary_path).map(drop)
            })?;
        }
        files::write(&self.directory.join(TIMING_FILE), serde_json::to_string(&self.timing)?)?;
        checkpoint.write(&self.directory)?;
        let _ = fs::remove_file(marker_path);
        Ok(())
    }

    /// Writes the final `scores`, which marks the run as finished.
    pub fn write_final_scores(&self, scores: &Scores) -> Result<()> {
        let _ = fs::remove_file(self.directory.join(FIRST_SAVE_MARKER_FILE));
        Ok(files::write(&self.directory.join(SCORES_FILE), serde_json::to_string_pretty(scores)?)?)
    }
}

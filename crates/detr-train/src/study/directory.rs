//! A study's output directory. The runs that it already has must match the plan's recipes and inputs.

use super::config::BASELINE;
use super::plan::{Plan, Run, Variant, have_equal_settings};
use crate::recipe::{COCO_DETECTION_CAP, Draft, Recipe};
use crate::train::lab::Lab;
use crate::train::manifest::Manifest;
use crate::train::run_directory::{RECIPE_FILE, check_files_absent, create_directory};
use anyhow::{Context, Result, ensure};
use detr_data::{HoldOut, files};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

/// The subdirectory of `--out` that has the runs, as `{variant}/seed-{seed}`.
pub const RUNS_DIRECTORY: &str = "runs";
pub const REPORT_FILES: [&str; 4] = ["report.md", "report.csv", "report.tex", "report.html"];

/// Acquires the lock for creating runs and writing the report in `output_directory`. Blocks while
/// another process holds it. Closing the returned file releases it.
pub fn lock_study(output_directory: &Path) -> Result<File> {
    let runs_directory = output_directory.join(RUNS_DIRECTORY);
    create_directory(&runs_directory)?;
    let path = runs_directory.join("report.lock");
    let file = File::create(&path).with_context(|| path.display().to_string())?;
    // Some network file systems do not support locks.
    let _ = file.lock();
    Ok(file)
}

/// Returns the existing run directories of one variant, for all seeds.
fn list_run_directories(output_directory: &Path, variant_name: &str) -> Vec<PathBuf> {
    let variant_directory = output_directory.join(RUNS_DIRECTORY).join(variant_name);
    let mut directories = files::list_entries(&variant_directory).unwrap_or_default();
    directories.retain(|directory| directory.join(RECIPE_FILE).exists());
    directories
}

/// If the study in `output_directory` was started in format 1, gives `baseline` that format's
/// hold-out method and detection cap, so that old and new runs are evaluated identically.
pub fn keep_format_1_settings(lab: &Lab, output_directory: &Path, baseline: &mut Draft) {
    let run_directory = list_run_directories(output_directory, BASELINE).pop();
    let stored = run_directory.and_then(|directory| lab.read_run_recipe(&directory, &[]).ok());
    if let Some(stored) = stored.filter(|stored| stored.eval.hold_out == HoldOut::Shuffle) {
        baseline.set_default("eval.hold_out", "shuffle");
        if stored.eval.max_detections.is_some() {
            baseline.set_default("eval.most_detections", COCO_DETECTION_CAP as i64);
        }
    }
}

impl Plan {
    /// Returns each variant's run with the seed at `seed_index`, counted from its recipe's seed.
    fn list_runs(&self, output_directory: &Path, seed_index: usize) -> Vec<Run> {
        let runs_directory = output_directory.join(RUNS_DIRECTORY);
        let locate_run = |(variant_index, variant): (usize, &Variant)| {
            let seed = variant.recipe.seed + seed_index as u64;
            let directory =
                runs_directory.join(&variant.directory_name).join(format!("seed-{seed}"));
            Run { variant_index, seed, directory }
        };
        self.variants.iter().enumerate().map(locate_run).collect()
    }

    /// Returns the number of consecutive seeds with which every variant has finished.
    pub fn count_finished_seeds(&self, output_directory: &Path) -> usize {
        let is_finished = |&seed_index: &usize| {
            self.list_runs(output_directory, seed_index).iter().all(Run::is_finished)
        };
        (0..).take_while(is_finished).count()
    }

    /// Creates the directories and recipe files of `seed_count` runs of each variant, and returns
    /// the runs, ordered by seed and then by variant. Fails if `output_directory` has runs with
    /// other settings or inputs.
    pub fn create_runs(
        &self,
        lab: &Lab,
        output_directory: &Path,
        seed_count: usize,
    ) -> Result<Vec<Run>> {
        check_files_absent(output_directory, &[RECIPE_FILE])?;
        if !output_directory.join(RUNS_DIRECTORY).exists() {
            check_files_absent(output_directory, &REPORT_FILES)?;
        }
        let _lock = lock_study(output_directory)?;
        self.check_existing_runs(lab, output_directory)?;
        let runs = Vec::from_iter(
            (0..seed_count).flat_map(|seed_index| self.list_runs(output_directory, seed_index)),
        );
        for Run { variant_index, seed, directory } in &runs {
            if !directory.join(RECIPE_FILE).exists() {
                // Where locks are unsupported, several processes may write the same recipe
                // concurrently, so each uses its own temporary file.
                create_directory(directory)?;
                let recipe = Recipe { seed: *seed, ..self.variants[*variant_index].recipe.clone() };
                let mut file = tempfile::NamedTempFile::new_in(directory)?;
                file.write_all(recipe.to_toml()?.as_bytes())?;
                file.persist(directory.join(RECIPE_FILE))?;
            }
        }
        Ok(runs)
    }

    /// Fails if a run in `output_directory` differs from its variant in anything but the seed.
    fn check_existing_runs(&self, lab: &Lab, output_directory: &Path) -> Result<()> {
        for (variant_index, variant) in self.variants.iter().enumerate() {
            for directory in list_run_directories(output_directory, &variant.directory_name) {
                let mut stored = lab.read_run_recipe(&directory, &[])?;
                let seed = std::mem::replace(&mut stored.seed, variant.recipe.seed);
                ensure!(
                    have_equal_settings(&stored, &variant.recipe),
                    "{} was run with other settings; use those in its {RECIPE_FILE}, or choose another `--out`",
                    directory.display()
                );
                self.check_inputs(&[Run { variant_index, seed, directory }])?;
            }
        }
        Ok(())
    }

    /// Fails if the data or the initial weights of any of `runs` differ from the plan's. Returns the
    /// number of finished format-1 runs, which have no manifest to check.
    pub fn check_inputs(&self, runs: &[Run]) -> Result<usize> {
        let mut unverified_count = 0;
        for run in runs {
            let Some(Manifest { fingerprint: actual, .. }) = Manifest::read(&run.directory)? else {
                unverified_count += usize::from(run.is_finished());
                continue;
            };
            let expected = self.variants[run.variant_index].fingerprint;
            let checks = [
                ("other data: its labels have changed", actual.labels == expected.labels),
                // An unfinished run may have failed on a corrupt image that has since been replaced.
                (
                    "other data: its images have changed",
                    actual.images == expected.images || !run.is_finished(),
                ),
                // A resumed format-1 run has no digest of its initial weights, and stores 0.
                (
                    "other starting weights: they have changed",
                    [0, expected.weights].contains(&actual.weights),
                ),
            ];
            for (mismatch, is_valid) in checks {
                ensure!(
                    is_valid,
                    "{} was run with {mismatch} since; restore them, or choose another `--out`",
                    run.directory.display()
                );
            }
        }
        Ok(unverified_count)
    }
}

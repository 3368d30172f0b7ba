//! The layout of a run directory, and the creation of output directories.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub const RECIPE_FILE: &str = "recipe.toml";
/// The final evaluation. It is written last, so it marks a finished run.
pub const SCORES_FILE: &str = "scores.json";
pub const TIMING_FILE: &str = "timing.json";
pub const MANIFEST_FILE: &str = "data.json";
/// The checkpoint from which the run resumes.
pub const STATE_FILE: &str = "state.safetensors";
pub const LAST_WEIGHTS_FILE: &str = "last.safetensors";
pub const BEST_WEIGHTS_FILE: &str = "best.safetensors";

/// The maximum length of a slug, in characters.
const MAX_SLUG_LENGTH: usize = 80;

/// A run's wall-clock times. They have their own file, so that all others are reproducible bit for bit.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timing {
    /// The total of all training steps.
    pub training_seconds: f64,
    /// The time per image in the latest evaluation.
    pub scoring_seconds: f64,
}

/// Returns `path` if it is a run directory, or its parent if it is a weight file in one.
pub fn find_run_directory(path: &Path) -> Option<&Path> {
    let is_weight_file =
        path.is_file() && (path.ends_with(LAST_WEIGHTS_FILE) || path.ends_with(BEST_WEIGHTS_FILE));
    let directory =
        if is_weight_file { path.parent()? } else { Some(path).filter(|path| path.is_dir())? };
    directory.join(RECIPE_FILE).is_file().then_some(directory)
}

/// Creates `runs/NAME-N` for the first unused N, and returns its path.
pub fn create_numbered_directory(name: &str) -> Result<PathBuf> {
    fs::create_dir_all("runs")
        .context("could not create the directory `runs`; choose another with `--out`")?;
    for number in 1.. {
        let path = Path::new("runs").join(format!("{}-{number}", slugify(name)));
        match fs::create_dir(&path) {
            Ok(()) => return Ok(path),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => bail!("could not create the directory {}: {error}", path.display()),
        }
    }
    unreachable!("some number is unused")
}

/// Creates the directory `path` and its missing parents.
pub fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path)
        .with_context(|| format!("could not create the directory {}", path.display()))
}

/// Converts `name` to a string that is safe as one path component.
pub fn slugify(name: &str) -> String {
    let replace = |c: char| if c.is_alphanumeric() || c == '_' { c } else { '-' };
    name.chars().take(MAX_SLUG_LENGTH).map(replace).collect()
}

/// Returns an error if `directory` contains one of `file_names`.
pub fn check_files_absent(directory: &Path, file_names: &[&str]) -> Result<()> {
    match file_names.iter().find(|name| directory.join(name).exists()) {
        Some(name) => bail!(
            "{} already holds {name}, which would be overwritten; choose another `--out`",
            directory.display()
        ),
        None => Ok(()),
    }
}

/// Locks `file` exclusively until it is closed. Returns false only if another process holds the
/// lock, so that a network file system without locks remains usable.
pub fn try_lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

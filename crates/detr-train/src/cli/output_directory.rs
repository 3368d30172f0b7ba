//! Exclusive access to a command's `--out`.

use crate::train::run_directory::{
    check_files_absent, create_directory, create_numbered_directory, try_lock,
};
use anyhow::{Result, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// A lock on an output directory. Dropping it removes the directory if that is new and still empty.
pub struct OutputDirectoryLock {
    created_directory: Option<PathBuf>,
    _lock: Option<File>,
}

impl OutputDirectoryLock {
    /// Creates and locks the directory `path`. It must not contain any of `file_names`.
    pub fn acquire(path: &Path, file_names: &[&str]) -> Result<Self> {
        let created_directory = (!path.exists()).then(|| path.to_owned());
        create_directory(path)?;
        let lock = File::open(path).ok();
        ensure!(
            lock.as_ref().is_none_or(try_lock),
            "another process is writing to {}; choose another `--out`",
            path.display()
        );
        check_files_absent(path, file_names)?;
        Ok(Self { created_directory, _lock: lock })
    }
}

/// Locks `requested`, or else a new directory `runs/{command}-N`, and returns its path with the lock.
pub fn acquire_output_directory(
    requested: Option<&Path>,
    command: &str,
    file_names: &[&str],
) -> Result<(PathBuf, OutputDirectoryLock)> {
    let path =
        requested.map_or_else(|| create_numbered_directory(command), |path| Ok(path.into()))?;
    let mut lock = OutputDirectoryLock::acquire(&path, file_names)?;
    if requested.is_none() {
        lock.created_directory = Some(path.clone());
    }
    Ok((path, lock))
}

impl Drop for OutputDirectoryLock {
    fn drop(&mut self) {
        // This fails, as intended, on a directory that has files.
        let _ = self.created_directory.as_ref().map(fs::remove_dir);
    }
}

//! Downloads from the Hugging Face Hub into its cache.

use super::{HUB_FILE, RELEASED_WEIGHTS, preprocessor};
use hf_hub::{HFClientSync, HFError};
use std::fs::{self, File};
use std::path::PathBuf;

/// Returns the path of the model's weight file. With `with_configs`, `config.json` is in the same
/// directory, and so is `preprocessor_config.json` if the repository has one.
pub fn fetch_model(owner: &str, name: &str, with_configs: bool) -> Result<PathBuf, HFError> {
    if with_configs {
        fetch_file(owner, name, "config.json")?;
        match fetch_file(owner, name, preprocessor::FILE_NAME) {
            Ok(_) | Err(HFError::EntryNotFound { .. }) => {}
            // Its file states the defaults, so a cache without it is complete.
            Err(_) if format!("{owner}/{name}") == RELEASED_WEIGHTS => {}
            Err(error) => return Err(error),
        }
    }
    fetch_file(owner, name, HUB_FILE)
}

/// Uses the cache without the network where it can. Of several processes that need the same file,
/// one downloads it and the others wait without a timeout.
fn fetch_file(owner: &str, name: &str, file_name: &str) -> Result<PathBuf, HFError> {
    let model = HFClientSync::new()?.model(owner, name);
    let request =
        |cache_only| model.download_file().filename(file_name).local_files_only(cache_only).send();
    let read_cache = || match request(true) {
        result @ (Ok(_) | Err(HFError::EntryNotFound { .. })) => Some(result),
        Err(_) => None,
    };
    if let Some(result) = read_cache() {
        return result;
    }
    let _lock = lock_repository(owner, name);
    loop {
        match read_cache().unwrap_or_else(|| request(false)) {
            // Another client of the cache is downloading, and hf-hub waits only ten seconds.
            Err(HFError::CacheLockTimeout { .. }) => {}
            result => return result,
        }
    }
}

/// Blocks until no other process downloads from the repository. The lock ends with its process.
/// Returns `None` on a file system without locks.
fn lock_repository(owner: &str, name: &str) -> Option<File> {
    let directory = hf_hub::resolve_cache_dir().join(format!(".locks/models--{owner}--{name}"));
    fs::create_dir_all(&directory).ok()?;
    File::create(directory.join("download.lock")).ok().filter(|file| file.lock().is_ok())
}

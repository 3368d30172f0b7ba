//! Resolves a Hub id, a directory or a file name to a weight file on disk.

use super::HUB_FILE;
#[cfg(feature = "hub")]
use super::hub::fetch_model;
use crate::error::{Error, Result};
use std::path::{Path, PathBuf};

/// The weight files that a directory may hold, in order of preference.
const FILE_NAMES: [&str; 5] =
    ["best.safetensors", "last.safetensors", HUB_FILE, "pytorch_model.bin", "checkpoint.pth"];

/// Returns the path of the weight file of `source`, which is downloaded if it is a Hub id.
/// With `with_configs`, transformers' two config files are fetched from the Hub too.
pub fn find_weight_file(source: &str, with_configs: bool) -> Result<PathBuf> {
    let path = Path::new(source);
    if path.is_dir() {
        let file = FILE_NAMES.iter().map(|name| path.join(name)).find(|file| file.is_file());
        return file.ok_or_else(|| {
            Error::Invalid(format!("the directory {source} has none of {}", FILE_NAMES.join(", ")))
        });
    } else if path.exists() {
        return Ok(path.into());
    }
    let is_hub_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let hub_id = source.split_once('/').filter(|&(owner, name)| {
        is_hub_name(owner)
            && is_hub_name(name)
            && ![".safetensors", ".pth"].iter().any(|suffix| name.ends_with(suffix))
    });
    let Some((owner, name)) = hub_id else {
        return Err(Error::Invalid(format!(
            "no weights at {source}: there is no such file or directory, and it is not a Hub id"
        )));
    };
    fetch_model(owner, name, with_configs).map_err(|reason| {
        Error::Invalid(format!(
            "`{source}` is not a local path, and could not be fetched from the Hugging Face Hub ({reason}); \
             to work offline, put its {HUB_FILE}, config.json and preprocessor_config.json in a directory and pass that directory instead"
        ))
    })
}

#[cfg(not(feature = "hub"))]
fn fetch_model(_: &str, _: &str, _: bool) -> Result<PathBuf, &'static str> {
    Err("the feature `hub` is off")
}

use crate::error::Result;
use candle_core::safetensors::Load;
use candle_core::{Device, Tensor};
use detr_data::{Error, files};
use rayon::prelude::*;
use safetensors::SafeTensors;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The only metadata key. Several keys would be written in a non-deterministic order.
const METADATA_KEY: &str = "detr";

/// A safetensors file. This project's files have a versioned JSON header in their metadata.
pub struct TensorFile {
    /// Its tensors, on the CPU.
    pub tensors: BTreeMap<String, Tensor>,
    header: Option<String>,
    path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    header: T,
}

/// Memory-maps the file at `path`.
pub(super) fn map_file(path: &Path) -> Result<impl std::ops::Deref<Target = [u8]> + use<>> {
    Ok(detr_nn::runtime::map_file(path).map_err(|error| Error::file(path, error))?)
}

impl TensorFile {
    /// Reads all tensors of the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &map_file(path)?)
    }

    pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let to_error =
            |error| Error::file(path, format!("is not a valid safetensors file ({error})"));
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(to_error)?;
        let header =
            metadata.metadata().as_ref().and_then(|metadata| metadata.get(METADATA_KEY)).cloned();
        let views = SafeTensors::deserialize(bytes).map_err(to_error)?.tensors().into_par_iter();
        let tensors = views
            .map(|(name, view)| Ok((name, view.load(&Device::Cpu)?)))
            .collect::<Result<_>>()?;
        Ok(Self { tensors, header, path: path.into() })
    }

    /// Parses the JSON header, if the file has one. A format version above `max_format` is an error.
    pub fn parse_header<T: DeserializeOwned>(&self, max_format: u32) -> Result<Option<T>> {
        let Some(text) = &self.header else { return Ok(None) };
        let to_error = |error| {
            Error::file(&self.path, format!("has the header of another kind of file: {error}"))
        };
        let Versioned::<serde::de::IgnoredAny> { format, .. } =
            serde_json::from_str(text).map_err(to_error)?;
        if format > max_format {
            return Err(Error::file(
                &self.path,
                format!("has format {format}, but this release reads up to {max_format}; upgrade"),
            )
            .into());
        }
        Ok(Some(serde_json::from_str(text).map_err(to_error)?))
    }

    /// Writes `tensors` with `header` and its `format` version, atomically.
    pub fn write(
        path: &Path,
        format: u32,
        header: &impl Serialize,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        let header = serde_json::to_string(&Versioned { format, header })
            .map_err(|error| Error::file(path, error))?;
        let metadata = [(METADATA_KEY.to_owned(), header)].into();
        Ok(files::replace_atomically(path, |temporary_path| {
            safetensors::serialize_to_file(tensors, Some(metadata), temporary_path)
        })?)
    }
}

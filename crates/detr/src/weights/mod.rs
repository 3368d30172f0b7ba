//! Reading, writing, importing and exporting weights.

mod authors;
mod descendants;
mod export;
mod families;
mod file;
#[cfg(feature = "hub")]
mod hub;
mod locate;
mod pickle;
mod preprocessor;
mod pytorch;
mod start;
mod transformers;
mod transformers_config;
mod transformers_names;

pub use file::TensorFile;
pub use start::{Initialisation, InitialisedModel};

use crate::blueprint::Blueprint;
use crate::error::{Error, Result};
use crate::finite::check_finite;
use crate::model::Detr;
use crate::parts::Parts;
use candle_core::{Device, Tensor};
use detr_core::{Seed, format_truncated_list};
use detr_nn::{LoadReport, Params, frozen};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

/// The format version of weight files and exports. Format 1 has no `thresholds` and no `hold_out`.
const FORMAT: u32 = 2;
/// The weight file of a model in the Hub's layout.
const HUB_FILE: &str = "model.safetensors";

/// The Hub id of the authors' DETR-R50, whose blueprint is [`Blueprint::coco`].
pub const RELEASED_WEIGHTS: &str = "facebook/detr-resnet-50";

/// A model's tensors, with the blueprint of the model.
#[derive(Clone, Debug)]
pub struct Weights {
    /// The model that they belong to.
    pub blueprint: Blueprint,
    /// Each parameter and buffer, with this project's names and layouts.
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    blueprint: Blueprint,
}

impl Weights {
    /// Reads a Hub id, a directory in the Hub's layout, a run directory (its best weights), or a
    /// file: this project's, transformers', or a `.pth` checkpoint of the authors' code.
    pub fn load(source: &str) -> Result<Self> {
        let path = locate::find_weight_file(source, true)?;
        let bytes = file::map_file(&path)?;
        if pickle::is_checkpoint(&bytes) {
            let to_error = |error| {
                detr_data::Error::file(
                    &path,
                    format!("is not a readable PyTorch checkpoint: {error}"),
                )
            };
            let checkpoint = pickle::read_checkpoint(&bytes).map_err(to_error)?;
            return match checkpoint.tensors.keys().any(|name| name.contains("transformer.decoder."))
            {
                true => authors::import_weights(&path, checkpoint),
                false => transformers::import_weights(&path, checkpoint.tensors),
            };
        }
        let file = TensorFile::parse(&path, &bytes)?;
        drop(bytes);
        match file.parse_header::<Header>(FORMAT)? {
            Some(Header { blueprint }) => Ok(Self { blueprint, tensors: file.tensors }),
            None => transformers::import_weights(&path, file.tensors),
        }
    }

    /// Writes one safetensors file, from which [`Weights::load`] rebuilds the model. Tensors that
    /// are not finite are an error, and then nothing is written.
    pub fn save(&self, path: &Path) -> Result<()> {
        check_finite(&self.tensors)?;
        TensorFile::write(
            path,
            FORMAT,
            &Header { blueprint: self.blueprint.clone() },
            &self.tensors,
        )
    }

    /// Converts tensors from the names and layouts of transformers' DETR to this project's.
    pub fn from_transformers(
        tensors: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        pytorch::import_tensors(tensors, transformers_names::import_name)
    }

    /// Builds the model, frozen for inference. The tensors must be finite, and match it exactly.
    pub fn into_model(self, parts: &Parts, device: &Device) -> Result<Detr> {
        check_finite(&self.tensors)?;
        let params = Params::new(Seed(0), device).with_values(self.tensors);
        let model = self.blueprint.build(parts, frozen(params.builder()))?;
        check_load_report(&params.get_load_report())?;
        Ok(model)
    }

    /// Checks that the tensors are finite, and have exactly the names and shapes of the model's
    /// parameters.
    pub fn validate(&self, parts: &Parts) -> Result<()> {
        check_finite(&self.tensors)?;
        let (mut tensors, mut report) = (self.tensors.clone(), LoadReport::default());
        for (name, shape) in self.blueprint.list_parameter_shapes(parts)? {
            match tensors.remove(&name) {
                None => report.missing.push(name),
                Some(tensor) if *tensor.shape() != shape => {
                    report.mismatched.push((name, tensor, shape))
                }
                Some(_) => {}
            }
        }
        check_load_report(&LoadReport { unexpected: tensors.into_keys().collect(), ..report })
    }
}

/// Returns an error that lists every difference, so that no layer silently keeps random weights.
fn check_load_report(LoadReport { missing, mismatched, unexpected }: &LoadReport) -> Result<()> {
    let mismatched: Vec<_> = mismatched
        .iter()
        .map(|(name, actual, expected)| format!("{name} is {:?}, not {expected:?}", actual.shape()))
        .collect();
    let groups =
        [("missing", missing), ("of another shape", &mismatched), ("not used", unexpected)];
    let groups = groups.iter().filter(|(_, names)| !names.is_empty());
    let lines: String = groups
        .map(|(label, names)| {
            format!("\n  {} {label}: {}", names.len(), format_truncated_list(*names, 8))
        })
        .collect();
    match lines.is_empty() {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "the weights do not fit the model; use the recipe that they were trained with{lines}"
        ))),
    }
}

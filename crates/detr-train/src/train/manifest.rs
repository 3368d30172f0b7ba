//! What a run was trained on: digests of its inputs, and the identity of each training image.

use crate::recipe::Recipe;
use crate::train::data::RunData;
use crate::train::image_keys::{ImageKeys, combine_digests, compute_image_keys, digest_record};
use crate::train::lab::Lab;
use crate::train::run_directory::{MANIFEST_FILE, find_run_directory};
use anyhow::{Result, ensure};
use candle_core::DType;
use detr::Weights;
use detr_core::Seed;
use detr_data::{Segmentation, Split, files};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The version of the manifest file, which also covers how its digests are computed.
const FORMAT: u32 = 1;
/// The number of leading values of each tensor that enter the weights' digest. Any training changes them.
const DIGEST_VALUE_COUNT: usize = 64;

/// Digests of the inputs of a run that its recipe does not contain.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    /// File names, sizes and annotations of both splits.
    pub labels: u64,
    /// The image files of both splits.
    pub images: u64,
    /// `train.weights`, or 0 without any.
    pub weights: u64,
}

/// The contents of a run's manifest file.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub fingerprint: Fingerprint,
    /// The images that this run trained on.
    trained: ImageKeys,
    /// The images that its initial weights had been trained on.
    pub inherited: ImageKeys,
}

impl Manifest {
    /// Returns the manifest of a new run from `weights`, which `source` names. It has no data yet.
    pub fn from_initial_weights(lab: &Lab, source: &str, weights: &Weights) -> Result<Self> {
        Ok(Self {
            fingerprint: Fingerprint { weights: digest_weights(weights)?, ..Default::default() },
            inherited: read_trained_images(lab, source)?,
            ..Self::default()
        })
    }

    /// Reads every image file of `data`, and adds it to the manifest.
    pub fn record_data(&mut self, data: &RunData, recipe: &Recipe) {
        let [training, validation] =
            [&data.training, &data.validation].map(|split| compute_image_keys(&*split.dataset));
        self.format = FORMAT;
        self.fingerprint.images = combine_digests(training.iter().chain(&validation).copied());
        let validation: ImageKeys = validation.into_iter().collect();
        // The data's own `val` split stays complete, even if it has a copy of a training image.
        let is_trained_only = |key: &u64| recipe.eval.on_training_set || !validation.contains(key);
        self.trained.extend(training.into_iter().filter(is_trained_only));
    }

    /// Reads the manifest in a run's `directory`. A format-1 run has none, nor has one that has not started.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(MANIFEST_FILE);
        let manifest: Option<Self> = path.exists().then(|| files::read_json(&path)).transpose()?;
        let format = manifest.as_ref().map_or(FORMAT, |manifest| manifest.format);
        ensure!(
            format <= FORMAT,
            "{} has format {format}, but this release reads up to {FORMAT}; upgrade",
            path.display()
        );
        Ok(manifest)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        Ok(files::write(&directory.join(MANIFEST_FILE), serde_json::to_string(self)?)?)
    }
}

/// Returns the images that the weights `source` were trained on, if they are in a run directory. For a
/// format-1 run, those are the ones that its recipe selects, if its data is still there.
pub fn read_trained_images(lab: &Lab, source: &str) -> Result<ImageKeys> {
    let Some(directory) = find_run_directory(Path::new(source)) else {
        return Ok(ImageKeys::new());
    };
    let reconstruct = || {
        let (recipe, mut manifest) = (lab.read_run_recipe(directory, &[])?, Manifest::default());
        manifest.record_data(&RunData::select(&lab.open_data(&recipe)?, &recipe)?, &recipe);
        anyhow::Ok(manifest)
    };
    let manifest = Manifest::read(directory)?.or_else(|| reconstruct().ok()).unwrap_or_default();
    Ok(&manifest.trained | &manifest.inherited)
}

/// Returns a digest of everything in `data` that training or evaluation reads, except the images' pixels.
pub fn digest_labels(data: &RunData, recipe: &Recipe) -> Result<u64> {
    let digest_split = |split: &Split| {
        let digest_image = |index| {
            let record = split.dataset.record(index);
            let has_segment_map = record
                .objects
                .iter()
                .any(|object| matches!(object.segmentation, Segmentation::Segment(_)));
            let map = (has_segment_map && recipe.model.masks.is_some())
                .then(|| split.dataset.load_segment_map(index));
            let ids = map.transpose()?.map(|map| map.ids).unwrap_or_default();
            let runs =
                ids.chunk_by(|a, b| a == b).flat_map(|run| [run[0].into(), run.len() as u64]);
            Ok(combine_digests([
                digest_record(&record, recipe.model.masks.is_some()),
                combine_digests(runs),
            ]))
        };
        let digests = (0..split.dataset.len()).into_par_iter().map(digest_image);
        digests.collect::<Result<Vec<_>>>().map(combine_digests)
    };
    let categories = data.training.dataset.categories().iter();
    let categories =
        categories.map(|category| Seed(category.is_thing.into()).named(&category.name).0);
    Ok(combine_digests([
        combine_digests(categories),
        digest_split(&data.training)?,
        digest_split(&data.validation)?,
    ]))
}

fn digest_weights(weights: &Weights) -> Result<u64> {
    let digest_tensor = |tensor: &candle_core::Tensor| {
        let values =
            tensor.flatten_all()?.narrow(0, 0, tensor.elem_count().min(DIGEST_VALUE_COUNT))?;
        Ok(combine_digests(values.to_dtype(DType::F64)?.to_vec1()?.into_iter().map(f64::to_bits)))
    };
    weights.tensors.values().map(digest_tensor).collect::<Result<Vec<_>>>().map(combine_digests)
}

//! The digest of everything that a frozen backbone's output depends on, except its input.

use crate::recipe::Recipe;
use crate::train::learner::Learner;
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use detr_core::{Seed, Size, Target};
use detr_nn::{FeatureMap, Pass, runtime};
use rand::Rng;
use safetensors::View;

/// The version of the entries' format and of their keys.
const FORMAT: u64 = 1;
/// The size of the image on which the backbone is tested.
const PROBE_SIZE: Size = Size { width: 64, height: 64 };

/// Returns a digest of the backbone of `learner`: its config, weights and device, and its output on
/// one image, which also reflects a plug-in's code. Fails unless it is frozen and deterministic.
pub fn compute_fingerprint(recipe: &Recipe, learner: &Learner) -> Result<Seed> {
    let (params, device) = (&learner.params, learner.params.device());
    ensure!(
        !params.trainable().iter().any(|(name, _)| detr::is_backbone_parameter(name)),
        "the backbone is not frozen; set `optimizer.rates.backbone` to 0"
    );
    let config = serde_json::to_string(&recipe.model.backbone)?;
    let hardware =
        (runtime::get_gpu_name(device), runtime::get_instruction_set(), runtime::has_bf16());
    let description = format!("{} {hardware:?} {config}", env!("CARGO_PKG_VERSION"));
    let output_digest = params.preserve_buffers(|| digest_probe_output(learner))??;
    let mut digest = output_digest.fold_in(FORMAT).named(&description);
    for (name, weight) in params.values() {
        if detr::is_backbone_parameter(&name) {
            digest = digest_tensor(digest.named(&name), &weight)?;
        }
    }
    Ok(digest)
}

/// Derives a digest from `digest` and the shape, the data type and every value of `tensor`.
pub fn digest_tensor(digest: Seed, tensor: &Tensor) -> candle_core::Result<Seed> {
    let digest = digest.named(&format!("{:?} {:?}", tensor.dims(), tensor.dtype()));
    Ok(digest.hash_bytes(&View::data(&tensor.to_device(&Device::Cpu)?)))
}

/// Returns a digest of the backbone's output on a fixed image. Fails if a training pass draws
/// random numbers, or gives another output than an inference pass.
fn digest_probe_output(learner: &Learner) -> Result<Seed> {
    let mut pixels = vec![0; 3 * PROBE_SIZE.area()];
    Seed(0).create_rng().fill_bytes(&mut pixels);
    let image = FeatureMap::from_pictures(&[(&pixels, PROBE_SIZE)], learner.params.device())?;
    let digest_output = |pass: &mut Pass| {
        let maps = learner.model.extract_features(&image, pass)?;
        maps.iter().try_fold(Seed(0), |digest, map| digest_tensor(digest, &map.values))
    };
    let targets = [Target::default()];
    let create_training_pass = || Pass::training(Seed(0), &targets);
    let mut pass = create_training_pass();
    let digest = digest_output(&mut pass)?;
    // Skipping a draw would also change the dropout masks of all later parts.
    ensure!(pass.draw() == create_training_pass().draw(), "the backbone draws random numbers");
    ensure!(
        digest == digest_output(&mut Pass::inference())?,
        "the backbone's output differs between training and inference"
    );
    Ok(digest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::lab::Lab;
    use detr::detr_backbone::Backbone;
    use detr_nn::Level;

    /// Multiplies the images by a factor that may depend on the pass.
    struct ScalingBackbone(fn(&mut Pass) -> f64);

    impl Backbone for ScalingBackbone {
        fn levels(&self) -> Vec<Level> {
            vec![Level { channels: 3, stride: 1 }]
        }

        fn forward(
            &self,
            images: &FeatureMap,
            pass: &mut Pass,
        ) -> candle_core::Result<Vec<FeatureMap>> {
            Ok(vec![images.derive((&images.values * self.0(pass))?)?])
        }
    }

    #[test]
    fn fingerprint_reflects_code_and_rejects_non_deterministic_backbones() -> Result<()> {
        let lab = Lab::default();
        let recipe = lab.recipe("shapes", &[], &["optimizer.rates.backbone=0"])?;
        let categories = detr::Blueprint::coco().categories;
        let mut learner = Learner::from_scratch(&lab, &recipe, &categories, &Device::Cpu)?;
        let mut compute = |get_factor| {
            learner.model.backbone = Box::new(ScalingBackbone(get_factor));
            compute_fingerprint(&recipe, &learner).map_err(|error| error.to_string())
        };
        assert_eq!(compute(|_| 1.0).unwrap(), compute(|_| 1.0).unwrap());
        assert_ne!(compute(|_| 1.0).unwrap(), compute(|_| 2.0).unwrap());
        let error = compute(|pass| pass.draw().map_or(1.0, |_| 1.0)).unwrap_err();
        assert!(error.contains("draws random numbers"), "{error}");
        let error = compute(|pass| pass.is_training().into()).unwrap_err();
        assert!(error.contains("between training and inference"), "{error}");
        Ok(())
    }
}

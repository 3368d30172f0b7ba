use super::create_lab;
use anyhow::Result;
use candle_core::{D, Device, Tensor};
use detr_nn::check::{compute_relative_error, sample_normal};
use detr_nn::detr_core::{Seed, Size};
use detr_nn::{FeatureMap, Pass};
use detr_train::detr::{Initialisation, Weights};
use detr_train::{Batch, Learner};
use std::collections::HashMap;

/// Returns the state dict of a classifier with one stage. Its kernel is `[3, 3, 3, 3]`, so that no
/// shape check could detect a permutation.
fn create_state_dict() -> Result<HashMap<&'static str, Tensor>> {
    let create_vector = |values: [f32; 3]| Tensor::new(&values, &Device::Cpu);
    Ok(HashMap::from([
        ("features.0.conv.weight", sample_normal(&[3, 3, 3, 3], Seed(0))?),
        ("features.0.bn.weight", create_vector([1.0, 2.0, 0.5])?),
        ("features.0.bn.bias", create_vector([9.0, 8.0, 7.0])?),
        ("features.0.bn.running_mean", create_vector([0.1, -0.2, 0.3])?),
        ("features.0.bn.running_var", create_vector([4.0, 5.0, 6.0])?),
        ("features.0.bn.num_batches_tracked", Tensor::new(7i64, &Device::Cpu)?),
        ("classifier.weight", sample_normal(&[10, 3], Seed(1))?),
    ]))
}

#[test]
fn pretrained_kernel_and_statistics_are_loaded_updated_and_saved() -> Result<()> {
    let (directory, state_dict, lab) = (tempfile::tempdir()?, create_state_dict()?, create_lab()?);
    let [pretrained, trained] = ["pretrained", "trained"].map(|name| directory.path().join(name));
    candle_core::safetensors::save(&state_dict, &pretrained)?;
    let source = format!("model.backbone.pretrained='{}'", pretrained.display());
    let settings = ["model.backbone.channels=[3]", "model.encoder.layers=0", &source];
    let recipe = lab.recipe("shapes", &["stock-backbone"], &settings)?;
    let scenes = lab.open_data(&recipe)?.training()?.dataset;
    let mut learner = Learner::new(
        &lab,
        &recipe,
        scenes.categories(),
        Initialisation::PretrainedBackbone,
        &Device::Cpu,
    )?;

    // The one output of a 2x2 image, computed directly from the file's tensors.
    let pixels: [u8; 12] = std::array::from_fn(|index| (index * index * 2) as u8);
    let images = FeatureMap::from_pictures(&[(&pixels, Size::new(2, 2))], &Device::Cpu)?;
    let output = learner.model.forward(&images, &mut Pass::inference())?;
    let input = Tensor::new(&pixels.map(|byte| f32::from(byte) / 127.5 - 1.0), &Device::Cpu)?;
    let input = input.reshape((2, 2, 3))?.permute((2, 0, 1))?;
    let get = |name: &str| &state_dict[&*format!("features.0.{name}")];
    let kernel = get("conv.weight").narrow(2, 1, 2)?.narrow(3, 1, 2)?;
    let convolved = kernel.broadcast_mul(&input)?.flatten_from(1)?.sum(D::Minus1)?;
    let std = (get("bn.running_var") + 1e-5)?.sqrt()?;
    let normalised = ((convolved - get("bn.running_mean"))? / std)?;
    let expected = ((normalised * get("bn.weight"))? + get("bn.bias"))?;
    assert!(
        compute_relative_error(&output.feature_maps[0].values.flatten_all()?, &expected)? < 1e-5
    );

    learner.step(&[Batch::load(&*scenes, &[0, 1], &recipe, 0, &Device::Cpu)?], 1.0)?;
    learner.get_weights().save(&trained)?;
    let weights = Weights::load(trained.to_str().unwrap())?;
    for statistic in ["bn.running_mean", "bn.running_var"] {
        let name = format!("backbone.0.{statistic}");
        assert!(compute_relative_error(&weights.tensors[&name], get(statistic))? > 1e-3);
        assert!(learner.params.trainable().iter().all(|(trainable, _)| *trainable != name));
    }
    // The reloaded model uses the statistics that training left in the live one.
    let reloaded = weights.into_model(&lab.parts, &Device::Cpu)?;
    let [expected, actual] =
        [&learner.model, &reloaded].map(|model| model.forward(&images, &mut Pass::inference()));
    assert_eq!(
        compute_relative_error(&actual?.feature_maps[0].values, &expected?.feature_maps[0].values)?,
        0.0
    );
    Ok(())
}

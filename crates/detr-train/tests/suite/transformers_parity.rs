//! Agreement with transformers' descendants of DETR, and with its DINOv2. The script
//! `benches/peers/descendants.py` writes the models and their outputs into `DETR_DESCENDANTS`.

use crate::reference::{assert_within, build_batch};
use candle_core::{Device, Tensor};
use detr::{Initialisation, TensorFile, Weights};
use detr_core::{Seed, Target};
use detr_data::{RgbImage, get_image_size};
use detr_nn::check::compute_relative_error;
use detr_nn::{FeatureMap, Params, Pass};
use detr_train::{Lab, Learner, Recipe};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// The models that can be exported again. The part of a name before `+` is its recipe.
const DEFORMABLE_MODELS: [&str; 5] = [
    "deformable-detr",
    "deformable-detr+refinement",
    "deformable-detr+two-stage",
    "rf-detr",
    "rf-detr+one-window",
];

fn get_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("DETR_DESCENDANTS").expect("DETR_DESCENDANTS is not set"))
        .join(name)
}

fn load_weights(name: &str) -> Weights {
    Weights::load(get_path(name).to_str().unwrap()).unwrap()
}

fn read_results(name: &str) -> BTreeMap<String, Tensor> {
    TensorFile::read(&get_path(name).join("results.safetensors")).unwrap().tensors
}

fn compute_norm(tensor: &Tensor) -> f32 {
    tensor.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap().sqrt()
}

fn assert_detector_matches(name: &str) {
    println!("{name}");
    let (lab, weights, stored) = (Lab::default(), load_weights(name), read_results(name));
    let recipe_name = name.split('+').next().unwrap();
    // transformers weights the class loss by 1, where the authors and our recipes may have 2.
    let auxiliary = format!("loss.auxiliary={}", DEFORMABLE_MODELS.contains(&name));
    let recipe = lab.recipe(recipe_name, &[], &[&auxiliary, "loss.class.weight=1"]).unwrap();
    let recipe = Recipe { model: weights.blueprint.model, ..recipe };
    let start = Initialisation::Checkpoint(weights.tensors);
    let learner =
        Learner::new(&lab, &recipe, &weights.blueprint.categories, start, &Device::Cpu).unwrap();
    let batch = build_batch(&stored);
    let mut output = learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
    assert_within("logits", &output.get_final_predictions().logits, &stored["logits"], 2e-3);
    assert_within("boxes", &output.get_final_predictions().boxes, &stored["pred_boxes"], 1e-4);

    // Only for RF-DETR does transformers have a loss on the proposals, and groups of queries.
    if recipe_name == "rf-detr" {
        output = learner
            .model
            .forward(&batch.images, &mut Pass::training(Seed(0), &batch.targets))
            .unwrap();
    }
    let object_count: usize = batch.targets.iter().map(Target::len).sum();
    let loss = learner.compute_loss(&output, &batch, object_count as f64).unwrap().total;
    let error = compute_relative_error(&loss, &stored["loss"]).unwrap();
    assert!(error < 1e-4, "{loss}, expected {}", stored["loss"]);

    let (gradients, expected) =
        (detr_nn::backward(&loss).unwrap(), load_weights(&format!("{name}/gradients")).tensors);
    let mut errors = Vec::new();
    for (key, weight) in learner.params.trainable() {
        let (actual, expected) = (gradients.get(&weight), &expected[&key]);
        // Some gradients are zero in exact arithmetic.
        if compute_norm(expected) < 1e-6 {
            assert!(actual.is_none_or(|actual| compute_norm(actual) < 1e-4), "{key}");
            continue;
        }
        let actual = actual.unwrap_or_else(|| panic!("{key} has no gradient"));
        assert!((compute_norm(actual) / compute_norm(expected) - 1.0).abs() < 0.01, "{key}");
        errors.push(compute_relative_error(actual, expected).unwrap());
    }
    errors.sort_by(f64::total_cmp);
    let (median, maximum) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!(
        "loss: {error:.1e}; {} gradients: median {median:.1e}, maximum {maximum:.1e}",
        errors.len()
    );
    assert!(median < 1e-3 && maximum < 2e-2);
}

#[test]
#[ignore = "needs DETR_DESCENDANTS"]
fn conditional_and_dab_detr_match() {
    ["conditional-detr", "dab-detr"].into_iter().for_each(assert_detector_matches);
}

#[test]
#[ignore = "needs DETR_DESCENDANTS"]
fn deformable_detr_and_rf_detr_match() {
    DEFORMABLE_MODELS.into_iter().for_each(assert_detector_matches);
}

/// The script's `--check-exports` then loads these directories in transformers.
#[test]
#[ignore = "needs DETR_DESCENDANTS"]
fn exports_import_to_the_same_weights() {
    for name in DEFORMABLE_MODELS {
        let (source, export_name) = (load_weights(name), format!("{name}/export"));
        source.export(&get_path(&export_name), &Lab::default().parts).unwrap();
        let imported = load_weights(&export_name);
        assert_eq!(imported.blueprint, source.blueprint);
        assert!(imported.tensors.keys().eq(source.tensors.keys()));
        for (actual, expected) in imported.tensors.values().zip(source.tensors.values()) {
            assert_eq!(compute_relative_error(actual, expected).unwrap(), 0.0);
        }
    }
}

#[test]
#[ignore = "needs DETR_DESCENDANTS"]
fn rf_detr_preprocessing_matches() {
    let (blueprint, stored) = (load_weights("rf-detr").blueprint, read_results("rf-detr"));
    let (height, width, _) = stored["image.0"].dims3().unwrap();
    let pixels = stored["image.0"].flatten_all().unwrap().to_vec1().unwrap();
    let image = RgbImage::from_raw(width as u32, height as u32, pixels).unwrap();
    let format = blueprint.model.input;
    let size = format.compute_input_size(blueprint.resize, get_image_size(&image));
    let resized = format.resize_image(&image, size).unwrap();
    let actual = FeatureMap::from_pictures(&[(&resized, size)], &Device::Cpu).unwrap().values;
    // Each of the resize's two passes rounds by up to half a grey level, which transformers does not.
    assert_within("pixels", &actual, &stored["processed"], 1.01 / 255.0 / 0.224);
}

#[test]
#[ignore = "needs DETR_DESCENDANTS"]
fn vision_transformer_features_match() {
    let swiglu_path = format!("pretrained = {:?}", get_path("swiglu"));
    for (name, settings) in [
        ("dinov2-small", "outputs = [3, 11]"),
        ("dinov2-with-registers-small", "outputs = [3, 11], registers = 4, antialias = true"),
        (
            "swiglu",
            &format!(
                "outputs = [2, 4], width = 48, head_width = 16, positions = 5, swiglu = true, {swiglu_path}"
            ),
        ),
    ] {
        let (lab, stored) = (Lab::default(), read_results(name));
        let recipe = lab
            .recipe("shapes", &["dinov2"], &[&format!("model.backbone = {{ {settings} }}")])
            .unwrap();
        let blueprint = detr::Blueprint { model: recipe.model, ..detr::Blueprint::coco() };
        let params = Params::new(Seed(0), &Device::Cpu);
        let model = Initialisation::PretrainedBackbone
            .build(&blueprint, &lab.parts, &params)
            .unwrap()
            .model;
        let maps =
            model.extract_features(&build_batch(&stored).images, &mut Pass::inference()).unwrap();
        assert_eq!(maps.len(), 2);
        for (index, map) in maps.iter().enumerate() {
            let error =
                compute_relative_error(&map.values, &stored[&format!("features.{index}")]).unwrap();
            println!("{name}, map {index}: {error:.1e}");
            assert!(error < 1e-4);
        }
    }
}

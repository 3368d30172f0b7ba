//! Agreement with the authors' code and the official evaluators, whose outputs are in the directory
//! `DETR_TEST_DATA`. These tests download `facebook/detr-resnet-50`.

use crate::sandbox::Sandbox;
use candle_core::{DType, Device, Tensor};
use detr::{Initialisation, TensorFile, Weights};
use detr_core::{Mask, Size, Target};
use detr_data::{RgbImage, Sample};
use detr_nn::check::compute_relative_error;
use detr_nn::{Pass, Query};
use detr_train::{Batch, Lab, Learner};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::PathBuf;

type Tensors = BTreeMap<String, Tensor>;

const RELEASED_MODEL: &str = "facebook/detr-resnet-50";
const OBJECT_COUNT: f64 = 9.0;

fn get_reference_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("DETR_TEST_DATA").expect("DETR_TEST_DATA is not set"))
        .join("reference")
        .join(name)
}

fn read_reference_json(name: &str) -> Value {
    detr_data::files::read_json(&get_reference_path(name)).unwrap()
}

fn read_reference_tensors(name: &str) -> Tensors {
    TensorFile::read(&get_reference_path(name)).unwrap().tensors
}

fn to_f64(scalar: &Tensor) -> f64 {
    scalar.to_dtype(DType::F64).unwrap().to_scalar().unwrap()
}

fn assert_near(name: &str, actual: f64, expected: &Value, relative_tolerance: f64) {
    assert!(
        (actual / expected.as_f64().unwrap() - 1.0).abs() <= relative_tolerance,
        "{name}: {actual}, expected {expected}"
    );
}

pub fn assert_within(name: &str, actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let difference = to_f64(&(actual - expected).unwrap().abs().unwrap().max_all().unwrap());
    println!("{name}: {difference:.1e}");
    assert!(difference <= tolerance, "{name}: {difference}");
}

fn load_reference_batch() -> Batch {
    build_batch(&read_reference_tensors("batch.safetensors"))
}

pub fn build_batch(stored: &Tensors) -> Batch {
    let build_sample = |index: usize| {
        let get_tensor = |name: &str| &stored[&format!("{name}.{index}")];
        let get_bytes =
            |name: &str| get_tensor(name).flatten_all().unwrap().to_vec1::<u8>().unwrap();
        let (height, width, _) = get_tensor("image").dims3().unwrap();
        let target = Target {
            classes: get_tensor("labels")
                .to_vec1::<i64>()
                .unwrap()
                .into_iter()
                .map(|id| id as usize)
                .collect(),
            boxes: get_tensor("boxes")
                .to_vec2::<f32>()
                .unwrap()
                .iter()
                .map(|b| [b[0], b[1], b[2], b[3]].into())
                .collect(),
            masks: (if stored.contains_key("masks.0") { get_bytes("masks") } else { Vec::new() })
                .chunks(width * height)
                .map(|pixels| Mask { size: Size { width, height }, pixels: pixels.into() })
                .collect(),
        };
        Sample {
            picture: RgbImage::from_raw(width as u32, height as u32, get_bytes("image")).unwrap(),
            target,
        }
    };
    Batch::from_samples(vec![build_sample(0), build_sample(1)], &Device::Cpu).unwrap()
}

/// Returns a learner with the released weights and no dropout. `extra_tensors` has transformers' layout.
fn create_learner(recipe: &str, settings: &[&str], extra_tensors: Tensors) -> Learner {
    let (lab, Weights { blueprint, mut tensors }) =
        (Lab::default(), Weights::load(RELEASED_MODEL).unwrap());
    tensors.extend(Weights::from_transformers(extra_tensors).unwrap());
    let recipe =
        lab.recipe(recipe, &[], &[settings, &["model.transformer.dropout=0"]].concat()).unwrap();
    Learner::new(
        &lab,
        &recipe,
        &blueprint.categories,
        Initialisation::Checkpoint(tensors),
        &Device::Cpu,
    )
    .unwrap()
}

/// Checks every gradient's norm, and returns the sorted relative errors against the stored gradients.
fn compute_gradient_errors(
    learner: &Learner,
    loss: &Tensor,
    norms: &Value,
    stored: &Tensors,
) -> Vec<f64> {
    let gradients = detr_nn::backward(loss).unwrap();
    let actual: Tensors = learner
        .params
        .trainable()
        .into_iter()
        .map(|(name, weight)| (name, gradients.get(&weight).unwrap().clone()))
        .collect();
    let compute_norm =
        |gradient: &Tensor| to_f64(&gradient.sqr().unwrap().sum_all().unwrap()).sqrt();
    let norms = norms.as_object().unwrap().iter().map(|(name, norm)| {
        (name.clone(), Tensor::new(norm.as_f64().unwrap(), &Device::Cpu).unwrap())
    });
    let norms = Weights::from_transformers(norms.collect()).unwrap();
    assert!(norms.keys().eq(actual.keys()));
    // Some gradients are zero in exact arithmetic.
    let is_non_zero = |name: &String| to_f64(&norms[name]) >= 1e-6;
    for name in norms.keys().filter(|name| is_non_zero(name)) {
        assert_near(name, compute_norm(&actual[name]), &to_f64(&norms[name]).into(), 0.01);
    }
    let stored = stored.iter().filter_map(|(name, gradient)| {
        Some((name.strip_prefix("grad.")?.into(), gradient.clone()))
    });
    let stored = Weights::from_transformers(stored.collect())
        .unwrap()
        .into_iter()
        .filter(|(name, _)| is_non_zero(name));
    let mut errors: Vec<_> = stored
        .map(|(name, expected)| compute_relative_error(&actual[&name], &expected).unwrap())
        .collect();
    errors.sort_by(f64::total_cmp);
    println!(
        "gradients: median {:.1e}, max {:.1e}",
        errors[errors.len() / 2],
        errors[errors.len() - 1]
    );
    errors
}

#[test]
#[ignore = "needs DETR_TEST_DATA"]
fn outputs_losses_gradients_and_six_steps_match_authors_code() {
    let (mut learner, batch) =
        (create_learner("paper", &[], Tensors::new()), load_reference_batch());
    let (stored, expected) =
        (read_reference_tensors("step.safetensors"), read_reference_json("step.json"));
    let output = learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
    let (logits, boxes): (Vec<_>, Vec<_>) =
        output.sets.iter().map(|set| (&set.logits, &set.boxes)).unzip();
    assert_within("logits", &Tensor::stack(&logits, 0).unwrap(), &stored["logits"], 2e-3);
    assert_within("boxes", &Tensor::stack(&boxes, 0).unwrap(), &stored["pred_boxes"], 1e-4);

    let loss = learner.compute_loss(&output, &batch, OBJECT_COUNT).unwrap();
    assert_eq!(loss.sets.len(), 6);
    for (set, expected) in loss.sets.iter().zip(expected["layers"].as_array().unwrap()) {
        let queries: Vec<Vec<_>> = set
            .assignment
            .iter()
            .map(|pairs| pairs.iter().map(|pair| pair.query).collect())
            .collect();
        assert_eq!(serde_json::json!(queries), expected["query_of_target"]);
        set.terms
            .iter()
            .for_each(|(name, value)| assert_near(name, to_f64(value), &expected[name], 1e-4));
    }
    let errors = compute_gradient_errors(&learner, &loss.total, &expected["grad_norms"], &stored);
    assert!(errors[errors.len() / 2] <= 1e-3 && errors[errors.len() - 1] <= 2e-2);

    let batches = [batch];
    for expected in expected["total_loss"].as_array().unwrap() {
        let loss = learner.step(&batches, 1.0).unwrap().loss;
        println!("loss: {loss}, expected {expected}");
        assert_near("loss", loss, expected, 0.02);
    }
}

#[test]
#[ignore = "needs DETR_TEST_DATA"]
fn mask_head_matches_authors_code() {
    let (stored, expected, batch) = (
        read_reference_tensors("masks.safetensors"),
        read_reference_json("masks.json"),
        load_reference_batch(),
    );
    let head = stored
        .clone()
        .into_iter()
        .filter(|(name, _)| name.starts_with("mask_head.") || name.starts_with("bbox_attention."));
    let learner = create_learner("panoptic", &["train.freeze_detector=true"], head.collect());
    let output = learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
    let loss = learner.compute_loss(&output, &batch, OBJECT_COUNT).unwrap();
    for term in ["focal", "dice"] {
        let (_, value) = loss.sets[5].terms.iter().find(|(name, _)| name == term).unwrap();
        assert_near(term, to_f64(value), &expected[term], 1e-4);
    }
    let errors = compute_gradient_errors(&learner, &loss.total, &expected["grad_norms"], &stored);
    assert!(errors[errors.len() - 1] <= 0.01);

    let attention = detr::detr_panoptic::AttentionMaps::new(
        256,
        8,
        learner.params.builder().pp("masks.attention"),
    )
    .unwrap();
    for (image, pairs) in loss.sets[5].assignment.iter().enumerate() {
        let queries: Vec<_> = pairs.iter().map(|pair| Query { image, index: pair.query }).collect();
        let maps = attention
            .forward(output.get_mask_inputs(), &queries)
            .unwrap()
            .permute((0, 3, 1, 2))
            .unwrap();
        assert_within("attention maps", &maps, &stored[&format!("attention_maps.{image}")], 1e-3);
        assert!(
            compute_relative_error(&maps, &stored[&format!("attention_maps.{image}")]).unwrap()
                < 1e-3
        );
        assert_within(
            "mask logits",
            &learner.model.predict_masks(&output, &queries).unwrap(),
            &stored[&format!("mask_logits.{image}")],
            1e-3,
        );
    }
}

#[test]
#[ignore = "needs DETR_TEST_DATA"]
fn metrics_match_official_evaluators() {
    let (sandbox, expected) = (Sandbox::new(), read_reference_json("scores.json"));
    let evaluate = |data: &str, file: &str| {
        sandbox.run_for_json(&format!(
            "eval --data {{data}}/data/{data} --predictions {{data}}/{file}"
        ))
    };
    let assert_equal = |actual: &Value, expected: &Value| {
        for (name, expected) in
            expected.as_object().unwrap().iter().filter(|(name, _)| *name != "n")
        {
            assert!(
                (actual[name].as_f64().unwrap() - expected.as_f64().unwrap()).abs() <= 1e-6,
                "{name}: {}, expected {expected}",
                actual[name]
            );
        }
    };
    assert_equal(
        &evaluate("coco", "reference/detections-val2017.json")["bbox"],
        &expected["detections-val2017"],
    );
    for kind in ["bbox", "segm"] {
        let scores = evaluate(
            "cocoapi-results",
            &format!("data/cocoapi-results/instances_val2014_fake{kind}100_results.json"),
        );
        assert_equal(&scores[kind], &expected[format!("cocoapi-fake-{kind}")]);
    }
    let panoptic = &evaluate("coco", "reference/panoptic-predictions.json")["panoptic"];
    for (actual, kind) in
        [(panoptic, "All"), (&panoptic["things"], "Things"), (&panoptic["stuff"], "Stuff")]
    {
        assert_equal(actual, &expected["panoptic-predictions"][kind]);
    }
    let official = "coco-panoptic-official/panoptic_examples.json";
    assert_eq!(evaluate(official, &format!("data/{official}"))["panoptic"]["pq"], 1.0);
}

#[test]
#[ignore = "needs DETR_TEST_DATA"]
fn per_layer_ap_of_released_weights_matches_authors_code() {
    let scores = Sandbox::new().run_for_json(&format!(
        "eval --weights {RELEASED_MODEL} --data {{data}}/data/coco --per-layer --nms 0.7"
    ));
    let compute_ap_difference = |actual: &Value, expected: &Value| {
        println!("AP {}, expected {expected}", actual["ap"]);
        (actual["ap"].as_f64().unwrap() - expected.as_f64().unwrap()).abs()
    };
    assert!(compute_ap_difference(&scores["bbox_without_nms"], &0.497.into()) <= 0.004);
    for (layer, expected) in read_reference_json("scores.json")["per-decoder-layer"]
        .as_array()
        .unwrap()
        .iter()
        .enumerate()
    {
        let actual = &scores["layers"][layer];
        assert!(
            compute_ap_difference(&actual["bbox_without_nms"], &expected["ap"])
                .max(compute_ap_difference(&actual["bbox"], &expected["ap_nms"]))
                <= 0.005
        );
    }
}

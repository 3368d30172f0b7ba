//! The mask head within the complete model.

use crate::sandbox::{Sandbox, TINY_DATA};
use candle_core::{Device, Tensor};
use detr_core::Target;
use detr_nn::check::compute_relative_error;
use detr_nn::{Pass, Query};
use detr_train::{Batch, Lab, Learner};

fn create_learner_and_batch(maps: &str) -> (Learner, Batch) {
    let lab = Lab::default();
    let recipe = lab
        .recipe(
            "shapes-panoptic",
            &[],
            &[&format!("model.masks.maps={maps}"), "train.augment=paper"],
        )
        .unwrap();
    let scenes = lab.open_data(&recipe).unwrap().training().unwrap().dataset;
    let learner = Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu).unwrap();
    (learner, Batch::load(&*scenes, &[0, 1], &recipe, 0, &Device::Cpu).unwrap())
}

#[test]
fn masks_of_selected_queries_equal_rows_of_all_masks() {
    for maps in ["attention", "box"] {
        let (Learner { model, .. }, batch) = create_learner_and_batch(maps);
        let output = model.forward(&batch.images, &mut Pass::inference()).unwrap();
        let all_queries: Vec<_> =
            (0..24).map(|row| Query { image: row / 12, index: row % 12 }).collect();
        let rows = [20u32, 3, 13];
        let actual =
            model.predict_masks(&output, &rows.map(|row| all_queries[row as usize])).unwrap();
        let expected = model
            .predict_masks(&output, &all_queries)
            .unwrap()
            .index_select(&Tensor::new(&rows, &Device::Cpu).unwrap(), 0)
            .unwrap();
        assert!(compute_relative_error(&actual, &expected).unwrap() < 1e-5);
    }
}

#[test]
fn batch_without_objects_trains() {
    for maps in ["attention", "box"] {
        let (mut learner, batch) = create_learner_and_batch(maps);
        let step =
            learner.step(&[Batch { targets: vec![Target::default(); 2], ..batch }], 1.0).unwrap();
        assert!(step.terms["class"] > 0.0 && step.terms["dice"] == 0.0 && step.terms["l1"] == 0.0);
    }
}

#[test]
fn object_without_segmentation_trains_box_but_not_mask() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let read_first_terms = |run: &str| {
        let options = "--recipe shapes-panoptic --set task=instances --steps 1 --batch-size 6";
        sandbox.run_for_json(&format!("{options} --data data --out {run}"));
        let metrics = sandbox.read_text(&format!("{run}/metrics.jsonl"));
        serde_json::from_str::<serde_json::Value>(metrics.lines().next().unwrap()).unwrap()["terms"]
            .clone()
    };
    let (complete, name) = (read_first_terms("complete"), "data/annotations/instances_train.json");
    let mut labels: serde_json::Value = serde_json::from_slice(&sandbox.read(name)).unwrap();
    labels["annotations"][0]["segmentation"] = serde_json::json!([]);
    sandbox.write(name, labels.to_string());
    let partial = read_first_terms("partial");
    assert!(
        ["class", "l1", "giou"].iter().all(|term| partial[term] == complete[term]),
        "{partial}, {complete}"
    );
    assert!(partial["dice"].as_f64().unwrap() < complete["dice"].as_f64().unwrap());
}

#[test]
fn saved_segments_and_masks_reproduce_model_metrics() {
    let sandbox = Sandbox::new();
    let settings =
        "--set data.train=2 --set eval.on_training_set=true --augment none --set eval.every=1000";
    let trained =
        sandbox.run_for_json(&format!("--recipe shapes-panoptic {settings} --steps 700 --out run"));
    assert!(trained["panoptic"]["stuff"]["pq"].as_f64().unwrap() > 0.5, "{trained}");
    assert_eq!(sandbox.run_for_json("eval --weights run --split train --out saved"), trained);
    for (file, key) in [("panoptic", "panoptic"), ("masks", "segm")] {
        let scores = sandbox.run_for_json(&format!(
            "eval --predictions saved/{file}.json --data run --split train"
        ));
        assert_eq!(scores[key], trained[key]);
    }
}

#[test]
fn mask_head_trains_on_frozen_detector_and_is_independent_of_other_images() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out detector"));
    let head =
        "model.masks = { kind = 'fpn', maps = 'box', channels = [16, 8] }\nloss.dice.weight = 1";
    sandbox.write("head.toml", format!("base = 'shapes'\ntask = 'instances'\n{head}"));
    sandbox.run_for_json("--recipe head.toml --data data --weights detector --steps 3 --out run");

    image::RgbImage::new(150, 40).save(sandbox.resolve_path("wide.png")).unwrap();
    let predict = |weights: &str, other_images: &str| {
        sandbox.run_for_json(&format!(
            "predict --weights {weights} --threshold 0 data/val/scene-0.png {other_images}"
        ))[0]
            .clone()
    };
    let (detector_only, single_image) = (predict("detector", ""), predict("run", ""));
    assert_eq!(single_image["detections"][0]["bbox"], detector_only["detections"][0]["bbox"]);
    assert_eq!(single_image["detections"][0]["segmentation"]["size"], serde_json::json!([64, 64]));
    assert_eq!(predict("run", "wide.png"), single_image);
    assert_eq!(
        sandbox.run_for_json("predict --weights run --threshold 1 wide.png")[0]["detections"],
        serde_json::json!([])
    );
}

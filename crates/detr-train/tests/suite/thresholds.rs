//! A model's stored confidence thresholds, NMS, and the maximum number of detections.

use crate::sandbox::{Sandbox, TINY_DATA};
use serde_json::{Value, json};

/// Fine-tunes the panoptic fixture with IoU-aware scores, few of which exceed 0.85.
const PANOPTIC_OPTIONS: &str = "--recipe panoptic/recipe.toml --weights panoptic --steps 150 --set eval.every=1000 \
    --set optimizer.rate=5e-3 --set loss.class={iou_aware=true,no_object=1} --set data.train=64 \
    --set train.freeze_detector=false";

fn get_pq(scores: &Value) -> f64 {
    scores["panoptic"]["pq"].as_f64().unwrap()
}

#[test]
fn panoptic_threshold_is_chosen_on_training_images_and_can_be_overridden() {
    let sandbox = Sandbox::with_fixtures();
    assert_eq!(sandbox.run_for_json("eval --weights panoptic")["panoptic_threshold"], 0.85);
    let trained =
        sandbox.run_for_json(&format!("{PANOPTIC_OPTIONS} --set data.validation=30 --out run"));
    assert_eq!(sandbox.run_for_json("eval --weights run"), trained);
    let fixed = sandbox.run_for_json("eval --weights run --threshold 0.85");
    assert!(get_pq(&trained) > get_pq(&fixed) + 0.05, "{trained} {fixed}");
    assert_eq!(trained["bbox"], fixed["bbox"]);

    let other =
        sandbox.run_for_json(&format!("{PANOPTIC_OPTIONS} --set data.validation=1 --out other"));
    assert_eq!(other["panoptic_threshold"], trained["panoptic_threshold"]);
    let best_pq = get_pq(&sandbox.run_for_json("eval --weights run --split train"));
    for threshold in [0.1, 0.3, 0.5, 0.7] {
        assert!(
            best_pq
                >= get_pq(&sandbox.run_for_json(&format!(
                    "eval --weights run --split train --threshold {threshold}"
                )))
        );
    }
}

#[test]
fn best_detection_threshold_is_saved_and_used_by_default() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json("--data data --weights boxes --steps 1 --set train.keep_classes=false --set eval.on_training_set=true --out run");
    let threshold = sandbox.read_json("run/scores.json")["threshold"].as_f64().unwrap();
    assert!(
        sandbox.read_text("run/report.html").contains(&format!("predict --threshold {threshold}<"))
    );
    let predict = |options: &str| sandbox.run_for_json(&format!("predict data/images {options}"));
    assert_eq!(
        predict("--weights run"),
        predict(&format!("--weights run --threshold {threshold}"))
    );
    assert_ne!(predict("--weights run"), predict("--weights run --threshold 0.5"));
    assert_eq!(predict("--weights boxes"), predict("--weights boxes --threshold 0.5"));

    let get_f1 = |threshold: f64| {
        let scores = sandbox.run_for_json(&format!(
            "eval --weights run --data data/labels.json --threshold {threshold}"
        ));
        scores["at_threshold"]["f1"].as_f64().unwrap()
    };
    assert!(get_f1(threshold) > get_f1(0.5) && get_f1(threshold) >= get_f1(0.0));
}

#[test]
fn nms_reports_metrics_and_results_with_and_without_it() {
    let sandbox = Sandbox::with_fixtures();
    let without_nms = sandbox.run_for_json("eval --weights panoptic --out plain");
    let with_nms = sandbox.run_for_json("eval --weights panoptic --nms 0.01 --out both");
    assert_eq!(with_nms["nms"], 0.01);
    for (key, file) in [("bbox", "detections"), ("segm", "masks")] {
        assert_eq!(with_nms[format!("{key}_without_nms")], without_nms[key]);
        let expected = sandbox.read(&format!("plain/{file}.json"));
        assert!(sandbox.read(&format!("both/{file}-without-nms.json")) == expected);
        assert!(sandbox.read(&format!("both/{file}.json")).len() < expected.len());
    }
    let report = sandbox.read_text("both/report.html");
    assert!(report.contains("masks, NMS at 0.01") && report.contains("masks, no NMS"));
}

#[test]
fn query_count_top_k_and_detection_limit_grow_above_100_objects() {
    let sandbox = Sandbox::with_fixtures();
    let objects = (0..144).map(|index| json!({ "image_id": 0, "category_id": 1, "bbox": [index % 12 * 2, index / 12 * 2, 2, 2], "score": 1 }));
    let objects: Value = objects.collect();
    sandbox.write("perfect.json", objects.to_string());
    sandbox.edit_json("data/labels.json", |file| file["annotations"] = objects.clone());
    let evaluate = |options: &str| {
        sandbox.run_for_json(&format!(
            "eval --data data/labels.json --predictions perfect.json {options}"
        ))
    };
    assert_eq!(
        (&evaluate("")["bbox"]["ar100"], &evaluate("")["most_detections"]),
        (&json!(1.0), &json!(200))
    );
    assert!(evaluate("--most-detections 100")["bbox"]["ap"].as_f64() < Some(0.7));

    let arguments = "--data data --weights fast --steps 1 --set eval.on_training_set=true";
    let output = sandbox.run_for_text(&format!("{arguments} --out run"));
    for expected in
        ["`model.decoder.queries` is 150", "`model.top` is 200", "counts 200 detections", "AR200"]
    {
        assert!(output.contains(expected), "{output}");
    }
    let prediction = sandbox.run_for_json("predict data/images/0.png --weights run --threshold 0");
    assert_eq!(prediction[0]["detections"].as_array().unwrap().len(), 200);

    sandbox.run_for_json(&format!("{arguments} --set model.top=100 --out capped"));
    assert_eq!(sandbox.read_recipe("capped")["model"]["top"], 100);
    assert!(
        sandbox
            .run_for_text("eval --weights capped --data data/labels.json")
            .contains("raised from 100 to 200")
    );
}

#[test]
fn later_precision_setting_takes_precedence() {
    let sandbox = Sandbox::new();
    for (name, options) in [
        ("plain", ""),
        ("off", "--precision bf16 --set train.bf16=false"),
        ("on", "--precision f32 --set train.bf16=true"),
    ] {
        sandbox.run_for_json(&format!("{TINY_DATA} --steps 2 {options} --out {name}"));
        assert_eq!(sandbox.read_recipe(name)["train"]["bf16"], name == "on");
    }
    assert_eq!(sandbox.read_text("off/metrics.jsonl"), sandbox.read_text("plain/metrics.jsonl"));
}

//! Error types, calibration and AP by object count in the output of `eval` and `train`. The tests of
//! `detr-data` check their values by hand.

use crate::sandbox::{Sandbox, TINY_DATA};
use serde_json::{Value, json};

const ERROR_NAMES: [&str; 6] =
    ["classification", "localization", "both", "duplicate", "background", "missed"];

/// Returns the counts in `scores["errors"]`, and asserts that it has exactly the documented keys.
fn get_counts(scores: &Value) -> [u64; 6] {
    assert_eq!(scores["errors"].as_object().unwrap().len(), 6);
    ERROR_NAMES.map(|name| {
        let metrics = scores["errors"][name].as_object().unwrap();
        assert!(
            metrics.len() == 2 && (0.0..=1.0).contains(&metrics["ap50_gain"].as_f64().unwrap())
        );
        metrics["count"].as_u64().unwrap()
    })
}

/// Writes `labels.json`, its image, and `results.json` with one error of each type.
fn write_one_error_of_each_type(sandbox: &Sandbox) {
    let create_entry = |(category_id, left, score): (u32, u32, f64)| json!({ "image_id": 1, "category_id": category_id, "bbox": [left, 0, 10, 10], "score": score });
    let objects = [(1, 0, 1.0), (1, 20, 1.0), (2, 40, 1.0), (2, 60, 1.0)];
    let labels = json!({
        "images": [{ "id": 1, "file_name": "a.png", "width": 100, "height": 20 }],
        "categories": [{ "id": 1, "name": "<i>cat" }, { "id": 2, "name": "dog" }],
        "annotations": objects.map(create_entry),
    });
    let detections =
        [(1, 0, 0.9), (2, 20, 0.8), (2, 45, 0.2), (2, 5, 0.6), (1, 1, 0.5), (1, 85, 0.4)];
    sandbox.write("labels.json", labels.to_string());
    sandbox.write("results.json", json!(detections.map(create_entry)).to_string());
    image::RgbImage::new(100, 20).save(sandbox.resolve_path("a.png")).unwrap();
}

#[test]
fn eval_shows_each_error_type_in_json_table_and_report() {
    let sandbox = Sandbox::new();
    write_one_error_of_each_type(&sandbox);
    let arguments = "eval --data labels.json --predictions results.json";
    let scores = sandbox.run_for_json(&format!("{arguments} --threshold 0.3 --out saved"));
    assert_eq!(get_counts(&scores["bbox"]), [1; 6]);
    // Without the localization error, its object is missed.
    assert_eq!(get_counts(&scores["at_threshold"]), [1, 0, 1, 1, 1, 2]);
    assert_eq!(scores["bbox"]["by_object_count"][0]["max_objects"], 4);
    // Each detection has its own bin: (0.1 + 0.8 + 0.2 + 0.6 + 0.5 + 0.4) / 6.
    let ece = scores["bbox"]["calibration"]["ece"].as_f64().unwrap();
    assert!((ece - 2.6 / 6.0).abs() < 1e-9, "{ece}");

    let text = sandbox.run_for_text(arguments);
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(words.contains(&format!("{} boxes 24.8 (1)", ERROR_NAMES.join(" "))), "{text}");
    assert!(words.contains("ARL ECE") && words.ends_with("43.3"), "{text}");

    let report = sandbox.read_text("saved/report.html");
    for name in ERROR_NAMES {
        assert_eq!(report.matches(&format!("<img alt=\"{name} error in a.png\"")).count(), 1);
    }
    assert!(report.contains("perfect calibration") && report.contains("<td>3 to 4</td>"));
    assert!(report.contains("&lt;i&gt;cat 0.50") && !report.contains("<i>"));
}

#[test]
fn report_lists_examples_without_image_files_and_with_logits_as_scores() {
    let sandbox = Sandbox::new();
    write_one_error_of_each_type(&sandbox);
    std::fs::remove_file(sandbox.resolve_path("a.png")).unwrap();
    sandbox.edit_json("results.json", |results| results[0]["score"] = json!(4.5));
    let scores =
        sandbox.run_for_json("eval --data labels.json --predictions results.json --out saved");
    assert_eq!((get_counts(&scores["bbox"]), scores["bbox"].get("calibration")), ([1; 6], None));
    let report = sandbox.read_text("saved/report.html");
    assert!(report.contains("dog 0.80") && report.contains("Calibration needs"));
}

#[test]
fn train_stores_error_types_and_eval_reports_them_per_layer() {
    let sandbox = Sandbox::new();
    let trained = sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out run"));
    assert_eq!(sandbox.read_json("run/scores.json"), trained);
    let log = sandbox.read_text("run/metrics.jsonl");
    let row: Value = log.lines().last().unwrap().parse().unwrap();
    assert_eq!(get_counts(&row["bbox"]), get_counts(&trained["bbox"]));
    assert_eq!(row["bbox"]["calibration"], json!({ "ece": trained["bbox"]["calibration"]["ece"] }));

    let layers = sandbox.run_for_json("eval --weights run --per-layer")["layers"].take();
    let counts = layers.as_array().unwrap().iter().map(|layer| get_counts(&layer["bbox"]));
    let counts: Vec<_> = counts.collect();
    assert_eq!((counts.len(), counts[2]), (3, get_counts(&trained["bbox"])));
}

#[test]
fn masks_have_their_own_error_types_and_examples() {
    let sandbox = Sandbox::with_fixtures();
    let scores = sandbox.run_for_json("eval --weights panoptic --out saved");
    assert_ne!(get_counts(&scores["segm"]), get_counts(&scores["bbox"]));
    let report = sandbox.read_text("saved/report.html");
    let (_, section) = report.split_once("Error types of the masks").unwrap();
    assert!(section.contains(" error in ") && section.contains("Calibration of the masks"));
}

/// Agreement with `tidecv` 1.0.1, whose outputs are from benches/peers/tide.py.
mod reference {
    use super::*;

    #[test]
    #[ignore = "needs DETR_TEST_DATA"]
    fn counts_and_gains_match_tidecv() {
        let scores = Sandbox::new().run_for_json(
            "eval --data {data}/data/coco/annotations/instances_val2017.json \
             --predictions {data}/reference/detections-val2017.json --threshold 0.3",
        );
        // The gains are in percent, averaged over the classes that have objects.
        for (key, counts, gains) in [
            (
                "at_threshold",
                [55, 280, 97, 102, 393, 93],
                [3.204, 8.221, 0.500, 0.295, 2.055, 10.336],
            ),
            ("bbox", [662, 2124, 1214, 1835, 3562, 47], [3.703, 6.597, 0.598, 0.432, 2.803, 3.691]),
        ] {
            assert_eq!(get_counts(&scores[key]), counts);
            for (name, expected) in ERROR_NAMES.into_iter().zip(gains) {
                let actual = 100.0 * scores[key]["errors"][name]["ap50_gain"].as_f64().unwrap();
                assert!(
                    (actual / expected - 1.0).abs() < 0.02,
                    "{name}: {actual}, expected {expected}"
                );
            }
        }
    }
}

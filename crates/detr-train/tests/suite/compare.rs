//! The `compare` command. The bootstrap itself is tested in `detr-data`.

use crate::sandbox::{Sandbox, TINY_DATA};
use serde_json::{Value, json};

const VALIDATION_FILE: &str = "data/annotations/instances_val.json";

/// Returns a sandbox with a COCO data set and two result files. `all.json` detects every validation
/// object with its mask. `some.json` omits every other one, and adds a false positive.
fn create_result_files() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let mut all = sandbox.read_json(VALIDATION_FILE)["annotations"].as_array().unwrap().clone();
    all.iter_mut().for_each(|detection| detection["score"] = json!(0.5));
    let mut some: Vec<_> = all.iter().step_by(2).cloned().collect();
    some.push(json!({ "image_id": 0, "category_id": 1, "bbox": [0, 0, 2, 2], "score": 0.9 }));
    sandbox.write("all.json", json!(all).to_string());
    sandbox.write("some.json", json!(some).to_string());
    sandbox
}

/// Returns the JSON pointer and the value of each difference in `value`.
fn list_differences(value: &Value, pointer: &str) -> Vec<(String, Value)> {
    let children: Vec<_> = match value {
        Value::Object(fields) if fields.contains_key("difference") => {
            return vec![(pointer.into(), value.clone())];
        }
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..items.len()).map(|index| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let list_child = |(key, child)| list_differences(child, &format!("{pointer}/{key}"));
    children.into_iter().flat_map(list_child).collect()
}

/// Asserts that `comparison` has `metric_count` differences, whose values are those of the outputs
/// `a` and `b` of `eval`.
fn assert_matches_eval(comparison: &Value, [a, b]: [&Value; 2], metric_count: usize) {
    let differences = list_differences(comparison, "");
    assert_eq!(differences.len(), metric_count);
    for (pointer, metric) in differences {
        let [a, b] = [a, b].map(|scores| scores.pointer(&pointer).expect(&pointer));
        assert_eq!([&metric["a"], &metric["b"]], [a, b], "{pointer}");
        let expected = a.as_f64().zip(b.as_f64()).map(|(a, b)| b - a);
        assert_eq!(metric["difference"].as_f64(), expected, "{pointer}");
        assert!(metric["low"].as_f64() <= metric["high"].as_f64(), "{pointer}");
    }
    assert_eq!(comparison["bbox"]["errors"]["a"], a["bbox"]["errors"]);
    assert_eq!(comparison["bbox"]["errors"]["b"], b["bbox"]["errors"]);
}

/// The number of box or mask metrics with three classes.
const AP_METRIC_COUNT: usize = 12 + 3 * 2;

#[test]
fn file_differs_from_itself_by_exactly_zero() {
    let comparison = create_result_files().run_for_json("compare --data data some.json some.json");
    let ap = comparison["bbox"]["ap"]["a"].as_f64().unwrap();
    assert!(ap > 0.0 && ap < 1.0);
    let expected = json!({ "a": ap, "b": ap, "difference": 0.0, "low": 0.0, "high": 0.0 });
    assert_eq!(comparison["bbox"]["ap"], expected);
    for (pointer, metric) in list_differences(&comparison, "") {
        let expected = if metric["a"].is_null() { Value::Null } else { json!(0.0) };
        assert_eq!([&metric["difference"], &metric["low"], &metric["high"]], [&expected; 3], "{pointer}");
    }
}

#[test]
fn result_files_have_the_metrics_of_eval_at_any_thread_count() {
    let sandbox = create_result_files();
    let compare = |options| sandbox.run_for_json(&format!("compare --data data some.json all.json {options}"));
    let comparison = compare("--threads 1");
    let [a, b] = ["some", "all"]
        .map(|name| sandbox.run_for_json(&format!("eval --data data --predictions {name}.json")));
    assert_matches_eval(&comparison, [&a, &b], 2 * AP_METRIC_COUNT);
    assert!(comparison["segm"]["ap"]["low"].as_f64() > Some(0.0));
    assert_eq!((&comparison["images"], comparison.get("recipe_differences")), (&json!(4), None));
    assert_eq!(compare("--threads 3"), comparison);
    let [narrow, wide] = [&compare("--confidence 0.5"), &comparison].map(|json| json["bbox"]["ap"]["low"].as_f64());
    assert!(narrow > wide);
}

#[test]
fn weights_and_their_result_file_do_not_differ() {
    let sandbox = Sandbox::with_fixtures();
    let scores = sandbox.run_for_json("eval --weights boxes --data data --out saved");
    // A result file is recognised by its contents too.
    sandbox.write("detections", sandbox.read("saved/detections.json"));
    let comparison = sandbox.run_for_json("compare --data data boxes/last.safetensors detections");
    let class_count = scores["bbox"]["classes"].as_array().unwrap().len();
    assert_matches_eval(&comparison, [&scores, &scores], 12 + 2 * class_count);
    assert!(comparison["bbox"]["ap"]["a"].as_f64() > Some(0.0));
    // The runs' own data is not on this machine.
    sandbox.assert_fails_with("compare boxes fast", "/example/projects/data");
}

#[test]
fn panoptic_run_has_every_metric_of_eval() {
    let sandbox = Sandbox::with_fixtures();
    let scores = sandbox.run_for_json("eval --weights panoptic --out saved");
    let class_count = scores["panoptic"]["classes"].as_array().unwrap().len();
    let comparison = sandbox.run_for_json("compare panoptic panoptic --resamples 100 --out page");
    assert_matches_eval(&comparison, [&scores, &scores], 2 * AP_METRIC_COUNT + 3 * (3 + class_count));
    assert_eq!(comparison["recipe_differences"], json!([]));
    assert!(sandbox.read_text("page/report.html").contains("PQ stuff"));

    let with_file = sandbox.run_for_json("compare saved/panoptic.json panoptic --resamples 100");
    assert_eq!((&with_file["panoptic"], with_file.get("bbox")), (&comparison["panoptic"], None));
    for other in ["panoptic.json", "masks.json"] {
        let arguments = format!("compare --data panoptic saved/detections.json saved/{other}");
        sandbox.assert_fails_with(&arguments, "share no metric");
    }
}

#[test]
fn runs_are_compared_on_their_own_data_with_their_recipes_and_curves() {
    let sandbox = Sandbox::new();
    let train = |name: &str, options: &str| {
        sandbox.run_for_json(&format!("{TINY_DATA} --steps 2 {options} --out {name}"))
    };
    let (a, b) = (train("base", ""), train("<other>", "--seed 7 --set optimizer.clip=0.5"));
    let pair = sandbox.run_for_json("compare base <other>");
    assert_matches_eval(&pair, [&a, &b], AP_METRIC_COUNT);
    let clip = &sandbox.read_recipe("base")["optimizer"]["clip"];
    let expected = json!([{ "key": "optimizer.clip", "a": clip, "b": 0.5 }, { "key": "seed", "a": 42, "b": 7 }]);
    assert_eq!(pair["recipe_differences"], expected);

    let text = sandbox.run_for_text("compare base <other> base/last.safetensors --out page");
    for expected in ["optimizer.clip", "B - A", "C - A", "95% interval", "duplicate", "few images"] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
    let mut several = sandbox.read_json("page/comparison.json");
    let others = several.as_object_mut().unwrap().remove("others").unwrap();
    assert_eq!(several, pair);
    assert_eq!((&others[0]["b"], &others[0]["recipe_differences"]), (&json!("base/last.safetensors"), &json!([])));

    let html = sandbox.read_text("page/report.html");
    assert!(!html.contains("<other>") && html.contains("optimizer.clip"));
    let (_, curves) = html.split_once("Training curves").unwrap();
    for label in ["training loss", "giou loss", "learning rate", "gradient norm", "AP, %", "never-matched"] {
        let plot = curves.split("<svg").find(|plot| plot.contains(label)).expect(label);
        assert!(plot.contains("A: base") && plot.contains("B: &lt;other&gt;"), "{label}");
    }
    sandbox.assert_fails_with("compare base <other> --out page", "would be overwritten");

    // A run with fewer validation images has the first of them in common with the others.
    train("fewer", "--set data.validation=4");
    assert_eq!(sandbox.run_for_json("compare base fewer --resamples 100")["images"], 4);
    train("crowded", "--set data.style=crowded");
    sandbox.assert_fails_with("compare base crowded", "no labelled image in common");
}

#[test]
fn images_that_any_model_was_trained_on_are_excluded() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let options = "--recipe shapes --steps 1 --batch-size 2";
    sandbox.run_for_json(&format!("{options} --data data --out clean"));
    // The second run trains on the first three validation images of `data`, and validates on the fourth.
    let mut annotations = sandbox.read_json(VALIDATION_FILE);
    for (split, ids) in [("train", 0..3), ("val", 3..4)] {
        for (list, key) in [("images", "id"), ("annotations", "image_id")] {
            let mut entries = sandbox.read_json(VALIDATION_FILE)[list].take();
            entries.as_array_mut().unwrap().retain(|entry| ids.contains(&entry[key].as_u64().unwrap()));
            annotations[list] = entries;
        }
        sandbox.write(&format!("other/annotations/instances_{split}.json"), annotations.to_string());
        for image in annotations["images"].as_array().unwrap() {
            let name = image["file_name"].as_str().unwrap();
            sandbox.write(&format!("other/{split}/{name}"), sandbox.read(&format!("data/val/{name}")));
        }
    }
    sandbox.run_for_json(&format!("{options} --data other --out leaky"));
    let count_images = |arguments| sandbox.run_for_json(&format!("compare --data data {arguments}"))["images"].take();
    assert_eq!(count_images("clean leaky"), 1);
    assert_eq!(count_images("leaky clean"), 1);
    assert_eq!(count_images("clean leaky --split val"), 4);
}

#[test]
fn class_names_stay_text_on_the_page() {
    let sandbox = create_result_files();
    for split in ["train", "val"] {
        sandbox.edit_json(&format!("data/annotations/instances_{split}.json"), |file| {
            file["categories"][0]["name"] = json!("\"><script>");
        });
    }
    sandbox.run_for_json("compare --data data some.json all.json --out page");
    let html = sandbox.read_text("page/report.html");
    assert!(html.contains("&lt;script&gt;") && !html.contains("<script"));
    assert!(html.contains("masks by class") && !html.contains("Training curves"));
}

#[test]
fn invalid_arguments_are_errors_and_leave_no_directory() {
    let sandbox = create_result_files();
    sandbox.write("broken.json", "[{");
    let too_many = format!("--data data {}", "all.json ".repeat(27));
    for (arguments, expected) in [
        ("--data data all.json", "<B>"),
        ("all.json some.json", "`--data`"),
        ("--data data all.json runs/missing.json", "runs/missing.json"),
        ("--data data all.json broken.json", "broken.json"),
        ("--data data all.json missing", "no weights at missing"),
        ("--data data all.json some.json --split test", "no split `test`"),
        ("--data data all.json some.json --resamples 5", "got 5"),
        ("--data data all.json some.json --confidence 95", "got 95"),
        ("--data data all.json some.json --image-size 64", "every input is a result file"),
        (&too_many, "at most 26 inputs, got 27"),
    ] {
        sandbox.assert_fails_with(&format!("compare {arguments} --out page"), expected);
        assert!(!sandbox.resolve_path("page").exists(), "{arguments}");
    }
}

//! The `instance-grid` command. Its rendering and counting have unit tests.

use crate::sandbox::Sandbox;
use serde_json::json;

const COMMAND: &str = "instance-grid --weights boxes --image-size 100";

#[test]
fn missed_fraction_is_bounded_by_the_query_count_and_is_reproducible() {
    let sandbox = Sandbox::with_fixtures();
    let command = format!(
        "{COMMAND} --data data --class red --class BLUE --counts 100,2,30 --trials 3 --threshold 0"
    );
    let report = sandbox.run_for_json(&format!("{command} --out grid"));
    assert_eq!(report, sandbox.run_for_json(&command));
    assert_eq!(report, sandbox.read_json("grid/instance-grid.json"));
    for (index, label) in ["red", "blue"].into_iter().enumerate() {
        let object = &report["objects"][index];
        assert_eq!(object["label"], label);
        for (index, instance_count) in [2, 30, 100].into_iter().enumerate() {
            let result = &object["counts"][index];
            assert_eq!(result["instance_count"], instance_count);
            assert_eq!(result["missed_fraction_by_trial"].as_array().unwrap().len(), 3);
            // The model has 3 queries.
            assert!(
                result["missed_fraction"].as_f64().unwrap()
                    >= 1.0 - 3.0 / f64::from(instance_count)
            );
            let path = sandbox.resolve_path(&format!("grid/{label}-{instance_count}.png"));
            assert_eq!(detr::read_picture(path).unwrap().dimensions(), (100, 100));
        }
        assert!(sandbox.read_text("grid/instance-grid.svg").contains(label));
    }
    assert_eq!(sandbox.read_text("grid/instance-grid.csv").lines().count(), 1 + 2 * 3);
    sandbox.assert_fails_with(&format!("{command} --out grid"), "would be overwritten");
}

#[test]
fn data_gives_its_largest_isolated_untruncated_object() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.edit_json("data/labels.json", |file| {
        // Truncated, two that overlap, the expected one, and a smaller one.
        let boxes = [(0, [0, 5, 25, 25]), (1, [2, 2, 20, 20]), (1, [9, 9, 20, 20]), (2, [3, 4, 12, 10]), (3, [3, 3, 5, 5])];
        let annotations = boxes.map(|(index, bbox)| json!({ "image_id": file["images"][index]["id"], "category_id": 1, "bbox": bbox }));
        file["annotations"] = json!(annotations);
    });
    let command = format!("{COMMAND} --data data/labels.json --counts 1 --trials 1 --class");
    assert_eq!(
        sandbox.run_for_json(&format!("{command} red"))["objects"][0]["bbox"],
        json!([3.0, 4.0, 12.0, 10.0])
    );
    sandbox.assert_fails_with(&format!("{command} blue"), "has no object of the class `blue`");
}

#[test]
fn image_is_cropped_to_its_box_and_invalid_options_are_errors() {
    let (sandbox, command) = (Sandbox::with_fixtures(), format!("{COMMAND} data/images/0.png"));
    let report = sandbox
        .run_for_json(&format!("{command} --box 20.5,1,50,10 --counts 4 --trials 1 --threshold 1"));
    assert_eq!(report["objects"][0]["bbox"], json!([20.0, 1.0, 12.0, 10.0]));
    let expected = json!([{ "instance_count": 4, "missed_fraction": 1.0, "standard_deviation": null, "missed_fraction_by_trial": [1.0] }]);
    assert_eq!(report["objects"][0]["counts"], expected);
    for (options, expected) in [
        ("--box 40,0,5,5", "is outside the image, which is 32x32"),
        ("--box 1,1,0,5", "positive width and height"),
        ("--class green", "the model has no class `green`; expected one of: red, blue"),
        ("--class red --class blue", "takes one `--class`, got 2"),
        ("--counts 101", "101 is not in 1..=100"),
    ] {
        sandbox.assert_fails_with(&format!("{command} {options}"), expected);
    }
    sandbox.assert_fails_with(
        "instance-grid --weights boxes data/images/0.png",
        "must be at least 40 for the grid, got 32",
    );
}

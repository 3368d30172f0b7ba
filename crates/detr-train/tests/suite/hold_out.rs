//! Training images are evaluated only on explicit request.

use crate::sandbox::Sandbox;
use serde_json::json;

const TRAIN_OPTIONS: &str = "--recipe shapes --image-size 32 --steps 1";

/// Removes an image and its annotations from the fixtures' data.
pub fn remove_image(sandbox: &Sandbox, id: u64) {
    sandbox.edit_json("data/labels.json", |file| {
        file["images"].as_array_mut().unwrap().retain(|image| image["id"] != id);
        file["annotations"].as_array_mut().unwrap().retain(|object| object["image_id"] != id);
    });
}

#[test]
fn split_of_image_is_independent_of_other_images() {
    use detr_data::{DatasetConfig, DirectoryConfig, Task};
    let sandbox = Sandbox::with_fixtures();
    let list_held_out = |numbers: std::ops::Range<usize>| -> Vec<usize> {
        // Ids are renumbered, as in a new export of the data set.
        let images = numbers.enumerate().map(|(id, number)| json!({ "id": id, "file_name": format!("{number}.png"), "width": 32, "height": 32 }));
        let images: serde_json::Value = images.collect();
        sandbox.edit_json("data/labels.json", |file| file["images"] = images.clone());
        let splits =
            DirectoryConfig { path: sandbox.resolve_path("data"), images: None }.open(Task::Boxes);
        let dataset = splits.unwrap().validation().unwrap().dataset;
        (0..dataset.len())
            .map(|index| dataset.record(index).name.trim_end_matches(".png").parse().unwrap())
            .collect()
    };
    let mut expected = list_held_out(0..1000);
    assert!((70..130).contains(&expected.len()));
    expected.retain(|number| (1..100).contains(number));
    assert_eq!(list_held_out(1..100), expected);
}

#[test]
fn eval_excludes_training_images_after_data_changes() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json(&format!("{TRAIN_OPTIONS} --data data --out run"));
    let held_out = sandbox.list_evaluated_images("--weights run");
    remove_image(&sandbox, (0..20).find(|id| !held_out.contains(id)).unwrap());
    assert_eq!(sandbox.list_evaluated_images("--weights run --data data"), held_out);

    // With only a `valid` split, the run still holds out the same images.
    std::fs::rename(
        sandbox.resolve_path("data/labels.json"),
        sandbox.resolve_path("data/valid.json"),
    )
    .unwrap();
    sandbox.run_for_json(&format!("{TRAIN_OPTIONS} --data data --out second"));
    assert_eq!(
        sandbox.list_evaluated_images("--weights second/best.safetensors --data data"),
        held_out
    );
    assert_eq!(sandbox.list_evaluated_images("--weights second --data data --split val").len(), 19);

    std::fs::rename(
        sandbox.resolve_path("data/valid.json"),
        sandbox.resolve_path("data/labels.json"),
    )
    .unwrap();
    held_out.into_iter().for_each(|id| remove_image(&sandbox, id));
    sandbox.assert_fails_with("eval --weights run", "trained on every image");
}

#[test]
fn run_trained_on_all_images_is_evaluated_only_on_request() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json(&format!(
        "{TRAIN_OPTIONS} --data data --set eval.on_training_set=true --out run"
    ));
    sandbox.assert_fails_with("eval --weights run", "trained on every image");
    sandbox.assert_fails_with("eval --weights run --data data", "trained on every image");
    assert!(
        sandbox
            .run_for_text("eval --weights run --split labels")
            .contains("trained on 20 of the requested")
    );

    // A fine-tuning run inherits the list of images that its initial weights were trained on.
    sandbox.assert_fails_with("--weights run --data data", "trained on every validation image");
    sandbox.run_for_json("--weights run --data data --steps 1 --set eval.on_training_set=true --set train.images=1 --out second");
    assert!(
        sandbox
            .run_for_text("eval --weights second --split labels")
            .contains("trained on 20 of the requested")
    );
}

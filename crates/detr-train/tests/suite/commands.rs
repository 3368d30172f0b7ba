//! End-to-end tests of the subcommands.

use crate::sandbox::{Sandbox, TINY_DATA};

#[test]
fn default_recipe_learns() {
    let scores = Sandbox::new().run_for_json("--ablation no-encoder --epochs 2");
    assert!(scores["bbox"]["ap50"].as_f64().unwrap() > 0.6, "{scores}");
}

#[test]
fn check_passes_on_cpu() {
    assert_eq!(Sandbox::new().run_for_json("check --device cpu")["ok"], true);
}

#[test]
fn saved_detections_reproduce_model_metrics() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.run_for_json("--recipe shapes --data data --steps 150 --set eval.every=150 --set eval.on_training_set=true --augment none --out run");
    let scores = sandbox.run_for_json(
        "eval --weights run --data data --split train --per-layer --nms 0.7 --out saved",
    );
    assert!(scores["bbox"]["ap"].as_f64().unwrap() > 0.0);
    assert_eq!(scores["layers"][2]["bbox"]["ap"], scores["bbox"]["ap"]);
    assert_eq!(
        sandbox.run_for_json("eval --predictions saved/detections.json --data data --split train")
            ["bbox"],
        scores["bbox"]
    );
    assert!(sandbox.read_text("saved/per-layer.svg").contains("AP50 with NMS"));
}

#[test]
fn predict_processes_valid_files_and_overwrites_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out run"));
    image::RgbImage::new(3000, 1).save(sandbox.resolve_path("thin.png")).unwrap();
    let predictions = sandbox.run_for_json("predict --weights run --threshold 0 --out drawn data/val/scene-0.png data/train/scene-0.png thin.png");
    assert_eq!(
        (&predictions[2]["width"], predictions[2]["detections"].as_array().unwrap().len()),
        (&3000.into(), 10)
    );
    assert!(sandbox.read("drawn/scene-0.png") != sandbox.read("drawn/scene-0-2.png"));

    sandbox.write("text.jpg", "not an image");
    sandbox.assert_fails_with(
        "predict --weights run --out more text.jpg thin.png",
        "text.jpg: is not a JPEG",
    );
    assert!(sandbox.resolve_path("more/thin.png").exists());

    let attention = sandbox.run_for_json(
        "attention data/val/scene-0.png --weights run --data data --point 3,4 --head 2 --layer 1",
    );
    assert_eq!(attention["files"].as_array().unwrap().len(), 4);
    sandbox.assert_fails_with("attention thin.png --weights run --point 3,4", "outside the image");
}

#[test]
fn each_invalid_argument_has_specific_error_message() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.write("broken.json", "{\"images\": [");
    sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out run"));
    for (arguments, expected) in [
        ("--data nowhere", "nowhere"),
        ("--data broken.json", "broken.json: is not valid JSON"),
        ("--recipe paper", "`--data`"),
        ("--recipe shape", "shapes-study"),
        ("--ablation no-decoder", "no-encoder"),
        ("--ablation no-l1 --ablation no-giou", "nothing would train the boxes"),
        ("--ablation no-encoder --ablation encoder-3", "do not combine"),
        ("--set model.decoder.querys=5", "queries"),
        ("--set model.transformer.heads=5", "5 heads"),
        ("--set model.transformer.width=0", "shape"),
        ("--set optimizer.rates.bakbone=1", "matches no parameter"),
        ("--set optimizer.rate=nan", "finite"),
        ("--batch-size 0", "train.batch_size"),
        ("--image-size 100000", "8192"),
        ("--weights run --recipe shapes-study", "`model.encoder.layers` is 2 in the weights"),
        ("--weights broken.json", "not a valid safetensors file"),
        ("predict --weights ./nowhere x.png", "no such file or directory"),
        ("eval --weights run --data data --split test", "train, val"),
        ("--device cuda:99", "--device cpu"),
        ("--device tpu", "cuda:N"),
    ] {
        sandbox.assert_fails_with(arguments, expected);
    }
    assert!(!sandbox.resolve_path("runs").exists(), "a rejected run created a directory");
}

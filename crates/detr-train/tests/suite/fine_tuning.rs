//! The model that a run from `--weights` builds, and which of its parameters are frozen.

use crate::sandbox::{SMALL_RESNET, Sandbox, TINY_DATA};
use serde_json::json;

#[test]
fn explicit_settings_override_model_config_of_weights() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json(&format!("{SMALL_RESNET} --data data --set model.backbone.dilated=true --set model.position.temperature=7 --out dc5"));
    for (name, options) in
        [("tuned", "--set model.decoder.queries=9"), ("masks", "--recipe instance")]
    {
        let arguments = format!("--data data --weights dc5 --steps 1 {options}");
        let output = sandbox.run_for_text(&format!("{arguments} --out {name}"));
        let model = sandbox.read_recipe(name)["model"].take();
        assert_eq!(
            (&model["backbone"]["dilated"], &model["position"]["temperature"]),
            (&json!(true), &json!(7.0))
        );
        assert_eq!(model["decoder"]["queries"], if name == "tuned" { 9 } else { 6 });
        assert_eq!(
            sandbox.run_for_text(&format!("inspect {arguments} --toml")).trim(),
            sandbox.read_text(&format!("{name}/recipe.toml")).trim()
        );
        let parameter_count =
            sandbox.run_for_json(&format!("inspect {arguments}"))["parameters"].take();
        assert!(
            output.replace(',', "").contains(&format!("training {parameter_count} parameters")),
            "{output}"
        );
    }
    // The recipe `paper` specifies its own architecture, and no explicit setting changes the dilation.
    sandbox.assert_fails_with(
        &format!("{SMALL_RESNET} --data data --weights dc5"),
        "`model.backbone.dilated` is true in the weights",
    );
    assert_eq!(
        sandbox.run_for_json("inspect --weights dc5 --toml")["model"]["backbone"]["dilated"],
        true
    );
}

#[test]
fn ablation_loads_matching_weights_and_lists_others() {
    let sandbox = Sandbox::with_fixtures();
    let arguments = "--data data --weights boxes --steps 1 --set optimizer.rate=1e-12";
    let output = sandbox.run_for_text(&format!("{arguments} --ablation encoder-3 --out deeper"));
    for expected in ["recipe finetune + encoder-3", "new: encoder.layers.1.*, encoder.layers.2.*"] {
        assert!(output.contains(expected), "{output}");
    }
    let [before, after] = ["boxes", "deeper"].map(|run| {
        detr::Weights::load(sandbox.resolve_path(run).to_str().unwrap()).unwrap().tensors["encoder.layers.0.ffn.fc1.weight"].clone()
    });
    assert!(detr_nn::check::compute_relative_error(&after, &before).unwrap() < 1e-6);
    let output =
        sandbox.run_for_text(&format!("{arguments} --ablation no-encoder --out shallower"));
    assert!(output.contains("not used: encoder.*"), "{output}");
    sandbox.run_for_json("--recipe deeper/recipe.toml --out again");
    assert!(sandbox.read("again/last.safetensors") == sandbox.read("deeper/last.safetensors"));
}

#[test]
fn new_or_altered_detector_is_never_frozen() {
    let sandbox = Sandbox::with_fixtures();
    let arguments = "--recipe instance --data data --weights boxes";
    let is_frozen = |options: &str| {
        sandbox.run_for_json(&format!("inspect --toml {arguments} {options}"))["train"]["freeze_detector"]
            .take()
    };
    assert_eq!(is_frozen(""), true);
    for options in [
        "--ablation sigmoid",
        "--ablation no-ffn",
        "--set model.decoder.queries=5",
        "--set train.keep_classes=false",
    ] {
        assert_eq!(is_frozen(options), false, "{options}");
        sandbox.assert_fails_with(
            &format!("{arguments} {options} --set train.freeze_detector=true"),
            "the detector must train",
        );
    }
    sandbox.assert_fails_with(
        &format!("--recipe shapes-panoptic {TINY_DATA} --set train.freeze_detector=true"),
        "no trained `--weights`",
    );
    sandbox.assert_fails_with(
        "--data data --weights boxes --ablation encoder-3 --set optimizer.rates.encoder=0",
        "encoder.layers.1",
    );

    sandbox.edit_json("data/labels.json", |file| {
        file["categories"].as_array_mut().unwrap().pop();
        file["annotations"].as_array_mut().unwrap().retain(|object| object["category_id"] == 1);
    });
    assert_eq!(is_frozen(""), false);
}

#[test]
fn random_backbone_has_no_frozen_stages() {
    let get_frozen_stage_count = |options: &str| {
        Sandbox::new().run_for_json(&format!("inspect --toml {options}"))["model"]["backbone"]["frozen_stages"].take()
    };
    assert_eq!(
        [get_frozen_stage_count("--recipe paper"), get_frozen_stage_count(SMALL_RESNET)],
        [2, 0]
    );
}

#[test]
fn released_detector_stays_frozen_on_80_coco_classes() {
    let sandbox = Sandbox::with_fixtures();
    let classes =
        detr::Blueprint::coco().categories.into_iter().filter(|class| class.name != "N/A");
    let classes: serde_json::Value =
        classes.map(|class| json!({ "id": class.id, "name": class.name })).collect();
    sandbox.edit_json("data/labels.json", |file| file["categories"] = classes.clone());
    let recipe = sandbox.run_for_json("inspect --toml --recipe instance --data data");
    assert_eq!(
        (&recipe["train"]["freeze_detector"], &recipe["train"]["epochs"]),
        (&json!(true), &json!(13))
    );
}

#[test]
fn mask_recipes_use_finetune_settings_on_new_classes() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.edit_json("data/labels.json", |file| file["categories"][0]["name"] = "green".into());
    let inspect =
        |options: &str| sandbox.run_for_json(&format!("inspect --toml --weights boxes {options}"));
    for (recipe, data) in
        [("instance", "--data data"), ("panoptic", "--set data={kind='scenes',train=50}")]
    {
        let [actual, mut expected] =
            [recipe, "finetune"].map(|recipe| inspect(&format!("--recipe {recipe} {data}")));
        expected["optimizer"]["rates"]["masks"] = 1.2e-3.into();
        expected["train"]["freeze_detector"] = false.into();
        for key in ["/optimizer", "/schedule", "/train", "/pictures", "/loss/class"] {
            assert_eq!(actual.pointer(key), expected.pointer(key), "{recipe} {key}");
        }
    }
    assert_eq!(
        inspect("--recipe instance --data data --set optimizer.rate=0.5")["optimizer"]["rate"],
        0.5
    );
    assert!(
        sandbox.run_for_json("--recipe instance --data data --weights boxes --steps 1")["segm"]["ap"]
            .is_number()
    );
}

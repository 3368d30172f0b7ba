//! Every field of transformers' config files is applied, or rejected with an error that names it.

use crate::sandbox::{SMALL_RESNET, Sandbox};
use detr::Weights;
use serde_json::{Value, json};

#[test]
fn config_fields_are_applied_or_rejected_by_name() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json(&format!("{SMALL_RESNET} --data data --out run"));
    sandbox.run_for_json("export --weights run --out model");
    let load_with_fields = |file: &str, fields: &Value| {
        let name = format!("model/{file}.json");
        let original = sandbox.read(&name);
        sandbox.edit_json(&name, |config| {
            config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone())
        });
        let result = Weights::load(sandbox.resolve_path("model").to_str().unwrap());
        sandbox.write(&name, original);
        result.map(|weights| weights.blueprint)
    };
    let preprocessor = json!({
        "image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1], "do_normalize": false, "do_rescale": false,
        "rescale_factor": 1, "do_resize": false, "resample": 3, "size": { "height": 64, "width": 96 },
        "pad_size": { "height": 99, "width": 99 },
    });
    let config = json!({
        "encoder_layers": 2, "decoder_layers": 3, "position_embedding_type": "learned", "d_model": 64,
        "num_queries": 7, "decoder_ffn_dim": 8, "encoder_attention_heads": 4, "activation_function": "prelu",
        "backbone": "resnet18d", "auxiliary_loss": true, "model_type": "dab-detr", "num_channels": 1,
        "backbone_kwargs": { "output_stride": 8 }, "id2label": { "2": "green" },
        "backbone_config": { "model_type": "resnet", "hidden_act": "gelu" },
    });
    for (file, fields) in [("preprocessor_config", preprocessor), ("config", config)] {
        for (key, value) in fields.as_object().unwrap() {
            let message = load_with_fields(file, &json!({ key: value })).unwrap_err().to_string();
            assert!(message.contains(&format!("{file}.json: `{key}")), "{message}");
        }
    }
    for (fields, expected) in [
        (json!({ "size": 500 }), (500, 1333)),
        (json!({ "size": 500, "max_size": 700 }), (500, 700)),
        (json!({ "size": { "shortest_edge": 500 }, "max_size": 600 }), (500, 600)),
        (json!({ "size": { "max_height": 480, "max_width": 480 } }), (480, 480)),
        (json!({ "size": { "height": 96, "width": 96 } }), (96, 96)),
        (json!({ "do_normalize": true, "image_std": [0.229f32, 0.224f32, 0.225f32] }), (64, 106)),
    ] {
        let resize = load_with_fields("preprocessor_config", &fields).unwrap().resize;
        assert_eq!((resize.short_side, resize.long_side), expected);
    }

    // An export stores the run's thresholds, except in format 1.
    let mut metadata = sandbox.read_json("model/config.json")["detr_rust"].take();
    metadata["thresholds"]["detection"] = 0.25.into();
    assert_eq!(
        load_with_fields("config", &json!({ "detr_rust": metadata })).unwrap().thresholds.detection,
        Some(0.25)
    );
    let format_1 = json!({ "format": 1, "task": "boxes", "categories": metadata["categories"] });
    let blueprint = load_with_fields("config", &json!({ "detr_rust": format_1 })).unwrap();
    assert_eq!(
        (blueprint.thresholds.detection, json!(blueprint.categories)),
        (None, metadata["categories"].take())
    );
}

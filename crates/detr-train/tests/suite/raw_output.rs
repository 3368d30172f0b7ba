//! `query_index`, the files of `--raw-output`, and the table of query slots.

use crate::sandbox::Sandbox;
use crate::zero_ablation::{create_image, create_predictor, create_weights};
use candle_core::{Device, Tensor};
use detr::TensorFile;
use detr_core::Size;
use detr_nn::check::compute_relative_error;
use detr_nn::{FeatureMap, Pass};
use serde_json::{Value, json};

fn read_tensor_file(sandbox: &Sandbox, name: &str) -> (TensorFile, Value) {
    let file = TensorFile::read(&sandbox.resolve_path(name)).unwrap();
    let header = file.parse_header(1).unwrap().unwrap();
    (file, header)
}

#[test]
fn raw_output_has_each_layer_and_the_states_that_the_heads_read() -> detr::Result<()> {
    let (weights, image) = (create_weights(|_| ()), create_image());
    let predictor = create_predictor(&weights);
    let (prediction, raw) = predictor.predict_with_raw_output(&image)?;
    assert_eq!(prediction, predictor.predict(&image)?);
    assert_eq!(
        [raw.logits.dims(), raw.boxes.dims(), raw.decoder_states.dims()],
        [[2, 5, 3], [2, 5, 4], [2, 5, 16]]
    );

    let [weight, bias] =
        ["weight", "bias"].map(|name| &weights.tensors[&format!("decoder.class_head.{name}")]);
    let logits = raw.decoder_states.broadcast_matmul(&weight.t()?)?.broadcast_add(bias)?;
    assert!(compute_relative_error(&raw.logits, &logits)? < 1e-5);
    for (layer, detections) in
        [&prediction.intermediate_layers[0], &prediction.detections].into_iter().enumerate()
    {
        let probabilities =
            candle_nn::ops::softmax(&raw.logits.get(layer)?, 1)?.to_vec2::<f32>()?;
        for detection in detections {
            assert!(
                (probabilities[detection.query][detection.class] - detection.score).abs() < 1e-6
            );
        }
    }

    // The image has the model's input size already.
    let input = FeatureMap::from_pictures(&[(&image, Size::new(48, 32))], &Device::Cpu)?;
    let memory = weights
        .into_model(&Default::default(), &Device::Cpu)?
        .forward(&input, &mut Pass::inference())?
        .memory;
    assert_eq!(raw.level_sizes, [memory.padding.full]);
    assert_eq!(raw.memory.to_vec2::<f32>()?, memory.values.flatten_to(2)?.to_vec2::<f32>()?);
    Ok(())
}

#[test]
fn query_index_selects_the_detections_row_in_the_file() {
    let sandbox = Sandbox::with_fixtures();
    create_image().save(sandbox.resolve_path("wide.png")).unwrap();
    let command = "predict --weights boxes --threshold 0 data/images/0.png wide.png";
    let images = sandbox.run_for_json(&format!("{command} --raw-output new/raw.safetensors"));
    assert_eq!(images, sandbox.run_for_json(command));
    let (file, header) = read_tensor_file(&sandbox, "new/raw.safetensors");
    assert_eq!(file.tensors.len(), 2 * 4);
    assert_eq!(header["scoring"], "softmax");
    for (index, image) in images.as_array().unwrap().iter().enumerate() {
        let get_tensor = |name| -> &Tensor { &file.tensors[&format!("{name}.{index}")] };
        let stored = &header["images"][index];
        assert!(["file", "width", "height"].iter().all(|key| stored[key] == image[key]));
        let level: Size = serde_json::from_value(stored["level_sizes"][0].clone()).unwrap();
        assert_eq!(get_tensor("memory").dims(), [level.area(), 8]);
        assert_eq!(get_tensor("decoder_states").dims(), [1, 3, 8]);
        let [logits, boxes] =
            ["logits", "boxes"].map(|name| get_tensor(name).to_vec3::<f32>().unwrap().remove(0));
        let detections = image["detections"].as_array().unwrap();
        assert_eq!(detections.len(), 3);
        for detection in detections {
            let query = detection["query_index"].as_u64().unwrap() as usize;
            let class = &header["classes"][usize::from(logits[query][1] > logits[query][0])];
            assert_eq!(
                class,
                &json!({ "category_id": detection["category_id"], "label": detection["label"] })
            );
            let left = f64::from(boxes[query][0] - boxes[query][2] / 2.0)
                * image["width"].as_f64().unwrap();
            assert!((left - detection["bbox"][0].as_f64().unwrap()).abs() < 1e-4);
        }
    }
    sandbox.assert_fails_with(&format!("{command} --raw-output wide.png"), "would be overwritten");

    // An unreadable image has no entry, and the others are saved.
    sandbox.assert_fails_with(
        "predict --weights boxes absent.png wide.png --raw-output partial",
        "1 of 2 images failed",
    );
    let (file, header) = read_tensor_file(&sandbox, "partial");
    assert_eq!((file.tensors.len(), &header["images"][0]["file"]), (4, &json!("wide.png")));
}

#[test]
fn attention_saves_weights_and_a_table_that_agrees_with_predict() {
    let sandbox = Sandbox::with_fixtures();
    let options = "--weights boxes --threshold 0.3";
    let result = sandbox.run_for_json(&format!(
        "attention data/images/0.png {options} --data data/labels.json --raw-output maps --out out"
    ));
    let (file, header) = read_tensor_file(&sandbox, "maps");
    let tokens = serde_json::from_value::<Size>(header["level_sizes"][0].clone()).unwrap().area();
    for (name, shape) in [
        ("encoder.0.attention", [2, tokens, tokens]),
        ("decoder.0.self_attention", [2, 3, 3]),
        ("decoder.0.cross_attention", [2, 3, tokens]),
    ] {
        assert_eq!(file.tensors[name].dims(), shape);
        let sums = file.tensors[name].sum(2).unwrap().to_vec2::<f32>().unwrap();
        assert!(sums.iter().flatten().all(|sum| (sum - 1.0).abs() < 1e-5));
    }

    let (images, mut expected_counts) =
        (sandbox.run_for_json(&format!("predict {options} data/images")), [0; 3]);
    for detection in
        images.as_array().unwrap().iter().flat_map(|image| image["detections"].as_array().unwrap())
    {
        expected_counts[detection["query_index"].as_u64().unwrap() as usize] += 1;
    }
    assert!(expected_counts.iter().sum::<u32>() > 0);
    let csv = sandbox.read_text("out/query-slots.csv");
    for (query, count) in expected_counts.into_iter().enumerate() {
        let slot = &result["queries"][query];
        assert_eq!([&slot["detection_count"], &slot["small_count"]], [&json!(count); 2]);
        assert_eq!(slot["use_fraction"], f64::from(count) / 20.0);
        assert!(csv.lines().nth(1 + query).unwrap().starts_with(&format!("{query},{count},")));
    }
}

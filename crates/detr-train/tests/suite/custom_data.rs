//! Fine-tuning on a custom data set: warnings, output files and errors.

use crate::sandbox::{SMALL_RESNET, Sandbox, TINY_DATA};
use detr_data::RgbImage;
use serde_json::Value;

#[test]
fn finetune_derives_defaults_from_weights_and_data() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox
        .run_for_json(&format!("{TINY_DATA} --steps 1 --set model.decoder.queries=2 --out base"));
    let output = sandbox.run_for_text("--data data --weights base --steps 2 --out tuned");
    assert!(output.contains("recipe finetune") && output.contains("keeps 3 of its 3"), "{output}");
    let recipe: toml::Table = sandbox.read_text("tuned/recipe.toml").parse().unwrap();
    assert_eq!(recipe["pictures"]["short_side"].as_integer(), Some(64));
    assert_eq!(recipe["model"]["decoder"]["queries"].as_integer(), Some(50));
    assert_eq!(recipe["train"]["steps"].as_integer(), Some(2));
    sandbox.run_for_json("--recipe tuned/recipe.toml --out again");
    assert!(sandbox.read("tuned/last.safetensors") == sandbox.read("again/last.safetensors"));

    assert_eq!(
        sandbox.run_for_json("inspect --data data --ablation no-ffn --image-size 32")["recipe"],
        "paper"
    );
    assert_eq!(sandbox.run_for_json("inspect --data data --image-size 48")["picture"][1], 48);
}

#[test]
fn query_count_detection_limit_and_missing_classes_cause_warnings() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let output = sandbox.run_for_text(
        "--recipe shapes --data data --steps 1 --set model.decoder.queries=1 --out run",
    );
    assert!(
        output.contains("can recall at most") && output.contains("model.decoder.queries"),
        "{output}"
    );
    sandbox.edit_json("data/annotations/instances_val.json", |file| {
        file["categories"][0]["name"] = "hexagon".into();
        file["annotations"] = vec![file["annotations"][0].clone(); 101].into();
    });
    let output =
        sandbox.run_for_text("eval --weights run --data data/annotations/instances_val.json");
    assert!(
        output.contains("score zero: hexagon") && output.contains("--most-detections"),
        "{output}"
    );
}

#[test]
fn report_and_event_file_are_written_and_class_names_are_escaped() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    for split in ["train", "val"] {
        sandbox.edit_json(&format!("data/annotations/instances_{split}.json"), |file| {
            for (class, name) in ["<b>&\"", "=1+1", "../x"].into_iter().enumerate() {
                file["categories"][class]["name"] = name.into();
            }
        });
    }
    sandbox.run_for_json("--recipe shapes --data data --steps 3 --out run");
    sandbox.run_for_json("eval --weights run --out evaluation");
    for page in ["run/report.html", "evaluation/report.html"].map(|name| sandbox.read_text(name)) {
        assert!(page.contains("&lt;b&gt;&amp;&quot;") && !page.contains("<b>&\""));
        for expected in ["training loss", "Confusion matrix", "best F1", "data:image/jpeg"] {
            assert!(page.contains(expected), "{expected}");
        }
    }
    let files = detr_data::files::list_entries(&sandbox.resolve_path("run")).unwrap();
    let events = files.iter().find(|file| file.to_string_lossy().contains("tfevents")).unwrap();
    let events = String::from_utf8_lossy(&std::fs::read(events).unwrap()).into_owned();
    assert_eq!([events.matches("terms/giou").count(), events.matches("bbox/ap50").count()], [3, 3]);

    let inspected = sandbox.run_for_json("inspect --recipe shapes --data data --out sheets");
    let train = &inspected["splits"]["train"];
    let sum_counts =
        |key: &str| train[key].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>();
    assert_eq!(
        [sum_counts("by_class"), sum_counts("by_size")],
        [train["objects"].as_u64().unwrap(); 2]
    );
    assert!(detr_data::read_picture(sandbox.resolve_path("sheets/samples-val.png")).is_ok());
}

#[test]
fn export_round_trips_and_names_unsupported_settings() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [7, 9000, 12]);
    sandbox.run_for_json(&format!("{SMALL_RESNET} --data data --out run"));
    sandbox.run_for_json("export --weights run --out exported");
    let predict = |weights| {
        sandbox.run_for_json(&format!("predict data/val --threshold 0 --weights {weights}"))
    };
    assert_eq!(predict("exported"), predict("run"));
    let config: Value = sandbox.read_text("exported/config.json").parse().unwrap();
    assert_eq!(
        (&config["auxiliary_loss"], &config["id2label"]["0"]),
        (&false.into(), &"ellipse".into())
    );
    sandbox.assert_fails_with("export --weights run --out exported", "already holds");

    let pth = build_legacy_checkpoint(
        detr::TensorFile::read(&sandbox.resolve_path("exported/model.safetensors"))
            .unwrap()
            .tensors,
    );
    sandbox.write("truncated.pth", &pth[..pth.len() - 1]);
    sandbox.assert_fails_with("predict data/val --weights truncated.pth", "truncated");
    sandbox.write("complete.pth", pth);
    sandbox.run_for_json("export --weights complete.pth --out again");
    assert!(sandbox.read("again/model.safetensors") == sandbox.read("exported/model.safetensors"));

    sandbox.run_for_json(&format!(
        "{TINY_DATA} --steps 1 --ablation no-ffn --ablation pos-at-input --out unsupported"
    ));
    for expected in
        ["backbone.kind = \"small\"", "temperature = 3", "feed_forward = 0", "encoder.positions"]
    {
        sandbox.assert_fails_with("export --weights unsupported --out rejected", expected);
    }
    assert!(!sandbox.resolve_path("rejected").exists());
}

/// Serialises an exported model under the authors' parameter names, in the legacy format of `torch.save`.
fn build_legacy_checkpoint(
    mut tensors: std::collections::BTreeMap<String, candle_core::Tensor>,
) -> Vec<u8> {
    let renames = "model.backbone.conv_encoder.model backbone.0.body model.encoder transformer.encoder \
        model.decoder transformer.decoder model.input_projection input_proj model.query_position_embeddings \
        query_embed class_labels_classifier class_embed bbox_predictor bbox_embed self_attn_layer_norm norm1 \
        encoder_attn_layer_norm norm2 encoder.layers.0.final_layer_norm encoder.layers.0.norm2 final_layer_norm \
        norm3 encoder_attn multihead_attn layernorm norm .fc .linear q_proj. in_proj_";
    let renames: Vec<_> = renames.split(' ').collect();
    let pickle_string =
        |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    let pickle_tuple = |numbers: &[usize]| {
        let numbers =
            numbers.iter().flat_map(|&number| [b"J", &(number as u32).to_le_bytes()[..]].concat());
        [vec![b'('], numbers.collect(), vec![b't']].concat()
    };
    let (mut entries, mut keys, mut storages) = (Vec::new(), Vec::new(), Vec::new());
    while let Some((name, mut tensor)) = tensors.pop_last() {
        if name.contains("v_proj") {
            let [q, k] = ["q_proj", "k_proj"].map(|projection| name.replace("v_proj", projection));
            let packed =
                candle_core::Tensor::cat(&[&tensors[&q], &tensors[&k], &tensor], 0).unwrap();
            tensors.remove(&k).and(tensors.insert(q, packed));
            continue;
        }
        let name = renames.chunks(2).fold(name, |name, pair| name.replace(pair[0], pair[1]));
        entries.extend(
            [
                &pickle_string(&name)[..],
                b"ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\n",
                &pickle_string(&name),
                b"tQK\0",
            ]
            .concat(),
        );
        entries.extend(
            [&pickle_tuple(tensor.dims())[..], &pickle_tuple(tensor.stride()), b"tR"].concat(),
        );
        keys.extend(pickle_string(&name));
        tensor = tensor.flatten_all().unwrap();
        storages.extend((tensor.elem_count() as u64).to_le_bytes());
        storages.extend(tensor.to_vec1::<f32>().unwrap().into_iter().flat_map(f32::to_le_bytes));
    }
    [
        PICKLE_HEADER,
        b"}",
        &pickle_string("model"),
        b"}(",
        &entries,
        b"us.](",
        &keys,
        b"e.",
        &storages,
    ]
    .concat()
}

const PICKLE_HEADER: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.K\x01.}.";

#[test]
fn loading_pickle_does_not_execute_code() {
    let sandbox = Sandbox::new();
    let call = b"cos\nmkdir\nX\x03\x00\x00\x00ran\x85R.].";
    sandbox.write("bad.pth", [PICKLE_HEADER, call].concat());
    sandbox.assert_fails_with("export --weights bad.pth --out none", "does not hold a DETR");
    assert!(!sandbox.resolve_path("ran").exists());
}

#[test]
fn images_of_extreme_shapes_train_and_predict() {
    let sandbox = Sandbox::new();
    sandbox.write("data/classes.txt", "thing");
    for (width, height) in [(3000, 1), (16, 16), (1, 3000), (8000, 6000)] {
        RgbImage::new(width, height)
            .save(sandbox.resolve_path(&format!("data/{width}.bmp")))
            .unwrap();
        sandbox.write(&format!("data/{width}.txt"), "0 0.5 0.5 0.5 1");
    }
    sandbox.run_for_json("--recipe shapes --data data --steps 1 --augment paper --set eval.on_training_set=true --out run");
    let predictions = sandbox.run_for_json("predict data --weights run --threshold 0");
    let counts = predictions
        .as_array()
        .unwrap()
        .iter()
        .map(|image| image["detections"].as_array().unwrap().len());
    assert_eq!(counts.collect::<Vec<_>>(), [10; 4]);
}

#[test]
fn download_error_names_model_and_suggests_local_directory() {
    let sandbox = Sandbox::new();
    // A local mock server that closes every connection.
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || server.incoming().for_each(drop));
    let mut command = sandbox.build_command("export --weights facebook/detr-resnet-50 --out none");
    command
        .env("HF_ENDPOINT", endpoint)
        .env("NO_PROXY", "127.0.0.1")
        .env("HF_HUB_CACHE", sandbox.resolve_path("cache"));
    let message = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(
        message.contains("facebook/detr-resnet-50") && message.contains("in a directory"),
        "{message}"
    );
}

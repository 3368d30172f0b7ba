//! The end-to-end check that the example plug-ins' tests share.

use detr_train::detr::RgbImage;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

const TRAINING_OPTIONS: &str = "--recipe shapes --data data --epochs 10 --batch-size 2 \
    --set model.encoder.layers=1 --set model.decoder.layers=2 --set model.transformer.dropout=0.1";

/// Asserts that `binary` with `options`, in f32 and in bf16, lowers the loss, resumes an interrupted
/// run to the same weights as an uninterrupted one, and predicts from the saved weights.
pub fn assert_trains_resumes_and_predicts(binary: &str, options: &str) {
    for precision in ["f32", "bf16"] {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        write_dataset(&root.join("data"));
        let run = |arguments: &str| {
            let mut command = Command::new(binary);
            command.current_dir(root).args(arguments.split_whitespace()).output().unwrap()
        };
        let run_for_json = |arguments: &str| {
            let Output { status, stdout, stderr } = run(&format!("{arguments} --json"));
            assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
            serde_json::from_slice::<Value>(&stdout).unwrap()
        };
        let read = |name: &str| fs::read(root.join(name)).unwrap();
        let training = format!("{TRAINING_OPTIONS} {options} --precision {precision}");

        run_for_json(&format!("{training} --out uninterrupted"));
        let losses: Vec<_> =
            serde_json::Deserializer::from_slice(&read("uninterrupted/metrics.jsonl"))
                .into_iter::<Value>()
                .filter_map(|row| row.unwrap()["loss"].as_f64())
                .collect();
        let [first, last] = [&losses[..4], &losses[16..]].map(|losses| losses.iter().sum::<f64>());
        assert!(losses.len() == 20 && last < 0.8 * first, "{precision}: {losses:?}");

        // A truncated validation image stops the run in its first evaluation, after a checkpoint.
        let image_bytes = read("data/val/0.png");
        fs::write(root.join("data/val/0.png"), &image_bytes[..image_bytes.len() / 2]).unwrap();
        let message = String::from_utf8(run(&format!("{training} --out resumed")).stderr).unwrap();
        assert!(message.contains("step 2 "), "{message}");
        fs::write(root.join("data/val/0.png"), image_bytes).unwrap();
        run_for_json("train --resume resumed");
        assert!(read("resumed/last.safetensors") == read("uninterrupted/last.safetensors"));

        let predictions = run_for_json(&format!(
            "predict --weights resumed --threshold 0 --precision {precision} data/val/0.png"
        ));
        assert_eq!(predictions[0]["detections"].as_array().unwrap().len(), 10);
    }
}

/// Writes a COCO data set whose images have one square each, and differ in size so that batches are padded.
fn write_dataset(root: &Path) {
    fs::create_dir_all(root.join("annotations")).unwrap();
    for (split, image_count) in [("train", 4), ("val", 1)] {
        fs::create_dir(root.join(split)).unwrap();
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for id in 0..image_count {
            let (width, height, offset, name) = (64 + 9 * id, 64, 8 + 8 * id, format!("{id}.png"));
            let is_inside = |coordinate| (offset..offset + 16).contains(&coordinate);
            let get_pixel =
                |x, y| [x as u8, y as u8, 255 * u8::from(is_inside(x) && is_inside(y))].into();
            RgbImage::from_fn(width, height, get_pixel).save(root.join(split).join(&name)).unwrap();
            images.push(json!({ "id": id, "file_name": name, "width": width, "height": height }));
            annotations.push(
                json!({ "id": id, "image_id": id, "category_id": 1, "bbox": [offset, offset, 16, 16] }),
            );
        }
        let categories = json!([{ "id": 1, "name": "square" }]);
        let file =
            json!({ "images": images, "annotations": annotations, "categories": categories });
        fs::write(root.join(format!("annotations/instances_{split}.json")), file.to_string())
            .unwrap();
    }
}

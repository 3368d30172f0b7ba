//! The plug-in trains, saves, resumes and predicts through the command line.

use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

fn run_command(directory: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lion-optimizer"));
    command.current_dir(directory).args(arguments.split(' ')).arg("--json").output().unwrap()
}

fn run_to_json(directory: &Path, arguments: &str) -> Value {
    let output = run_command(directory, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Writes a COCO data set in which each split has 4 images of one square.
fn write_dataset(root: &Path) {
    for split in ["train", "val"] {
        fs::create_dir_all(root.join(split)).unwrap();
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for id in 0..4 {
            let (file_name, range) = (format!("{split}-{id}.png"), 10 * id..10 * id + 24);
            let get_pixel =
                |x, y| [255 * u8::from(range.contains(&x) && range.contains(&y)); 3].into();
            let image = image::RgbImage::from_fn(64, 64, get_pixel);
            image.save(root.join(split).join(&file_name)).unwrap();
            images.push(json!({ "id": id, "file_name": file_name, "width": 64, "height": 64 }));
            let bbox = [range.start, range.start, 24, 24];
            annotations.push(json!({ "image_id": id, "category_id": 1, "bbox": bbox }));
        }
        let categories = [json!({ "id": 1, "name": "square" })];
        let file =
            json!({ "images": images, "annotations": annotations, "categories": categories });
        fs::write(root.join(split).join("_annotations.coco.json"), file.to_string()).unwrap();
    }
}

#[test]
fn lion_trains_resumes_and_predicts_in_f32_and_bf16() {
    for precision in ["f32", "bf16"] {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        write_dataset(&directory.join("data"));
        let arguments = format!(
            "--recipe shapes --ablation lion --data data --steps 30 --set eval.every=15 --precision {precision}"
        );
        let scores = run_to_json(directory, &format!("{arguments} --out uninterrupted"));
        let log = fs::read_to_string(directory.join("uninterrupted/metrics.jsonl")).unwrap();
        let losses: Vec<_> =
            log.lines().filter_map(|row| row.parse::<Value>().unwrap()["loss"].as_f64()).collect();
        assert!(
            losses[25..].iter().sum::<f64>() < 0.8 * losses[..5].iter().sum::<f64>(),
            "{losses:?}"
        );

        // An image whose header alone is intact stops the run in its first evaluation.
        let image_path = directory.join("data/val/val-0.png");
        let image = fs::read(&image_path).unwrap();
        fs::write(&image_path, &image[..image.len() / 2]).unwrap();
        let output = run_command(directory, &format!("{arguments} --out resumed"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("step 15 is saved"), "{message}");
        fs::write(&image_path, image).unwrap();
        assert_eq!(run_to_json(directory, "train --resume resumed"), scores);
        for name in ["metrics.jsonl", "last.safetensors", "state.safetensors"] {
            let read_file = |run: &str| fs::read(directory.join(run).join(name)).unwrap();
            assert!(read_file("resumed") == read_file("uninterrupted"), "{name} differs");
        }

        let images = run_to_json(directory, "predict --weights resumed --threshold 0 data/val");
        assert_eq!(images[0]["detections"][0]["label"], "square");
    }
}

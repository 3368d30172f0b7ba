//! Runs the `detr-train` binary in a temporary directory.

use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// Options that shrink the synthetic data set to four steps per epoch.
pub const TINY_DATA: &str = "--set data.train=16 --set data.validation=6 --batch-size 4";

/// Options for a ResNet DETR that is small enough for a test, and can be exported to transformers.
pub const SMALL_RESNET: &str = "--recipe paper --set model.backbone.depth=18 --set model.backbone.pretrained=none \
    --set model.transformer={width=32,feed_forward=32} --set model.encoder.layers=1 \
    --set model.decoder={layers=1,queries=6} --image-size 64 --steps 1";

/// Returns the contents of every file under `root`, by relative path.
pub fn read_tree(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in detr_data::files::list_entries(root).unwrap() {
        let name = PathBuf::from(path.file_name().unwrap());
        if path.is_dir() {
            files.extend(
                read_tree(&path).into_iter().map(|(suffix, bytes)| (name.join(suffix), bytes)),
            );
        } else {
            files.insert(name, std::fs::read(path).unwrap());
        }
    }
    files
}

/// A temporary working directory for the binary. File names are relative to it.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Returns a sandbox with the runs of `tests/fixtures/format-1`, and their 20 images in `data`.
    pub fn with_fixtures() -> Self {
        let sandbox = Self::new();
        sandbox.copy_fixtures("format-1");
        sandbox
    }

    pub fn copy_fixtures(&self, name: &str) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        read_tree(&root)
            .into_iter()
            .for_each(|(path, bytes)| self.write(path.to_str().unwrap(), bytes));
    }

    pub fn read_json(&self, name: &str) -> Value {
        self.read_text(name).parse().unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl Fn(&mut Value)) {
        let mut file = self.read_json(name);
        edit(&mut file);
        self.write(name, file.to_string());
    }

    /// Returns the recipe of the run in `directory`.
    pub fn read_recipe(&self, directory: &str) -> Value {
        json!(self.read_text(&format!("{directory}/recipe.toml")).parse::<toml::Table>().unwrap())
    }

    /// Returns the ids of the images that `eval` evaluates with these `options`.
    pub fn list_evaluated_images(&self, options: &str) -> BTreeSet<u64> {
        self.run_for_json(&format!("eval {options} --out evaluation"));
        let detections = self.read_json("evaluation/detections.json");
        std::fs::remove_dir_all(self.resolve_path("evaluation")).unwrap();
        detections
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["image_id"].as_u64().unwrap())
            .collect()
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.resolve_path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.resolve_path(name).parent().unwrap()).unwrap();
        std::fs::write(self.resolve_path(name), contents).unwrap();
    }

    /// Builds a command. `arguments` is split at whitespace, and `{data}` expands to `DETR_TEST_DATA`.
    pub fn build_command(&self, arguments: &str) -> Command {
        let data = std::env::var("DETR_TEST_DATA").unwrap_or_default();
        let mut command = Command::new(env!("CARGO_BIN_EXE_detr-train"));
        command
            .current_dir(self.0.path())
            .args(arguments.split_whitespace().map(|argument| argument.replace("{data}", &data)));
        command
    }

    /// Runs the command with `--json`, asserts that it succeeds, and parses its standard output.
    pub fn run_for_json(&self, arguments: &str) -> Value {
        let Output { status, stdout, stderr } =
            self.build_command(arguments).arg("--json").output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        serde_json::from_slice(&stdout).unwrap()
    }

    /// Runs the command, asserts that it succeeds, and returns its standard output.
    pub fn run_for_text(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.build_command(arguments).output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Asserts that the command fails without a panic, with `expected` in its error message.
    pub fn assert_fails_with(&self, arguments: &str, expected: &str) {
        let Output { status, stderr, .. } = self.build_command(arguments).output().unwrap();
        let message = String::from_utf8_lossy(&stderr);
        assert!(
            matches!(status.code(), Some(1 | 2)) && message.contains(expected),
            "{arguments}: {status}, {message}"
        );
    }

    /// Makes a run on the COCO data set in `data` fail in its first evaluation, by truncating a validation
    /// image, and then restores the image.
    pub fn fail_first_evaluation(&self, arguments: &str) {
        // The header is intact, so the error occurs only when the image is decoded.
        let image_bytes = self.read("data/val/scene-1.png");
        self.write("data/val/scene-1.png", &image_bytes[..200]);
        self.assert_fails_with(arguments, "step 1 is saved");
        self.write("data/val/scene-1.png", image_bytes);
    }

    /// Writes a COCO data set of synthetic scenes to `root`, with `category_ids` for its three classes.
    pub fn write_coco_dataset(&self, root: &str, category_ids: [u64; 3]) {
        use detr_data::{DatasetConfig, ScenesConfig, Task};
        for split in (ScenesConfig { train: 6, validation: 4, ..Default::default() })
            .open(Task::Boxes)
            .unwrap()
            .0
        {
            let (mut images, mut annotations, scenes) = (Vec::new(), Vec::new(), split.dataset);
            std::fs::create_dir_all(self.resolve_path(root).join(&split.name)).unwrap();
            for index in 0..scenes.len() {
                let record = scenes.record(index);
                scenes
                    .load_image(index)
                    .unwrap()
                    .save(self.resolve_path(root).join(&split.name).join(&record.name))
                    .unwrap();
                images.push(
                    json!({ "id": index, "file_name": record.name, "width": 64, "height": 64 }),
                );
                for (object, mask) in record.objects.iter().zip(scenes.load_masks(index).unwrap()) {
                    let segmentation = detr_data::coco::RleJson::from(&mask.unwrap());
                    annotations.push(json!({ "image_id": index, "category_id": category_ids[object.class], "bbox": object.bbox, "segmentation": segmentation }));
                }
            }
            let categories: Vec<_> = category_ids
                .iter()
                .zip(scenes.categories())
                .map(|(id, class)| json!({ "id": id, "name": class.name }))
                .collect();
            let file =
                json!({ "images": images, "annotations": annotations, "categories": categories });
            self.write(
                &format!("{root}/annotations/instances_{}.json", split.name),
                file.to_string(),
            );
        }
    }
}

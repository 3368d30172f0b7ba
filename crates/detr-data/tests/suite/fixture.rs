//! Data sets on disk for the tests.

use detr_data::{
    Dataset, DatasetConfig, DatasetStats, DirectoryConfig, Result, RgbImage, Splits, Task,
};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::sync::Arc;
use tempfile::TempDir;

/// A temporary directory of images and annotation files.
pub struct Fixture(TempDir);

impl Fixture {
    /// Creates a 20x10 image at each of the space-separated paths in `images`, and writes `texts`.
    pub fn new(images: &str, texts: &[(&str, &str)]) -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        for name in images.split_whitespace() {
            RgbImage::new(20, 10).save(fixture.create_path(name)).unwrap();
        }
        for (name, text) in texts {
            std::fs::write(fixture.create_path(name), text).unwrap();
        }
        fixture
    }

    /// Creates a COCO data set of `a.png` with `annotations`, whose image and category default to
    /// 1.
    pub fn with_annotations(mut annotations: Value) -> Self {
        for annotation in annotations.as_array_mut().unwrap() {
            for key in ["image_id", "category_id"] {
                annotation.as_object_mut().unwrap().entry(key).or_insert(json!(1));
            }
        }
        let file = replace_field(create_minimal_coco(), "annotations", annotations);
        Self::new("a.png", &[("labels.json", &file.to_string())])
    }

    /// Returns the absolute path of `name`, and creates its parent directories.
    pub fn create_path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// Opens and verifies the data set at the relative `path`.
    pub fn open(&self, path: &str, task: Task) -> Result<Splits> {
        let splits = DirectoryConfig { path: self.0.path().join(path), images: None }.open(task)?;
        splits.0.iter().try_for_each(|split| split.dataset.verify())?;
        Ok(splits)
    }

    /// Opens the first split of the data set at the root.
    pub fn open_dataset(&self, task: Task) -> Arc<dyn Dataset> {
        self.open("", task).unwrap().0.remove(0).dataset
    }

    /// Returns each split of the data set at `path` as `name images/objects`.
    pub fn summarize_splits(&self, path: &str) -> String {
        let splits = self.open(path, Task::Boxes).unwrap();
        let summaries = splits.0.iter().map(|split| {
            let DatasetStats { image_count: images, object_count: objects, .. } =
                DatasetStats::compute(&*split.dataset);
            format!("{} {images}/{objects}", split.name)
        });
        summaries.collect::<Vec<_>>().join(", ")
    }

    /// Asserts that the data set at `path` is rejected with a message that contains `expected`.
    #[track_caller]
    pub fn assert_error(&self, path: &str, task: Task, expected: &str) {
        let message = self.open(path, task).err().expect(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// Asserts that the objects of the first image have the `expected` boxes.
#[track_caller]
pub fn assert_boxes(dataset: &dyn Dataset, expected: &[[f64; 4]]) {
    let actual: Vec<_> = dataset.record(0).objects.iter().map(|object| object.bbox).collect();
    let mut pairs = actual.as_flattened().iter().zip(expected.as_flattened());
    let is_equal = actual.len() == expected.len() && pairs.all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_equal, "{actual:?} is not {expected:?}");
}

/// Returns a COCO file that lists the space-separated `names` as 20x10 images, with an object in
/// the first.
pub fn create_coco(names: &str) -> String {
    let create_image =
        |(id, name)| json!({ "id": id, "file_name": name, "width": 20, "height": 10 });
    replace_field(
        create_minimal_coco(),
        "images",
        (1..).zip(names.split_whitespace()).map(create_image).collect(),
    )
    .to_string()
}

/// Returns a Pascal VOC file for the image `file_name`, with one `cat` whose other tags are `tags`.
pub fn create_voc(file_name: &str, tags: &str) -> String {
    format!(
        "<annotation><filename>{file_name}</filename><object><name>cat</name>{tags}</object></annotation>"
    )
}

/// Returns a Pascal VOC `bndbox` element.
pub fn create_bndbox([x0, y0, x1, y1]: [f64; 4]) -> String {
    format!("<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>")
}

/// Returns a COCO file with one 20x10 image, `a.png`, and one `cat`.
pub fn create_minimal_coco() -> Value {
    json!({
        "images": [{ "id": 1, "file_name": "a.png", "width": 20, "height": 10 }],
        "categories": [{ "id": 1, "name": "cat" }],
        "annotations": [{ "image_id": 1, "category_id": 1, "bbox": [2, 3, 4, 5] }],
    })
}

/// Returns `file` with `key` set to `value`.
pub fn replace_field(mut file: Value, key: &str, value: Value) -> Value {
    file[key] = value;
    file
}

/// Creates a directory with the JSON `files`, and an `a.png` next to each.
pub fn create_directory(files: &[(&str, Value)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, file) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, file.to_string()).unwrap();
        RgbImage::new(20, 10).save(path.with_file_name("a.png")).unwrap();
    }
    root
}

/// Opens the data set at `root` without verifying it.
pub fn open_directory(root: &TempDir, task: Task) -> Result<Splits> {
    DirectoryConfig { path: root.path().into(), images: None }.open(task)
}

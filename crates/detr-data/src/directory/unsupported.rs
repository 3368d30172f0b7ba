//! Recognising unsupported annotation formats, so that an error can name them.

use super::file_tree::{self, FileTree};
use crate::error::{Error, Result};
use crate::files::{has_extension, read_prefix, split_lines};
use crate::image_io::has_image_extension;
use crate::number::parse_number;
use std::collections::HashSet;
use std::path::Path;

const SUPPORTED_FORMATS_HINT: &str = "the supported formats are COCO (JSON with `images` and `categories`), Pascal VOC, YOLO (labels with a `data.yaml` or `classes.txt`) and LabelMe";

/// A format is recognised within this many bytes of a file's start.
const PREFIX_BYTES: u64 = 64 << 10;
/// At most this many files of a directory are examined.
const MAX_FILE_COUNT: usize = 200;

const FORMATS_BY_EXTENSION: [(&[&str], &str); 5] = [
    (&["tfrecord", "tfrecords", "record"], "TFRecord"),
    (&["parquet", "arrow"], "Parquet or Arrow"),
    (&["jsonl", "ndjson", "manifest", "odgt"], "JSON Lines"),
    (&["csv", "tsv"], "CSV"),
    (&["xlsx", "xls", "ods"], "spreadsheet"),
];

/// JSON formats, each with keys that identify it.
const FORMATS_BY_KEYS: [(&[&str], &str); 6] = [
    (&["coordinates", "label", "annotations"], "CreateML"),
    (&["original_width", "from_name"], "Label Studio JSON"),
    (&["shape_attributes"], "VGG Image Annotator (VIA)"),
    (&["classTitle"], "Supervisely"),
    (&["box2d"], "BDD100K"),
    (&["label_id", "items"], "Datumaro"),
];

/// Returns the error for a `path` in which no format was recognised.
pub fn create_unknown_error(path: &Path) -> Error {
    Error::file(path, format!("contains no annotations; {SUPPORTED_FORMATS_HINT}"))
}

/// Returns the error for a single file that is not in COCO's format: it may be one label file of
/// many.
pub fn explain_file(path: &Path) -> Error {
    let text = read_prefix(path, PREFIX_BYTES).unwrap_or_default();
    if has_extension(path, &["xml", "txt"]) || has_keys(&text, &["shapes"]) {
        return Error::file(path, "is only a part of a data set; pass its directory as `--data`");
    }
    check_format(path).err().unwrap_or_else(|| create_unknown_error(path))
}

/// Replaces an error of the COCO reader if the file that caused it is in another known format.
pub fn explain_error(error: Error) -> Error {
    match &error {
        Error::File { path, .. } => check_format(path).err().unwrap_or(error),
        Error::Invalid(_) => error,
    }
}

/// Rejects a directory whose annotations are in a known format that cannot be read.
pub fn check_tree(labels: &FileTree, images: &FileTree) -> Result<()> {
    let stems: HashSet<_> = images.iter_images().map(|file| file_tree::get_stem(file)).collect();
    let text_files = labels
        .filter_by_extension(&["txt"])
        .filter(|file| stems.contains(&file_tree::get_stem(file)));
    for path in text_files.take(MAX_FILE_COUNT).map(|file| labels.root.join(file)) {
        let text = read_prefix(&path, PREFIX_BYTES)?;
        let Some((_, row)) = split_lines(&text).next() else { continue };
        let is_number: Vec<_> =
            row.split_whitespace().map(|word| parse_number(word).is_some()).collect();
        return Err(match is_number[..] {
            [true, true, true, true, true, true, true, true, false, ..] => {
                create_error(&path, "DOTA")
            }
            [false, true, ..] if is_number.len() >= 15 => create_error(&path, "KITTI"),
            [true, true, true, true, true, ..] => Error::file(
                &path,
                "has YOLO labels, but no file names their classes; add a `classes.txt` with one name on each line",
            ),
            _ => continue,
        });
    }
    let other_files = labels
        .files
        .iter()
        .filter(|file| !has_image_extension(file) && !has_extension(file, &["txt"]));
    other_files.take(MAX_FILE_COUNT).try_for_each(|file| check_format(&labels.root.join(file)))
}

fn check_format(path: &Path) -> Result<()> {
    let mut by_extension = FORMATS_BY_EXTENSION.iter();
    let format =
        by_extension.find(|(extensions, _)| has_extension(path, extensions)).or_else(|| {
            let text =
                has_extension(path, &["json"]).then(|| read_prefix(path, PREFIX_BYTES))?.ok()?;
            let is_coco = has_keys(&text, &["images"]) || has_keys(&text, &["category_id"]);
            FORMATS_BY_KEYS.iter().find(|(keys, _)| !is_coco && has_keys(&text, keys))
        });
    format.map_or(Ok(()), |(_, name)| Err(create_error(path, name)))
}

fn has_keys(json: &str, keys: &[&str]) -> bool {
    keys.iter().all(|key| json.contains(&format!("\"{key}\"")))
}

fn create_error(path: &Path, format: &str) -> Error {
    let reason = format!(
        "is in the {format} format, which is not supported; {SUPPORTED_FORMATS_HINT}. To convert it, export the labels as COCO from the labelling tool, or import them into CVAT or Roboflow and export them from there"
    );
    Error::file(path, reason)
}

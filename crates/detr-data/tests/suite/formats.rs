//! Pascal VOC and YOLO directories, as labelling tools and editors write them.

use crate::fixture::open_directory;
use detr_core::Seed;
use detr_data::{Augment, DatasetStats, Resize, RgbImage, Splits, Task};
use serde_json::json;
use tempfile::TempDir;

/// Creates a directory of `files`, each a name and a text. An image name gets a 200x100 image.
fn write_files(files: &[(&str, &str)], encode: fn(&str) -> Vec<u8>) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match detr_data::has_image_extension(&path) {
            true => RgbImage::new(200, 100).save(path).unwrap(),
            false => std::fs::write(path, encode(text)).unwrap(),
        }
    }
    root
}

fn encode_utf8(text: &str) -> Vec<u8> {
    text.into()
}

fn open_files(files: &[(&str, &str)]) -> Splits {
    open_directory(&write_files(files, encode_utf8), Task::Boxes).unwrap()
}

fn count_splits(splits: &Splits) -> Vec<(&str, usize, usize)> {
    let compute_stats = |split: &detr_data::Split| DatasetStats::compute(&*split.dataset);
    splits
        .0
        .iter()
        .map(|split| {
            (&*split.name, compute_stats(split).image_count, compute_stats(split).object_count)
        })
        .collect()
}

/// Returns a Pascal VOC file with `objects`, each a name, its corners and its `difficult` flag.
fn format_voc(objects: &[(&str, [u32; 4], u8)]) -> String {
    let format_object = |(name, [x0, y0, x1, y1], difficult): &(&str, [u32; 4], u8)| {
        format!(
            "<object>\n<name>{name}</name>\n<difficult>{difficult}</difficult>\n<bndbox>\n<xmin>{x0}</xmin><ymin>{y0}\n</ymin><xmax>{x1}</xmax><ymax>{y1}.0</ymax></bndbox></object><note/>"
        )
    };
    let objects: String = objects.iter().map(format_object).collect();
    format!(
        "<?xml version=\"1.0\"?>\n<annotation><filename>stale.jpg</filename>{objects}</annotation>\n"
    )
}

#[test]
fn coco_voc_and_yolo_yield_equal_targets_in_every_text_encoding() {
    let coco = json!({
        "images": [{ "id": 1, "file_name": "Été 1.png" }],
        "categories": [{ "id": 3, "name": "no" }, { "id": 8, "name": "猫 & co" }],
        "annotations": [
            { "image_id": 1, "category_id": 8, "bbox": [25, 25, 50, 50] },
            { "image_id": 1, "category_id": 3, "bbox": [100, 0, 100, 25] },
        ],
    });
    let (coco, voc) = (
        format!("{coco:#}"),
        format_voc(&[("猫 &amp; co", [25, 25, 75, 75], 0), ("no", [100, 0, 200, 25], 0)]),
    );
    let rows = "1 0.25 0.5 0.25 0.5\n0 0.5 0 1 0 1 0.25\n";
    let layouts: [&[_]; 5] = [
        &[("train/_annotations.coco.json", &*coco), ("train/Été 1.PNG", "")],
        &[
            ("Annotations/Été 1.xml", &voc),
            ("JPEGImages/Été 1.png", ""),
            ("ImageSets/Main/train.txt", "Été 1\n"),
        ],
        &[("Train/Été 1.XML", &voc), ("Train/Été 1.png", "")],
        &[
            (
                "data.yaml",
                "path: C:\\sets\ntrain: ..\\images\\train\nnames:\n  0: 'no'\n  1: 猫 & co\n",
            ),
            ("Labels/train/Été 1.TXT", rows),
            ("Images/train/Été 1.png", ""),
        ],
        &[
            ("obj.names", "no\n猫 & co\n"),
            ("obj_train_data/Été 1.txt", rows),
            ("obj_train_data/Été 1.png", ""),
        ],
    ];
    let encoders: [fn(&str) -> Vec<u8>; 4] = [
        encode_utf8,
        |text| format!("\u{feff}{}", text.replace('\n', " \r\n\r\n")).into(),
        |text| format!("\n{}", text.replace('\n', "\r")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for (layout, encode) in
        layouts.iter().flat_map(|layout| encoders.map(|encode| (layout, encode)))
    {
        let root = write_files(layout, encode);
        let dataset =
            open_directory(&root, Task::Boxes).unwrap().find_split("train").unwrap().dataset;
        let resize = Resize { short_side: 100, long_side: 200 };
        let target = Augment::None.sample(&*dataset, 0, resize, false, Seed(0)).unwrap().target;
        let names: Vec<_> = dataset.categories().iter().map(|class| &class.name).collect();
        assert_eq!(names, ["no", "猫 & co"], "{layout:?}");
        assert_eq!(target.classes, [1, 0]);
        for (actual, expected) in
            target.boxes.iter().zip([[0.25, 0.5, 0.25, 0.5], [0.75, 0.125, 0.5, 0.25]])
        {
            assert!(actual.l1_distance(&expected.into()) < 1e-6, "{layout:?}");
        }
    }
}

#[test]
fn difficult_object_is_neither_trained_on_nor_scored() {
    use detr_data::score::{Found, box_ap};
    let text = format_voc(&[("cat", [0, 0, 10, 10], 0), ("cat", [50, 50, 90, 90], 1)]);
    let dataset = &open_files(&[("a.xml", &text), ("a.jpg", "")]).0[0].dataset;
    assert_eq!(
        (dataset.record(0).objects.len(), dataset.record(0).count_training_objects()),
        (2, 1)
    );
    let detections = vec![
        Found::boxed(0, 0.9, [50.0, 50.0, 40.0, 40.0]),
        Found::boxed(0, 0.8, [0.0, 0.0, 10.0, 10.0]),
    ];
    assert!(box_ap(&**dataset, &[detections], 100).unwrap().ap > Some(0.999));
}

#[test]
fn yolo_image_without_a_label_file_in_its_split_has_no_objects() {
    let splits = open_files(&[
        (
            "data.yaml",
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [a, unused]",
        ),
        ("train/images/1.jpg", ""),
        ("valid/images/1.jpg", ""),
        ("valid/labels/1.txt", "0 0.5 0.5 0.1 0.1"),
        ("valid/labels/2.txt", "0 0.5 0.5 0.1 0.1"),
    ]);
    assert_eq!(count_splits(&splits), [("train", 1, 0), ("val", 1, 1)]);
    assert_eq!(splits.0[0].dataset.categories().len(), 2);
    let warnings = splits.0[0].dataset.warnings().join("\n");
    assert!(
        ["test/images", "2.txt", "1.jpg"].iter().all(|name| warnings.contains(name)),
        "{warnings}"
    );
}

#[test]
fn yolo_and_voc_splits_are_made_disjoint() {
    let yaml = "train: images/all\nval: images/all\nnames: [a]";
    let duplicated =
        open_files(&[("d.yml", yaml), ("images/all/1.png", ""), ("images/all/2.png", "")]);
    assert_eq!(count_splits(&duplicated), [("train", 2, 0)]);
    let text = format_voc(&[("cat", [0, 0, 10, 10], 0)]);
    let lists = [("ImageSets/Main/trainval.txt", "1\n2\n3.jpg"), ("ImageSets/Main/val.txt", "2")];
    let files =
        ["Annotations/1.xml", "Annotations/2.xml", "Annotations/3.xml"].map(|name| (name, &*text));
    assert_eq!(
        count_splits(&open_files(&[&lists[..], &files].concat())),
        [("train", 2, 2), ("val", 1, 1)]
    );
}

#[test]
fn invalid_label_file_is_rejected_with_the_cause() {
    let nested_xml = "<annotation>".to_owned() + &"<a>".repeat(200_000);
    let nested_yaml = "names: ".to_owned() + &"[".repeat(100_000);
    for (name, text, expected) in [
        ("a.txt", "0 0.5 0.5 0.1 0.1\n1 0.5 0.5 0.1 0.1", "a.txt: line 2: class 1"),
        ("a.txt", "0 50 50 10 10", "not pixels"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "`0,5` is not a number"),
        ("a.txt", "0 0.5 0.5 0.1", "neither a box nor a polygon"),
        ("data.yaml", &nested_yaml, "data.yaml"),
        (
            "a.xml",
            &format_voc(&[("cat", [1, 2, 3, 4], 0)]).replace(">3<", ">3,5<"),
            "`3,5` for a coordinate",
        ),
        (
            "a.xml",
            &format_voc(&[("cat", [1, 2, 3, 4], 0)]).replace("object>", "Object>"),
            "upper-case tags",
        ),
        ("a.xml", "<annotations><image name=\"a.png\"/></annotations>", "CVAT"),
        ("a.xml", &nested_xml, "a.xml"),
    ] {
        let root = write_files(&[("classes.txt", "cat"), ("a.png", ""), (name, text)], encode_utf8);
        let message = open_directory(&root, Task::Boxes).err().expect(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn file_above_the_size_limit_is_rejected() {
    let root = tempfile::tempdir().unwrap();
    let file = std::fs::File::create(root.path().join("train.json")).unwrap();
    file.set_len(detr_data::files::MAX_TEXT_BYTES + 1).unwrap();
    assert!(open_directory(&root, Task::Boxes).err().unwrap().to_string().contains("16 GiB"));
}

#[test]
fn error_analysis_computes_best_threshold_and_confusion_matrix() {
    use detr_data::score::{ErrorAnalysis, Found};
    let text = format_voc(&[
        ("a", [0, 0, 10, 10], 0),
        ("a", [20, 0, 30, 10], 0),
        ("b", [40, 0, 50, 10], 0),
        ("b", [60, 0, 70, 10], 0),
    ]);
    let dataset = &open_files(&[("a.xml", &text), ("a.jpg", "")]).0[0].dataset;
    let detections = [(0, 0.9, 0.0), (0, 0.8, 40.0), (0, 0.7, 20.0), (1, 0.2, 90.0)];
    let detections =
        detections.map(|(class, score, x)| Found::boxed(class, score, [x, 0.0, 10.0, 10.0]));
    let ErrorAnalysis {
        best_point: best, confusion_matrix: confusion, worst_images: worst, ..
    } = ErrorAnalysis::compute(&**dataset, &[detections.into()]);
    assert_eq!(best.map(|best| (best.threshold, best.f1)), Some((0.7, 4.0 / 7.0)));
    assert_eq!(
        confusion,
        [((Some(0), Some(0)), 2), ((Some(1), Some(0)), 1), ((Some(1), None), 1)].into()
    );
    assert_eq!(
        [&worst[0].true_positives, &worst[0].false_positives, &worst[0].false_negatives]
            .map(Vec::len),
        [2, 1, 2]
    );
}

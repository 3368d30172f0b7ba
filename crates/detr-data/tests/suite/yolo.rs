//! YOLO's descriptions, class lists and rows.

use crate::fixture::{Fixture, assert_boxes};
use detr_data::{DatasetConfig, DirectoryConfig, Segmentation, Task};

const ROW: &str = "0 0.5 0.5 0.5 0.4";
const BOX: [f64; 4] = [5.0, 3.0, 10.0, 4.0];

/// Creates two data sets, `sets/blocks` and `sets/cars`, and a YAML file at `path` that starts with
/// `keys`.
fn create_two_data_sets(path: &str, keys: &str) -> Fixture {
    let images = "sets/blocks/images/train/a.png sets/blocks/images/train/b.png sets/blocks/images/val/c.png \
        sets/cars/images/train/d.png sets/cars/images/val/e.png";
    let fixture = Fixture::new(
        images,
        &[
            ("sets/blocks/labels/train/a.txt", ROW),
            ("sets/blocks/labels/val/c.txt", ROW),
            ("sets/blocks/train.txt", "./images/train/a.png\n/old/images/train/b.png"),
            ("sets/cars/labels/train/d.txt", ROW),
        ],
    );
    let keys = keys.replace("SETS", fixture.create_path("sets").to_str().unwrap());
    std::fs::write(fixture.create_path(path), format!("{keys}\nnames: [block]")).unwrap();
    fixture
}

#[test]
fn yaml_paths_select_one_data_set() {
    for (path, keys) in [
        ("cfg/a.yaml", "path: ../sets/blocks\ntrain: images/train\nval: images/val"),
        ("cfg/a.yaml", "path: SETS/blocks\ntrain: train.txt\nval: [images/val]"),
        ("cfg/a.yaml", "train: ../sets/blocks/images/train\nval: SETS/blocks/images/val"),
        ("cfg/a.yaml", "train: SETS/blocks/train.txt\nval: ..\\sets\\blocks\\images\\val\\"),
        ("sets/a.yaml", "path: blocks\ntrain: images/train\nval: images/val"),
        ("sets/a.yaml", "path: /content/blocks\ntrain: images/train\nval: images/val"),
        ("sets/a.yaml", "train: blocks/images/train\nval: blocks/images/val"),
        ("sets/blocks/a.yaml", "path: ../datasets/x\ntrain: images/train\nval: images/val"),
    ] {
        let fixture = create_two_data_sets(path, keys);
        for data in [path, ""] {
            assert_eq!(fixture.summarize_splits(data), "train 2/1, val 1/1", "{keys}");
        }
    }
    let misspelled = create_two_data_sets("sets/a.yaml", "path: bloks\ntrain: images/train");
    misspelled.assert_error("sets/a.yaml", Task::Boxes, "`path: bloks`");
}

#[test]
fn separate_image_directory_follows_the_yaml_splits() {
    let yaml = "path: /old/set\ntrain: images/train\nval: images/val\nnames: [a]";
    let fixture = Fixture::new(
        "raw/train/a.png raw/val/b.png",
        &[("set/data.yaml", yaml), ("set/labels/val/b.txt", ROW)],
    );
    let config = DirectoryConfig {
        path: fixture.create_path("set"),
        images: Some(fixture.create_path("raw")),
    };
    assert_boxes(&*config.open(Task::Boxes).unwrap().find_split("val").unwrap().dataset, &[BOX]);
}

#[test]
fn yaml_class_names_are_parsed_as_strings() {
    let expected = ["yes", "no", "N", "True", "007", "1.50", "1e3", "0x1F", "null"];
    let map: String =
        expected.iter().enumerate().map(|(id, name)| format!("\n  {id}: {name}")).collect();
    for names in [map, format!("[{}]", expected.join(", "))] {
        let fixture = Fixture::new("a.png", &[("data.yaml", &format!("names: {names}"))]);
        let dataset = fixture.open_dataset(Task::Boxes);
        assert_eq!(
            dataset.categories().iter().map(|class| &class.name).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn darknet_lists_define_the_splits() {
    let images = "obj/a.jpg obj/b.jpg obj/c.jpg obj/unlisted.jpg";
    let common = [
        ("obj.names", "block"),
        ("obj/a.txt", ROW),
        ("train.txt", "/old/obj/a.jpg\ndata/obj/b.jpg"),
    ];
    let description =
        "classes= 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names";
    let extra = [("obj.data", description), ("test.txt", "obj/c.jpg"), ("coco.names", "person")];
    let described = Fixture::new(images, &[&common[..], &extra].concat());
    let implicit = Fixture::new(images, &[&common[..], &[("valid.txt", "obj/c.jpg")]].concat());
    for (fixture, path) in [(&described, ""), (&described, "obj.data"), (&implicit, "")] {
        assert_eq!(fixture.summarize_splits(path), "train 2/1, val 1/0");
        assert_eq!(fixture.open_dataset(Task::Boxes).categories()[0].name, "block");
    }
}

#[test]
fn each_directory_uses_its_own_class_list() {
    let second_class = ROW.replacen('0', "1", 1);
    let fixture = Fixture::new(
        "train/x/a.png train/y/b.png val/images/c.png",
        &[
            ("classes.txt", "cat\ndog"),
            ("train/x/a.txt", &second_class),
            ("train/y/classes.txt", "dog\nbird"),
            ("train/y/b.txt", ROW),
            ("val/labels/classes.txt", "dog\ncat"),
            ("val/labels/c.txt", ROW),
        ],
    );
    let mut names = Vec::new();
    for dataset in fixture.open("", Task::Boxes).unwrap().0.into_iter().map(|split| split.dataset) {
        let classes = (0..dataset.len()).map(|index| dataset.record(index).objects[0].class);
        names.extend(classes.map(|class| dataset.categories()[class].name.clone()));
    }
    assert_eq!(names, ["dog"; 3]);

    let ambiguous =
        Fixture::new("a.png", &[("a.txt", ROW), ("classes.txt", "cat"), ("obj.names", "dog")]);
    ambiguous.assert_error("", Task::Boxes, "lists other classes");
}

#[test]
fn label_files_are_paired_or_reported() {
    let texts = [("labels/labels.txt", "block"), ("labels/a.txt", ROW), ("labels/b.tif.txt", ROW)];
    assert_eq!(Fixture::new("images/A.png images/b.tif", &texts).summarize_splits(""), "all 2/2");

    let texts =
        [("classes.txt", "block"), ("labels/train/a.txt", ROW), ("labels/valid/b.txt", ROW)];
    let misplaced = Fixture::new("images/train/a.png images/val/b.png", &texts);
    misplaced.assert_error(
        "",
        Task::Boxes,
        "b.txt: appears to be the label file of images/val/b.png",
    );
}

#[test]
fn unsupported_image_format_is_reported() {
    let texts = [("classes.txt", "block"), ("a.txt", ROW), ("b.heic", "ftypheic")];
    let unlabelled = Fixture::new("a.png", &texts).open_dataset(Task::Boxes);
    assert!(unlabelled.warnings()[0].contains("unsupported formats are skipped (1): b.heic"));
    let labelled = Fixture::new("a.png", &[&texts[..], &[("b.txt", ROW)]].concat());
    labelled.assert_error("", Task::Boxes, "b.heic: is not a JPEG, PNG, WebP, BMP or TIFF image");
}

fn create_rows(rows: &str) -> Fixture {
    Fixture::new("a.png", &[("classes.txt", "block"), ("a.txt", rows)])
}

#[test]
fn values_after_the_box_are_skipped() {
    for suffix in [
        "0.91",
        "17",
        "0.91 17",
        "0.4 0.4 2 0.6 0.6 1",
        "0.4 0.4 2 0 0 0 0.5 0.5 2",
        "0.4 0.4 2 0.9",
    ] {
        let dataset = create_rows(&format!("{ROW} {suffix}")).open_dataset(Task::Boxes);
        assert_boxes(&*dataset, &[BOX]);
        assert_eq!(dataset.record(0).objects[0].segmentation, Segmentation::None);
    }
}

#[test]
fn keypoints_without_visibility_need_a_shape() {
    for row in
        ["0 0.7 0.5 0.2 0.2 0.65 0.45 0.75 0.55", "0 0.7 0.5 0.2 0.2 0.65 0.45 0.98 0.75 0.55 0.87"]
    {
        let fixture = create_rows(row);
        fixture.assert_error(
            "",
            Task::Boxes,
            "a.txt: line 1: the rows look like a box followed by keypoints",
        );
        std::fs::write(fixture.create_path("data.yaml"), "names: [a]\nkpt_shape: [2, 2]").unwrap();
        assert_boxes(&*fixture.open_dataset(Task::Boxes), &[[12.0, 4.0, 4.0, 2.0]]);
    }
}

#[test]
fn polygon_is_read_with_or_without_a_score() {
    for score in ["", "0.9"] {
        let fixture = create_rows(&format!("0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6 {score}"));
        let dataset = fixture.open_dataset(Task::Instances);
        assert_boxes(&*dataset, &[[8.0, 4.0, 4.0, 2.0]]);
        assert_eq!(dataset.load_masks(0).unwrap()[0].as_ref().unwrap().area(), 8);
    }
}

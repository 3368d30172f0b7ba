//! COCO files as labelling tools and editors write them.

use crate::fixture::{create_directory, create_minimal_coco, open_directory, replace_field};
use detr_core::{Id, Size};
use detr_data::{DatasetStats, Task};
use serde_json::{Value, json};

fn get_error_message(files: &[(&str, Value)]) -> String {
    let root = create_directory(files);
    open_directory(&root, Task::Boxes)
        .and_then(|splits| splits.0[0].dataset.verify())
        .unwrap_err()
        .to_string()
}

#[test]
fn nonstandard_file_is_read_like_a_standard_one() {
    let nonstandard = json!({
        "info": { "year": "" },
        "images": [{ "id": "1", "file_name": "C:\\Users\\labels\\a.png" }],
        "categories": [{ "id": 0, "name": "project", "supercategory": "none" }, { "id": 1.0, "name": " cat ", "supercategory": "project" }],
        "annotations": [{ "image_id": 1, "category_id": "1", "iscrowd": null, "bbox": [], "segmentation": [[2, 3, 6, 3, 6, 8]], "extra": {} }],
    });
    let root = create_directory(&[
        ("train/_annotations.coco.json", create_minimal_coco()),
        ("valid/_annotations.coco.json", json!(0)),
        ("notes.json", json!({})),
    ]);
    let utf16: Vec<_> = format!("\u{feff}{nonstandard:#}")
        .replace('\n', "\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    std::fs::write(root.path().join("valid/_annotations.coco.json"), utf16).unwrap();

    let splits = open_directory(&root, Task::Boxes).unwrap();
    let [standard, nonstandard] =
        [splits.training(), splits.validation()].map(|split| split.unwrap().dataset);
    nonstandard.verify().unwrap();
    assert_eq!(nonstandard.categories(), standard.categories());
    assert_eq!(
        (&nonstandard.record(0).id, nonstandard.record(0).size),
        (&Id::Text("1".into()), Size::new(20, 10))
    );
    assert_eq!(
        (nonstandard.record(0).objects[0].bbox, nonstandard.record(0).objects[0].area),
        ([2.0, 3.0, 4.0, 5.0], 10.0)
    );
}

#[test]
fn classes_are_merged_across_splits_by_name() {
    let train = replace_field(
        create_minimal_coco(),
        "categories",
        json!([{ "id": 2, "name": "dog" }, { "id": 1, "name": "cat" }]),
    );
    let splits = open_directory(
        &create_directory(&[
            ("train/train.json", train),
            (
                "val/val.json",
                replace_field(
                    create_minimal_coco(),
                    "categories",
                    json!([{ "id": 1, "name": "dog" }]),
                ),
            ),
        ]),
        Task::Boxes,
    );
    let val = splits.unwrap().validation().unwrap().dataset;
    assert_eq!(
        (
            val.categories()[1].name.as_str(),
            &val.categories()[1].id,
            val.record(0).objects[0].class
        ),
        ("dog", &1.into(), 1)
    );

    let renamed =
        replace_field(create_minimal_coco(), "categories", json!([{ "id": 1, "name": "lion" }]));
    assert!(
        get_error_message(&[("train.json", create_minimal_coco()), ("val.json", renamed)])
            .contains("category 1 is `lion` here but `cat`")
    );
}

#[test]
fn invalid_coco_file_is_rejected_with_the_cause() {
    let create_image = |name: &str, id: f64, width: u32| json!({ "id": id, "file_name": name, "width": width, "height": 200 / width });
    for (key, value, expected) in [
        ("images", json!([create_image("a.png", 3.5, 20)]), "line 1 column"),
        (
            "images",
            json!([create_image("b.png", 1.0, 20), create_image("c.png", 2.0, 20)]),
            "b.png, c.png",
        ),
        ("images", json!([create_image("a.png", 1.0, 10)]), "EXIF"),
        (
            "images",
            json!([create_image("a.png", 1.0, 20), create_image("a.png", 1.0, 20)]),
            "two images have the id 1",
        ),
        (
            "annotations",
            json!([{ "image_id": 2, "category_id": 1, "bbox": [0, 0, 1, 1] }]),
            "image 2",
        ),
        (
            "annotations",
            json!([{ "image_id": 1, "category_id": 5, "bbox": [0, 0, 1, 1] }]),
            "category 5",
        ),
        (
            "annotations",
            json!([{ "image_id": 1, "category_id": 1, "bbox": [0, 0, 1] }]),
            "4 numbers",
        ),
    ] {
        let message =
            get_error_message(&[("train.json", replace_field(create_minimal_coco(), key, value))]);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn stats_count_crowds_and_dropped_and_clamped_boxes() {
    let create_object = |bbox: [i32; 4], crowd: u8| json!({ "image_id": 1, "category_id": 1, "bbox": bbox, "iscrowd": crowd });
    let objects = json!([
        create_object([1, 1, 5, 5], 1),
        create_object([1, 1, 0, 5], 0),
        create_object([30, 1, 5, 5], 0),
        create_object([15, 1, 9, 5], 0)
    ]);
    let splits = open_directory(
        &create_directory(&[(
            "train.json",
            replace_field(create_minimal_coco(), "annotations", objects),
        )]),
        Task::Boxes,
    )
    .unwrap();
    let DatasetStats {
        object_count: objects,
        crowd_count: crowds,
        dropped_count: dropped,
        clamped_count: clamped,
        max_objects_per_image: most_in_one_image,
        ..
    } = DatasetStats::compute(&*splits.0[0].dataset);
    assert_eq!([objects, crowds, dropped, clamped, most_in_one_image], [4, 1, 2, 1, 1]);
}

#[test]
fn single_split_is_partitioned_into_disjoint_subsets() {
    let images: Vec<_> = (1..=20).map(|id| json!({ "id": id, "file_name": "a.png" })).collect();
    for name in ["train.json", "val.json", "labels.json"] {
        let splits = open_directory(
            &create_directory(&[(
                name,
                replace_field(create_minimal_coco(), "images", json!(images)),
            )]),
            Task::Boxes,
        )
        .unwrap();
        let [training_ids, validation_ids] =
            [splits.training(), splits.get_disjoint_validation_split()].map(|split| {
                let dataset = split.unwrap().dataset;
                (0..dataset.len()).map(|index| dataset.record(index).id.clone()).collect::<Vec<_>>()
            });
        assert!(
            training_ids.len() == 18
                && validation_ids.len() == 2
                && validation_ids.iter().all(|id| !training_ids.contains(id))
        );
    }
}

#[test]
fn polygons_and_both_rle_encodings_decode_to_the_same_mask() {
    let runs = [23, 5, 5, 5, 5, 5, 5, 5, 142];
    let rle = detr_core::Rle { size: Size::new(20, 10), runs: runs.into() };
    let segmentations = [
        json!([[2, 3, 6, 3, 6, 8, 2, 8]]),
        json!({ "size": [10, 20], "counts": runs }),
        json!(detr_data::coco::RleJson::from(&rle)),
    ];
    let objects = segmentations.map(
        |segmentation| json!({ "image_id": 1, "category_id": 1, "segmentation": segmentation }),
    );
    let splits = open_directory(
        &create_directory(&[(
            "train.json",
            replace_field(create_minimal_coco(), "annotations", json!(objects)),
        )]),
        Task::Instances,
    )
    .unwrap();
    assert_eq!(splits.0[0].dataset.load_masks(0).unwrap(), vec![Some(rle); 3]);
    assert!(
        splits.0[0]
            .dataset
            .record(0)
            .objects
            .iter()
            .all(|object| object.bbox == [2.0, 3.0, 4.0, 5.0])
    );
}

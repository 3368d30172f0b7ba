//! The encodings of a box in annotation files.

use crate::fixture::{Fixture, assert_boxes, create_bndbox, create_minimal_coco, create_voc};
use detr_data::score::{ErrorAnalysis, Found, box_ap};
use detr_data::{DatasetStats, Task};
use serde_json::json;

fn create_voc_fixture(tags: &str) -> Fixture {
    Fixture::new("a.png", &[("a.xml", &create_voc("a.png", tags))])
}

#[test]
fn swapped_corners_are_normalized_in_every_format() {
    let labelme = json!({ "shapes": [{ "label": "cat", "points": [[6, 3], [2, 8]], "shape_type": "rectangle" }] });
    for fixture in [
        Fixture::with_annotations(json!([{ "bbox": [6, 8, -4, -5] }])),
        Fixture::with_annotations(json!([{ "bbox": [6, 3, -4, 5], "area": -20 }])),
        create_voc_fixture(&create_bndbox([6.0, 8.0, 2.0, 3.0])),
        Fixture::new("a.png", &[("classes.txt", "cat"), ("a.txt", "0 0.2 0.55 -0.2 -0.5")]),
        Fixture::new("a.png", &[("a.json", &labelme.to_string())]),
    ] {
        let dataset = fixture.open_dataset(Task::Boxes);
        assert_boxes(&*dataset, &[[2.0, 3.0, 4.0, 5.0]]);
        assert_eq!(dataset.record(0).objects[0].area, 20.0);
    }
}

#[test]
fn rotated_rectangle_is_converted_to_its_enclosing_box() {
    let side = 10.0 / 2f64.sqrt();
    for (degrees, expected) in [
        (90.0, [9.0, 1.0, 2.0, 8.0]),
        (180.0, [6.0, 4.0, 8.0, 2.0]),
        (-45.0f64, [10.0 - side / 2.0, 5.0 - side / 2.0, side, side]),
    ] {
        let attribute =
            format!("<attribute><name>rotation</name><value>{degrees}</value></attribute>");
        let (bndbox, radians) = (create_bndbox([6.0, 4.0, 14.0, 6.0]), degrees.to_radians());
        for fixture in [
            Fixture::with_annotations(
                json!([{ "bbox": [6, 4, 8, 2], "area": 16, "segmentation": [[]], "attributes": { "rotation": degrees } }]),
            ),
            create_voc_fixture(&format!("{bndbox}<attributes>{attribute}</attributes>")),
            create_voc_fixture(&format!(
                "<robndbox><cx>10</cx><cy>5</cy><w>8</w><h>2</h><angle>{radians}</angle></robndbox>"
            )),
        ] {
            assert_boxes(&*fixture.open_dataset(Task::Boxes), &[expected]);
        }
    }
}

#[test]
fn rotation_is_not_applied_to_the_box_of_a_mask() {
    let fixture = Fixture::with_annotations(json!([
        { "bbox": [6, 4, 8, 2], "area": 8, "segmentation": [[6, 4, 14, 4, 14, 6]], "attributes": { "rotation": 90 } },
        { "bbox": [6, 4, 8, 2], "attributes": ["unrelated"] },
    ]));
    for task in [Task::Boxes, Task::Instances] {
        assert_boxes(&*fixture.open_dataset(task), &[[6.0, 4.0, 8.0, 2.0]; 2]);
    }
}

#[test]
fn normalized_boxes_are_rejected() {
    let annotations = json!([{ "bbox": [0.25, 0.25, 0.5, 0.5] }, { "bbox": [0, 0, 1, 1.01] }]);
    let voc = create_voc_fixture(&create_bndbox([0.1, 0.2, 0.5, 1.0]));
    for fixture in [Fixture::with_annotations(annotations), voc] {
        fixture.assert_error("", Task::Boxes, "(a.png) are fractions of the image size");
    }
    let subpixel = json!([{ "bbox": [0, 0, 0.5, 0.5] }, { "bbox": [2, 3, 4, 5] }]);
    assert_eq!(Fixture::with_annotations(subpixel).summarize_splits(""), "labels 1/2");
}

#[test]
fn placeholder_is_counted_as_dropped_and_not_scored() {
    let dataset = Fixture::with_annotations(json!([
        { "bbox": [2, 3, 4, 5] },
        { "bbox": [], "area": 0, "segmentation": [] },
        { "bbox": null, "category_id": null },
    ]))
    .open_dataset(Task::Boxes);
    let DatasetStats { object_count: objects, dropped_count: dropped, .. } =
        DatasetStats::compute(&*dataset);
    assert_eq!([objects, dropped], [2, 1]);
    assert!(dataset.warnings()[0].contains("are dropped (1): a.png"));
    let detections = [vec![Found::boxed(0, 0.9, [2.0, 3.0, 4.0, 5.0])]];
    assert!(box_ap(&*dataset, &detections, 100).unwrap().ap > Some(0.999));
    assert_eq!(ErrorAnalysis::compute(&*dataset, &detections).best_point.unwrap().recall, 1.0);

    let misspelled = Fixture::with_annotations(json!([{ "box": [2, 3, 4, 5] }]));
    misspelled.assert_error("", Task::Boxes, "no annotation has a `bbox`");
}

#[test]
fn numbers_in_strings_are_read() {
    let file = json!({
        "images": [{ "id": 5_000_000_000u64, "file_name": "a.png", "width": "20", "height": "" }],
        "categories": [{ "id": 1, "name": 7, "isthing": "1" }],
        "annotations": [
            { "image_id": "5000000000", "category_id": 1, "bbox": ["2", "3.0", " 4", "5e0"], "area": "19.5", "iscrowd": "1" },
            { "image_id": 5e9, "category_id": 1, "segmentation": [["2", "3", "6", "3", "6", "8"]], "iscrowd": "False" },
        ],
    });
    let dataset =
        Fixture::new("a.png", &[("labels.json", &file.to_string())]).open_dataset(Task::Boxes);
    assert_boxes(&*dataset, &[[2.0, 3.0, 4.0, 5.0]; 2]);
    let objects = &dataset.record(0).objects;
    assert_eq!((objects[0].area, objects[0].is_crowd, objects[1].is_crowd), (19.5, true, false));
    assert_eq!(dataset.categories()[0].name, "7");
}

#[test]
fn invalid_number_is_rejected_with_its_field() {
    for (valid, invalid, expected) in [
        ("4,5]", "NaN,5]", "`annotations[0].bbox[2]`"),
        ("4,5]", "4,-Infinity]", "`annotations[0].bbox[3]`"),
        ("\"width\":20", "\"width\":\"nan\"", "`images[0].width`"),
        ("\"category_id\":1", "\"category_id\":3.5", "`annotations[0].category_id`"),
    ] {
        let text = create_minimal_coco().to_string().replace(valid, invalid);
        Fixture::new("a.png", &[("labels.json", &text)]).assert_error("", Task::Boxes, expected);
    }
}

#[test]
fn difficult_object_ignores_only_detections_that_match_by_iou() {
    let tags = format!(
        "{}</object><object><name>cat</name><difficult>1</difficult>{}",
        create_bndbox([0.0, 0.0, 4.0, 4.0]),
        create_bndbox([10.0, 0.0, 20.0, 10.0])
    );
    let dataset = create_voc_fixture(&tags).open_dataset(Task::Boxes);
    // A hold-out is such a subset.
    let split =
        detr_data::Split { name: "all".into(), dataset }.select_subset("subset".into(), vec![0]);
    let (inside, matching) = ([12.0, 2.0, 2.0, 2.0], [10.0, 0.0, 10.0, 10.0]);
    for (boxes, expected) in [(&[inside][..], 0.5), (&[matching], 1.0), (&[matching; 2], 1.0)] {
        let mut detections = vec![Found::boxed(0, 0.5, [0.0, 0.0, 4.0, 4.0])];
        detections.extend(boxes.iter().map(|&bbox| Found::boxed(0, 0.9, bbox)));
        let detections = [detections];
        let ap = box_ap(&*split.dataset, &detections, 100).unwrap().ap.unwrap();
        assert!((ap - expected).abs() < 1e-9, "{boxes:?}: {ap}");
        assert_eq!(
            ErrorAnalysis::compute(&*split.dataset, &detections).best_point.unwrap().precision,
            expected
        );
    }
}

#[test]
fn crowd_ignores_any_detection_inside_it() {
    let annotations = json!([{ "bbox": [0, 0, 4, 4] }, { "bbox": [10, 0, 10, 10], "iscrowd": 1 }]);
    let dataset = Fixture::with_annotations(annotations).open_dataset(Task::Boxes);
    let detections = vec![
        Found::boxed(0, 0.9, [12.0, 2.0, 2.0, 2.0]),
        Found::boxed(0, 0.5, [0.0, 0.0, 4.0, 4.0]),
    ];
    assert!(box_ap(&*dataset, &[detections], 100).unwrap().ap > Some(0.999));
}

//! LabelMe, and the formats that are recognised but not supported.

use crate::fixture::{Fixture, assert_boxes};
use detr_data::Task;
use serde_json::json;

#[test]
fn labelme_shapes_become_boxes_and_masks() {
    let create_part = |x: u32| json!({ "label": "dog", "points": [[x, 0], [x + 1, 0], [x + 1, 10], [x, 10]], "group_id": 1 });
    let file = json!({
        "shapes": [
            { "label": "cat", "points": [[2, 3], [6, 8]], "shape_type": "rectangle", "group_id": null },
            create_part(10),
            { "label": "cat", "points": [[10, 5], [10, 8]], "shape_type": "circle" },
            { "label": "nose", "points": [[1, 1]], "shape_type": "point" },
            create_part(19),
        ],
        "imagePath": "..\\photos\\a.png", "imageData": null, "imageWidth": 20, "imageHeight": 10,
    });
    let fixture = Fixture::new(
        "photos/a.png",
        &[("json/a.json", &file.to_string()), ("labels.txt", "cat\ndog")],
    );
    let dataset = fixture.open_dataset(Task::Instances);
    assert_boxes(&*dataset, &[[2.0, 3.0, 4.0, 5.0], [10.0, 0.0, 10.0, 10.0], [7.0, 2.0, 6.0, 6.0]]);
    let objects = &dataset.record(0).objects;
    assert_eq!(
        [0, 1, 2].map(|index| &dataset.categories()[objects[index].class].name),
        ["cat", "dog", "cat"]
    );
    assert_eq!(dataset.load_masks(0).unwrap()[1].as_ref().unwrap().area(), 20);
    assert!(dataset.warnings()[0].contains("points and lines"));
    fixture.assert_error("json/a.json", Task::Boxes, "only a part of a data set");
}

#[test]
fn unsupported_format_error_lists_the_supported_formats() {
    for (name, text, format) in [
        (
            "train/a.json",
            r#"[{"image": "a.png", "annotations": [{"label": "a", "coordinates": {}}]}]"#,
            "CreateML",
        ),
        (
            "via.json",
            r#"{"a.png1": {"regions": [{"shape_attributes": {}}]}}"#,
            "VGG Image Annotator (VIA)",
        ),
        (
            "a.json",
            r#"{"categories": {"label": {}}, "items": [{"annotations": [{"label_id": 0}]}]}"#,
            "Datumaro",
        ),
        ("boxes.csv", "filename,xmin,ymin,xmax,ymax\na.png,2,3,6,8", "CSV"),
    ] {
        let fixture = Fixture::new("a.png", &[(name, text), ("classes.txt", "a")]);
        for path in ["", name] {
            let expected = format!(
                "{name}: is in the {format} format, which is not supported; the supported formats are COCO"
            );
            fixture.assert_error(path, Task::Boxes, &expected);
        }
    }
    for (row, expected) in [
        ("Car 0 0 0 2 3 6 8 0 0 0 0 0 0 0", "KITTI"),
        ("2 3 6 3 6 8 2 8 ship 0", "DOTA"),
        ("0 0.5 0.5 0.1 0.1", "add a `classes.txt`"),
    ] {
        Fixture::new("a.png", &[("label/a.txt", row)]).assert_error("", Task::Boxes, expected);
    }
}

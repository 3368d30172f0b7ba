//! Result files, resolved against a data set.

use crate::fixture::Fixture;
use detr_data::coco::{Results, read_results};
use detr_data::{DatasetConfig, DirectoryConfig, Task};
use serde_json::{Value, json};

fn create_fixture(images: &str) -> Fixture {
    Fixture::new(images, &[("classes.txt", "block"), ("000002.txt", "0 0.5 0.5 0.5 0.4")])
}

/// Creates results with one detection for each `(image_id, category_id)`, all with `bbox`.
fn create_results(ids: &[(Value, u32)], bbox: [f64; 4]) -> Results {
    let create_entry = |(image, category): &(Value, u32)| json!({ "image_id": image, "category_id": category, "bbox": bbox, "score": "0.9" });
    let text = ids.iter().map(create_entry).collect::<Value>().to_string();
    read_results(&Fixture::new("", &[("results.json", &text)]).create_path("results.json")).unwrap()
}

const BOX: [f64; 4] = [5.0, 3.0, 10.0, 4.0];

#[test]
fn image_id_may_be_a_number_a_stem_or_a_file_name() {
    let dataset = create_fixture("000001.png 000002.png").open_dataset(Task::Boxes);
    let ids = [json!(2), json!("2"), json!("000002"), json!("000002.png")].map(|id| (id, 0));
    let detections = create_results(&ids, BOX).into_detections(&*dataset).unwrap();
    assert_eq!([detections[0].len(), detections[1].len()], [0, 4]);

    let ambiguous = create_fixture("02.png 000002.png").open_dataset(Task::Boxes);
    let error = create_results(&ids[..1], BOX).into_detections(&*ambiguous).unwrap_err();
    assert!(error.to_string().contains("image 2"), "{error}");
}

#[test]
fn unknown_categories_are_counted_and_rejected_if_all_are_unknown() {
    let dataset = create_fixture("000002.png").open_dataset(Task::Boxes);
    let ids = [0, 1, 1].map(|category| (json!(2), category));
    assert_eq!(create_results(&ids[..1], BOX).describe_unknown_categories(&*dataset), None);
    let results = create_results(&ids, BOX);
    let warning = results.describe_unknown_categories(&*dataset).unwrap();
    assert!(
        warning.starts_with("2 of 3 detections")
            && warning.contains("is 1, but the data has 0 (block)")
    );
    assert_eq!(results.into_detections(&*dataset).unwrap()[0].len(), 1);
    let error = create_results(&ids[1..], BOX).into_detections(&*dataset).unwrap_err();
    assert!(error.to_string().contains("2 of 2 detections"), "{error}");
    assert_eq!(create_results(&[], BOX).into_detections(&*dataset).unwrap(), [[]]);
}

#[test]
fn normalized_detections_are_rejected() {
    let dataset = create_fixture("000002.png").open_dataset(Task::Boxes);
    let error = create_results(&[(json!(2), 0)], [0.25, 0.3, 0.5, 0.4]).into_detections(&*dataset);
    assert!(error.unwrap_err().to_string().contains("fractions"));
}

#[test]
fn yolo_image_of_unknown_size_is_not_scored() {
    let fixture = create_fixture("");
    std::fs::write(fixture.create_path("000002.png"), "not an image").unwrap();
    let splits = DirectoryConfig { path: fixture.create_path("."), images: None }.open(Task::Boxes);
    let error =
        create_results(&[(json!(2), 0)], BOX).into_detections(&*splits.unwrap().0[0].dataset);
    assert!(error.unwrap_err().to_string().contains("000002.png: is not a JPEG"));
}

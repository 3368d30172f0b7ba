//! AP and PQ on inputs whose scores are known analytically.

use crate::fixture::{create_directory, create_minimal_coco, open_directory, replace_field};
use detr_core::{Category, Segment, SegmentMap, Size};
use detr_data::Task;
use detr_data::score::{Found, PqAccumulator, box_ap};
use serde_json::json;

#[test]
fn false_positive_in_an_empty_image_counts_and_empty_area_ranges_have_no_score() {
    let images = json!([{ "id": 0, "file_name": "a.png" }, { "id": 1, "file_name": "a.png" }]);
    let dataset = open_directory(
        &create_directory(&[("val.json", replace_field(create_minimal_coco(), "images", images))]),
        Task::Boxes,
    )
    .unwrap()
    .0
    .remove(0)
    .dataset;
    // The match has an IoU of 0.8, which passes 7 of 10 thresholds, and ranks below a false
    // positive.
    let scores = box_ap(
        &*dataset,
        &[
            vec![Found::boxed(0, 0.9, [2.0, 3.0, 4.0, 5.0])],
            vec![Found::boxed(0, 0.8, [2.0, 3.0, 4.0, 4.01])],
        ],
        100,
    )
    .unwrap();
    assert!((scores.ap.unwrap() - 0.35).abs() < 1e-9 && (scores.ap50.unwrap() - 0.5).abs() < 1e-9);
    assert_eq!((scores.ap_large, scores.ar_medium), (None, None));
    assert_eq!(box_ap(&*dataset, &[vec![], vec![]], 100).unwrap().ap, Some(0.0));
}

#[test]
fn recall_increases_with_max_detections() {
    let boxes: Vec<_> =
        (0..200).map(|index| [f64::from(index % 20), f64::from(index / 20), 1.0, 1.0]).collect();
    let objects: Vec<_> =
        boxes.iter().map(|bbox| json!({ "image_id": 1, "category_id": 1, "bbox": bbox })).collect();
    let dataset = open_directory(
        &create_directory(&[(
            "val.json",
            replace_field(create_minimal_coco(), "annotations", json!(objects)),
        )]),
        Task::Boxes,
    )
    .unwrap()
    .0
    .remove(0)
    .dataset;
    let detections = [boxes.iter().map(|&bbox| Found::boxed(0, 1.0, bbox)).collect()];
    assert_eq!(
        [100, 200]
            .map(|max_detections| box_ap(&*dataset, &detections, max_detections).unwrap().ar100),
        [Some(0.5), Some(1.0)]
    );
}

#[test]
fn panoptic_quality_of_data_without_stuff() {
    let create_map = |ids: [u32; 8]| {
        let segments = [1, 2].map(|id| Segment { id, class: 0, is_crowd: false }).into();
        SegmentMap { size: Size::new(8, 1), ids: ids.into(), segments }
    };
    // One match at an IoU of 2/3, one false negative and one false positive.
    let accumulator = PqAccumulator::from_image(
        "strip",
        &create_map([1, 1, 1, 1, 2, 2, 2, 2]),
        &create_map([1, 1, 1, 1, 1, 1, 2, 2]),
    )
    .unwrap();
    let scores = accumulator.compute_scores(&[Category::thing(1, "cat")]);
    assert_eq!(
        (scores.all.sq, scores.things.rq, scores.stuff.pq),
        (Some(2.0 / 3.0), Some(0.5), None)
    );
}

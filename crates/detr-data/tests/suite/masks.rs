//! Polygons, run-length masks and panoptic maps.

use crate::fixture::{Fixture, assert_boxes, create_minimal_coco, replace_field};
use detr_core::{Rle, Size};
use detr_data::Task;
use detr_data::coco::RleJson;
use image::{DynamicImage, ImageBuffer, Luma, Rgb};
use serde_json::{Value, json};

#[test]
fn every_polygon_encoding_decodes_to_the_same_mask() {
    let expected =
        Rle::from_fn(Size::new(20, 10), |x, y| (2..6).contains(&x) && (3..8).contains(&y));
    let pairs = json!([[2, 3], [6, 3], [6, 8], [2, 8]]);
    for segmentation in [
        json!([pairs]),
        pairs,
        json!([[2, 3, 6, 8]]),
        json!([6, 8, 2, 3]),
        json!([[2, 3], [6, 8]]),
        json!([[2, 3, 4, 5]]),
        json!([[2, 3, 6, 3, 6, 8, 2, 8], [10, 1, 15, 9], []]),
        json!({ "size": ["10", 20.0], "counts": RleJson::from(&expected).counts }),
    ] {
        let fixture = Fixture::with_annotations(
            json!([{ "bbox": [2, 3, 4, 5], "segmentation": segmentation }]),
        );
        let masks = fixture.open_dataset(Task::Instances).load_masks(0).unwrap();
        assert_eq!(masks, [Some(expected.clone())], "{segmentation}");
    }
}

#[test]
fn omitted_area_is_the_mask_area_in_every_task() {
    let two_columns = json!([[0, 0, 1, 0, 1, 10, 0, 10], [19, 0, 20, 0, 20, 10, 19, 10]]);
    for segmentation in [two_columns, json!({ "size": [10, 20], "counts": [0, 10, 180, 10] })] {
        let fixture = Fixture::with_annotations(
            json!([{ "bbox": [0, 0, 20, 10], "segmentation": segmentation }]),
        );
        for task in [Task::Boxes, Task::Instances] {
            assert_eq!(fixture.open_dataset(task).record(0).objects[0].area, 20.0);
        }
    }
}

#[test]
fn invalid_mask_is_rejected_with_its_annotation() {
    let transposed = RleJson::from(&Rle::from_fn(Size::new(10, 20), |x, _| x == 0));
    for (segmentation, expected, is_valid_for_boxes) in [
        (
            json!(transposed),
            "annotations[0] (id 42): the RLE mask is 10x20, but image 1 (a.png) is 20x10",
            true,
        ),
        (
            json!([[0.1, 0.3, 0.3, 0.3, 0.3, 0.8]]),
            "polygons of image 1 (a.png) are fractions",
            true,
        ),
        (json!({ "size": [10, 30], "counts": transposed.counts }), "(id 42): ", false),
        (json!([[2, 3, 6, 3, 6, 8, 2]]), "(id 42): a polygon has an odd number", false),
    ] {
        let fixture = Fixture::with_annotations(
            json!([{ "id": 42, "bbox": [2, 3, 4, 5], "segmentation": segmentation }]),
        );
        fixture.assert_error("", Task::Instances, expected);
        assert_eq!(fixture.open("", Task::Boxes).is_ok(), is_valid_for_boxes);
    }
}

/// Creates a panoptic data set of one image, whose PNG is `map` and whose JSON lists `segments`.
fn create_panoptic(segments: Value, map: impl Into<DynamicImage>) -> Fixture {
    let annotations = json!([{ "image_id": 1, "file_name": "a.png", "segments_info": segments }]);
    let file = replace_field(create_minimal_coco(), "annotations", annotations).to_string();
    let fixture = Fixture::new("images/a.png", &[("panoptic.json", &file)]);
    map.into().save(fixture.create_path("panoptic/a.png")).unwrap();
    fixture
}

/// Creates a map with the pixel `left` in its first 5 columns, and `right` in the other 15.
fn create_map<P: image::Pixel>(left: P, right: P) -> ImageBuffer<P, Vec<P::Subpixel>> {
    ImageBuffer::from_fn(20, 10, |x, _| if x < 5 { left } else { right })
}

#[test]
fn segment_ids_are_read_from_grey_and_rgb_maps() {
    let maps: [(_, DynamicImage); 4] = [
        ([1, 200], create_map(Luma([1u8]), Luma([200])).into()),
        ([1, 1000], create_map(Luma([1u16]), Luma([1000])).into()),
        ([1, 1000], create_map(Rgb([1u8, 0, 0]), Rgb([232, 3, 0])).into()),
        ([0x010101, 0x020202], create_map(Luma([1u8]), Luma([2])).into()),
    ];
    for (ids, map) in maps {
        let segments = ids.map(|id: u32| json!({ "id": id.to_string(), "category_id": 1 }));
        let fixture = create_panoptic(json!(segments), map);
        let dataset = fixture.open_dataset(Task::Panoptic);
        assert_eq!(dataset.load_segment_map(0).unwrap().ids[4..6], ids);
        assert_boxes(&*dataset, &[[0.0, 0.0, 5.0, 10.0], [5.0, 0.0, 15.0, 10.0]]);
        assert_eq!(dataset.record(0).objects[1].area, 150.0);
    }
}

#[test]
fn inconsistent_segments_are_rejected_before_training() {
    for (ids, expected) in [
        (&[1, 2, 1][..], "lists segment id 1 more than once"),
        (&[0, 1, 2], "lists segment id 0"),
        (&[1, 2, 3], "has no pixel of segment 3"),
        (&[1], "has pixels of segment 2"),
    ] {
        let create_segment =
            |id| json!({ "id": id, "category_id": 1, "bbox": [0, 0, 5, 10], "area": 50 });
        let map = create_map(Rgb([1u8, 0, 0]), Rgb([2, 0, 0]));
        let fixture = create_panoptic(ids.iter().map(create_segment).collect(), map);
        fixture.assert_error("", Task::Panoptic, expected);
        fixture.assert_error("", Task::Panoptic, "image 1 (a.png)");
    }
}

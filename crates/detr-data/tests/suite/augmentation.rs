//! Boxes and masks stay aligned with the image.

use crate::fixture::{create_directory, create_minimal_coco, open_directory, replace_field};
use detr_core::{Rle, Seed, Size};
use detr_data::{
    Augment, DatasetConfig, Resize, RgbImage, Sample, ScenesConfig, Style, Task, get_image_size,
};
use serde_json::json;

#[test]
fn output_size_is_rounded_as_in_the_original_implementation() {
    for ((width, height), expected) in [
        ((640, 480), (1066, 800)),
        ((480, 640), (800, 1066)),
        ((640, 320), (1332, 666)),
        ((640, 200), (1334, 417)),
        ((16, 16), (800, 800)),
        ((3000, 1), (1359, 1)),
    ] {
        assert_eq!(
            Resize::default().compute_output_size(Size { width, height }),
            Size::new(expected.0, expected.1)
        );
    }
}

#[test]
fn paper_augmentation_keeps_boxes_and_masks_aligned() {
    // A white triangle in the top-left half of its box, so that a crop can keep the box without it.
    let object = json!({ "image_id": 1, "category_id": 1, "bbox": [0, 0, 160, 160], "segmentation": [[0, 0, 160, 0, 0, 160]] });
    let file = replace_field(
        replace_field(create_minimal_coco(), "annotations", json!([object])),
        "images",
        json!([{ "id": 1, "file_name": "b.png", "width": 400, "height": 200 }]),
    );
    let root = create_directory(&[("train.json", file)]);
    RgbImage::from_fn(400, 200, |x, y| [if x + y < 160 { 255 } else { 0 }; 3].into())
        .save(root.path().join("b.png"))
        .unwrap();
    let dataset = open_directory(&root, Task::Instances).unwrap().0.remove(0).dataset;

    let (mut removed_by_mask_count, mut flipped_count) = (0, 0);
    for seed in 0..400 {
        let load_sample = |with_masks| {
            Augment::Paper
                .sample(
                    &*dataset,
                    0,
                    Resize { short_side: 200, long_side: 333 },
                    with_masks,
                    Seed(seed),
                )
                .unwrap()
        };
        let Sample { picture: image, target } = load_sample(true);
        let (size, white) =
            (get_image_size(&image), image.pixels().map(|pixel| u8::from(pixel[0] > 127)));
        assert!(size.width.min(size.height) >= 120 && size.width.max(size.height) <= 339);
        let Some(mask) = target.masks.first() else {
            assert!(target.is_empty() && white.map(usize::from).sum::<usize>() < 30);
            removed_by_mask_count += load_sample(false).target.len();
            continue;
        };
        let mismatch_count =
            white.zip(&mask.pixels).filter(|(white, is_covered)| white != *is_covered).count();
        assert!(mismatch_count < 5 * size.height, "seed {seed}: {mismatch_count} pixels differ");
        let (bbox, bounds) = (
            target.boxes[0].to_pixels(size),
            Rle::from_fn(size, |x, y| mask.is_foreground(x, y)).compute_bounding_box(),
        );
        assert!(
            bounds.x0 > bbox.x0 - 4.0 && bounds.x1 < bbox.x1 + 4.0 && bounds.y1 < bbox.y1 + 4.0,
            "seed {seed}"
        );
        flipped_count += usize::from(bbox.x0 > 1.0);
    }
    assert!(removed_by_mask_count > 0 && flipped_count > 100);
}

#[test]
fn scene_boxes_enclose_their_masks() {
    for (style, task) in [(Style::Plain, Task::Boxes), (Style::Crowded, Task::Panoptic)] {
        let scenes =
            ScenesConfig { style, ..Default::default() }.open(task).unwrap().0.remove(0).dataset;
        for index in 0..200 {
            let (record, masks) = (scenes.record(index), scenes.load_masks(index).unwrap());
            for (object_index, (object, mask)) in record.objects.iter().zip(masks).enumerate() {
                let (bbox, visible_box) = (
                    object.get_training_box(record.size).unwrap(),
                    mask.unwrap().compute_bounding_box(),
                );
                assert!(
                    visible_box.has_area()
                        && visible_box.x0 >= bbox.x0
                        && visible_box.y0 >= bbox.y0
                        && visible_box.x1 <= bbox.x1
                        && visible_box.y1 <= bbox.y1
                );
                assert!(
                    object_index + 1 < record.objects.len() || visible_box == bbox,
                    "the front shape fills its box"
                );
            }
        }
    }
}

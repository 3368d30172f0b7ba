//! Error types, calibration and AP by object count, on inputs whose values are known by hand.

use crate::fixture::{Fixture, create_bndbox, create_directory, create_voc, open_directory};
use detr_core::{Rle, Size};
use detr_data::coco::RleJson;
use detr_data::score::{ApScores, ErrorType, Found, box_ap, mask_ap};
use detr_data::{Dataset, Task};
use rand::prelude::*;
use serde_json::{Value, json};
use std::sync::Arc;

const CAT: usize = 0;
const DOG: usize = 1;
const SIZE: Size = Size { width: 100, height: 20 };
/// The AP at a precision of 1 up to a recall of 0.5: 51 of the 101 sampled recalls.
const HALF_RECALL_AP: f64 = 51.0 / 101.0;

/// Returns a square of side 10 whose left edge is `left`.
fn create_box(left: usize) -> [f64; 4] {
    [left as f64, 0.0, 10.0, 10.0]
}

fn create_mask(left: usize) -> Rle {
    Rle::from_fn(SIZE, |x, y| (left..left + 10).contains(&x) && y < 10)
}

fn create_object(image_id: usize, class: usize, left: usize) -> Value {
    let (bbox, mask) = (create_box(left), RleJson::from(&create_mask(left)));
    json!({ "image_id": image_id, "category_id": class + 1, "bbox": bbox, "segmentation": mask })
}

fn create_detection(class: usize, score: f64, left: usize) -> Found {
    Found { mask: Some(create_mask(left)), ..Found::boxed(class, score, create_box(left)) }
}

fn create_dataset(image_count: usize, objects: Vec<Value>) -> Arc<dyn Dataset> {
    let create_image = |id| json!({ "id": id, "file_name": "a.png", "width": 100, "height": 20 });
    let file = json!({
        "images": Vec::from_iter((0..image_count).map(create_image)),
        "categories": [{ "id": 1, "name": "cat" }, { "id": 2, "name": "dog" }],
        "annotations": objects,
    });
    let directory = create_directory(&[("val.json", file)]);
    open_directory(&directory, Task::Instances).unwrap().0.remove(0).dataset
}

fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-9, "{actual}, expected {expected}");
}

/// Asserts that `scores` has one error, of `expected_type`, and that its gain is `expected_gain`.
fn assert_single_error(scores: &ApScores, expected_type: ErrorType, expected_gain: f64) {
    for (error_type, metrics) in scores.errors.unwrap().iter() {
        let is_expected = error_type == expected_type;
        assert_eq!(metrics.count, u64::from(is_expected), "{expected_type:?}: {error_type:?}");
        assert_close(metrics.ap50_gain, if is_expected { expected_gain } else { 0.0 });
    }
}

#[test]
fn each_error_type_has_its_count_gain_and_example() {
    let objects = [(CAT, 0), (CAT, 20), (DOG, 40)];
    let dataset = create_dataset(1, objects.map(|(class, x)| create_object(0, class, x)).into());
    // Every case finds the first cat with a score of 0.9, and the dog. A false positive between the
    // two cats lowers the precision to 2/3 at the 50 recalls above 0.5. A gain is halved by the
    // mean over the two classes.
    let (false_positive_gain, recall_gain) = (50.0 / 101.0 / 3.0 / 2.0, 50.0 / 101.0 / 2.0);
    let second_cat = (CAT, 0.7, 20);
    // A shift of 5 gives an IoU of 1/3, and a shift of 1 gives 9/11.
    for (error_type, detections, gain, object_left, iou) in [
        (ErrorType::Classification, &[(DOG, 0.8, 20)][..], recall_gain, Some(20.0), 1.0),
        (ErrorType::Localization, &[(CAT, 0.8, 25)], recall_gain, Some(20.0), 1.0 / 3.0),
        (
            ErrorType::Both,
            &[(CAT, 0.8, 45), second_cat],
            false_positive_gain,
            Some(40.0),
            1.0 / 3.0,
        ),
        (
            ErrorType::Duplicate,
            &[(CAT, 0.8, 1), second_cat],
            false_positive_gain,
            Some(0.0),
            9.0 / 11.0,
        ),
        (ErrorType::Background, &[(CAT, 0.8, 80), second_cat], false_positive_gain, None, 0.0),
        (ErrorType::Missed, &[], recall_gain, Some(20.0), 0.0),
    ] {
        let detections = [(CAT, 0.9, 0), (DOG, 0.9, 40)].iter().chain(detections);
        let detections =
            [detections.map(|&(class, score, x)| create_detection(class, score, x)).collect()];
        for (compute_ap, has_masks) in [(box_ap as fn(_, _, _) -> _, false), (mask_ap, true)] {
            let scores: ApScores = compute_ap(&*dataset, &detections[..], 100).unwrap();
            assert_single_error(&scores, error_type, gain);
            assert_close(scores.ap50.unwrap() + gain, 1.0);
            let [example] = &scores.error_examples[..] else {
                panic!("{:?}", scores.error_examples)
            };
            assert_eq!(example.error_type, error_type);
            assert_eq!(example.object.as_ref().map(|object| object.bbox.x0), object_left);
            assert_close(example.iou, iou);
            let detection = example.detection.as_ref();
            assert_eq!(
                detection.map(|(region, score)| (region.mask.is_some(), *score)),
                (error_type != ErrorType::Missed).then_some((has_masks, 0.8))
            );
        }
    }
}

#[test]
fn detection_in_crowd_is_counted_and_gains_only_by_becoming_true_positive() {
    let mut crowd = create_object(0, CAT, 25);
    crowd["iscrowd"] = json!(1);
    let evaluate = |objects: &[usize], detections: &[(f64, usize)]| {
        let objects = objects.iter().map(|&left| create_object(0, CAT, left));
        let dataset = create_dataset(1, objects.chain([crowd.clone()]).collect());
        let detections = detections.iter().map(|&(score, x)| create_detection(CAT, score, x));
        box_ap(&*dataset, &[detections.collect()], 100).unwrap()
    };
    let scores = evaluate(&[0], &[(0.9, 25), (0.5, 0)]);
    assert_single_error(&scores, ErrorType::Background, 0.0);
    assert_eq!((scores.error_examples.len(), scores.calibration.unwrap().ece), (0, 0.5));

    // Once fixed, it ranks above the false positive, so that the precision is 1 at every recall.
    let scores = evaluate(&[0, 20], &[(0.9, 25), (0.8, 0), (0.5, 80)]);
    let errors = scores.errors.unwrap();
    assert_eq!(
        (errors.localization.count, errors.background.count, errors.missed.count),
        (1, 1, 0)
    );
    assert_close(scores.ap50.unwrap(), HALF_RECALL_AP);
    assert_close(errors.localization.ap50_gain, 1.0 - HALF_RECALL_AP);
}

#[test]
fn difficult_object_is_neither_missed_nor_counted() {
    let tags = format!(
        "{}</object><object><name>cat</name><difficult>1</difficult>{}",
        create_bndbox([0.0, 0.0, 4.0, 4.0]),
        create_bndbox([10.0, 0.0, 20.0, 10.0])
    );
    let fixture = Fixture::new("a.png", &[("a.xml", &create_voc("a.png", &tags))]);
    let detections =
        vec![Found::boxed(CAT, 0.9, create_box(10)), Found::boxed(CAT, 0.5, [0.0, 0.0, 4.0, 4.0])];
    let scores = box_ap(&*fixture.open_dataset(Task::Boxes), &[detections], 100).unwrap();
    assert_single_error(&scores, ErrorType::Background, 0.0);
    assert_eq!(scores.by_object_count[0].max_objects, 1);
}

#[test]
fn examples_have_the_types_that_hotcoco_counts() {
    let mut rng = StdRng::seed_from_u64(0);
    let mut totals = [0; 6];
    for _ in 0..100 {
        let mut draw = || (rng.random_range(0..2), rng.random::<f64>(), rng.random_range(0..30));
        let objects = [draw(), draw(), draw()].map(|(class, _, x)| create_object(0, class, x));
        let detections = [draw(), draw(), draw(), draw()]
            .map(|(class, score, x)| create_detection(class, score, x));
        let dataset = create_dataset(1, objects.into());
        let scores = box_ap(&*dataset, &[detections.into()], 100).unwrap();
        let counted = scores.errors.unwrap().iter().filter(|(_, metrics)| metrics.count > 0);
        let counted: Vec<_> = counted.map(|(error_type, _)| error_type).collect();
        let shown = scores.error_examples.iter().map(|example| example.error_type);
        assert_eq!(Vec::from_iter(shown), counted);
        counted.iter().for_each(|&error_type| totals[error_type as usize] += 1);
    }
    assert!(totals.iter().all(|&total| total >= 3), "{totals:?}");
}

#[test]
fn examples_are_the_highest_scores_of_different_images() {
    let dataset = create_dataset(6, vec![create_object(0, CAT, 0)]);
    let create_pair =
        |score: f64| [score / 2.0, score].map(|score| create_detection(DOG, score, 80));
    let detections = [0.1, 0.9, 0.3, 0.4, 0.2, 0.35].map(|score| create_pair(score).into());
    let examples = box_ap(&*dataset, &detections, 100).unwrap().error_examples;
    let actual = examples
        .into_iter()
        .filter_map(|example| Some((example.image_index, example.detection?.1)));
    assert_eq!(Vec::from_iter(actual), [(1, 0.9), (3, 0.4), (5, 0.35), (2, 0.3)]);
}

#[test]
fn calibration_error_weights_each_bin_by_its_count() {
    let dataset = create_dataset(1, [0, 20].map(|left| create_object(0, CAT, left)).into());
    let calibrate = |detections: &[(f64, usize)]| {
        let detections = detections.iter().map(|&(score, x)| create_detection(CAT, score, x));
        let scores = box_ap(&*dataset, &[detections.collect()], 100).unwrap();
        assert!(scores.ap.is_some() && scores.errors.is_some());
        scores.calibration
    };
    // Three detections have a mean score of 0.95 and a precision of 1/3; one has 0.25 and 1.
    let calibration = calibrate(&[(1.0, 0), (0.94, 60), (0.91, 80), (0.25, 20)]).unwrap();
    assert_close(calibration.ece, 0.75 * (0.95 - 1.0 / 3.0) + 0.25 * (1.0 - 0.25));
    let bins = calibration.bins.iter().map(|bin| (bin.min_score, bin.count, bin.precision));
    assert_eq!(Vec::from_iter(bins), [(0.2, 1, 1.0), (0.9, 3, 1.0 / 3.0)]);
    assert_eq!((calibrate(&[]), calibrate(&[(0.5, 0), (7.0, 20)])), (None, None));
}

#[test]
fn ap_by_object_count_averages_the_classes_of_each_group() {
    let objects = [(0, CAT, 0), (1, CAT, 0), (2, CAT, 0), (2, CAT, 20), (2, DOG, 40)];
    let dataset =
        create_dataset(4, objects.map(|(id, class, x)| create_object(id, class, x)).into());
    // The IoU of 9/11 passes 7 of 10 thresholds. The last image has no objects, and is in no group.
    let detections = [
        vec![create_detection(CAT, 0.8, 0), create_detection(DOG, 0.9, 80)],
        vec![],
        [(CAT, 0), (CAT, 20), (DOG, 41)].map(|(class, x)| create_detection(class, 0.5, x)).into(),
        vec![create_detection(CAT, 0.9, 0)],
    ];
    for max_detections in [100, 200] {
        let groups = box_ap(&*dataset, &detections, max_detections).unwrap().by_object_count;
        let ranges =
            groups.iter().map(|group| (group.min_objects, group.max_objects, group.image_count));
        assert_eq!(Vec::from_iter(ranges), [(1, 1, 2), (3, 4, 1)]);
        for (group, [ap, ap50]) in groups.iter().zip([[HALF_RECALL_AP; 2], [0.85, 1.0]]) {
            assert_close(group.ap.unwrap(), ap);
            assert_close(group.ap50.unwrap(), ap50);
        }
    }
}

#[test]
fn split_without_objects_has_only_background_errors() {
    let dataset = create_dataset(1, Vec::new());
    let scores = box_ap(&*dataset, &[vec![create_detection(CAT, 0.5, 0)]], 100).unwrap();
    assert_single_error(&scores, ErrorType::Background, 0.0);
    assert_eq!((scores.ap, scores.by_object_count.len()), (None, 0));
    assert_eq!(box_ap(&*dataset, &[vec![]], 100).unwrap().errors, Some(Default::default()));
}

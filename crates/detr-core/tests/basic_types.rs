//! Boxes, masks, messages and the registry.

use detr_core::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

fn arbitrary_box() -> impl Strategy<Value = Centered> {
    [0.0f32..1.0, 0.0f32..1.0, 0.01f32..1.0, 0.01f32..1.0].prop_map(Centered::from)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn box_conversions_round_trip(centered in arbitrary_box()) {
        let through_coco = Corners::from_xywh(Corners::from(centered).to_xywh());
        prop_assert!(Centered::from(through_coco).l1_distance(&centered) < 1e-6);
    }

    #[test]
    fn giou_is_symmetric_and_at_most_iou(a in arbitrary_box(), b in arbitrary_box()) {
        let (a, b) = (Corners::from(a), Corners::from(b));
        prop_assert!((a.giou(&b) - b.giou(&a)).abs() < 1e-6);
        prop_assert!(-1.0 <= a.giou(&b) && a.giou(&b) <= a.iou(&b) + 1e-6);
    }

    #[test]
    fn run_lengths_round_trip(width in 1usize..8, height in 1usize..8, bits: u64) {
        let mask = Mask::from_fn(Size::new(width, height), |x, y| bits >> (y * 8 + x) & 1 == 1);
        let rle = Rle::from_fn(mask.size, |x, y| mask.is_foreground(x, y));
        prop_assert_eq!(rle.area(), mask.pixels.iter().filter(|&&pixel| pixel == 1).count());
        prop_assert_eq!(rle.to_mask(), mask);
    }
}

#[test]
fn giou_of_disjoint_boxes_is_negative() {
    let unit = Corners::from_xywh([0.0, 0.0, 1.0, 1.0]);
    assert_eq!(unit.giou(&unit.translate(3.0, 0.0)), -0.5);
}

#[test]
fn truncated_list_counts_omitted_items() {
    assert_eq!(
        [format_truncated_list(1..=2, 2), format_truncated_list(1..=5, 2)],
        ["1, 2", "1, 2 and 3 more"]
    );
}

#[test]
fn table_error_names_nested_key() {
    type Nested = BTreeMap<String, BTreeMap<String, usize>>;
    let error = deserialize_table::<Nested>("encoder.layers = -1".parse().unwrap()).unwrap_err();
    assert!(error.to_string().starts_with("`encoder.layers`: invalid value"), "{error}");
}

#[test]
fn registry_fills_defaults_and_lists_valid_names() {
    #[derive(Debug, Default, Serialize, Deserialize)]
    #[serde(default)]
    struct DeepConfig {
        layers: usize,
    }
    let mut registry = Registry::<dyn std::fmt::Debug>::new("encoder");
    registry.register::<DeepConfig>("deep", |config| Box::new(config));

    let mut part = Part::new("deep");
    registry.fill_defaults(&mut part).unwrap();
    assert_eq!(part, Part::new("deep").with("layers", 0));

    let get_error_message = |part| registry.parse_config(&part).unwrap_err().to_string();
    assert!(get_error_message(Part::new("wide")).ends_with("expected one of: deep"));
    assert!(get_error_message(Part::new("deep").with("layer", 1)).ends_with("[layers]"));
    assert!(get_error_message(Part::new("deep").with("layers", -1)).contains("`layers`"));
}

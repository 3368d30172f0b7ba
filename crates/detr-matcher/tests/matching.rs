//! The matcher against brute force and against the paper's cost formula.

use detr_core::{Centered, Corners, Scoring, Target};
use detr_matcher::{Error, Hungarian, Matcher, Predictions, assign};
use ndarray::{Array2, ArrayView2, array};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Returns the minimum total cost of the rows from `row` on. `used_columns` is a bit set.
fn find_min_cost(costs: ArrayView2<f32>, row: usize, used_columns: u32) -> f64 {
    if row == costs.nrows() {
        return 0.0;
    }
    let free_columns = (0..costs.ncols()).filter(|column| used_columns >> column & 1 == 0);
    free_columns
        .map(|column| {
            f64::from(costs[[row, column]])
                + find_min_cost(costs, row + 1, used_columns | 1 << column)
        })
        .fold(f64::INFINITY, f64::min)
}

fn arbitrary_matrix(cost: BoxedStrategy<f32>) -> impl Strategy<Value = Array2<f32>> {
    (0..7usize, 0..7usize).prop_flat_map(move |shape| {
        vec(cost.clone(), shape.0 * shape.1)
            .prop_map(move |costs| Array2::from_shape_vec(shape, costs).unwrap())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn assignment_equals_brute_force(costs in prop_oneof![
        arbitrary_matrix((-10f32..10.0).boxed()),
        arbitrary_matrix((0..3u8).prop_map(f32::from).boxed()),
        arbitrary_matrix((-1e30f32..1e30).boxed()),
        arbitrary_matrix((-1e-30f32..1e-30).boxed()),
    ]) {
        let pairs = assign(costs.view()).unwrap();
        prop_assert_eq!(pairs.len(), costs.nrows().min(costs.ncols()));
        for (index, a) in pairs.iter().enumerate() {
            prop_assert!(pairs[..index].iter().all(|b| b.query != a.query && b.object < a.object));
        }
        let total: f64 = pairs.iter().map(|pair| f64::from(costs[[pair.object, pair.query]])).sum();
        let wide_costs = if costs.nrows() > costs.ncols() { costs.t() } else { costs.view() };
        let max_magnitude = costs.fold(0f32, |max, cost| max.max(cost.abs()));
        prop_assert!((total - find_min_cost(wide_costs, 0, 0)).abs() <= 1e-12 * f64::from(max_magnitude));
    }

    #[test]
    fn costs_match_formula(logits in vec(-40f32..40.0, 3 * 19), boxes in vec(0.05f32..1.0, 16), class in 0..18usize) {
        let logits = Array2::from_shape_vec((3, 19), logits).unwrap();
        let ([target_box, predicted_boxes @ ..], _) = boxes.as_chunks::<4>() else { unreachable!() };
        let (target_box, boxes) = (Centered::from(*target_box), Array2::from(predicted_boxes.to_vec()));
        let predictions = Predictions { logits: logits.view(), boxes: boxes.view(), scoring: Scoring::Softmax };
        let costs = Hungarian::default().compute_costs(&predictions, &Target::new(vec![class], vec![target_box])).unwrap();
        for (query, &predicted_box) in predicted_boxes.iter().enumerate() {
            let probability = Scoring::Softmax.compute_probabilities(&logits.row(query).to_vec())[class];
            let predicted_box = Centered::from(predicted_box);
            let expected = -probability + 5.0 * predicted_box.l1_distance(&target_box) - 2.0 * Corners::from(predicted_box).giou(&target_box.into());
            prop_assert!((costs[[0, query]] - expected).abs() < 5e-6);
        }
    }
}

#[test]
fn non_finite_cost_and_unknown_class_are_errors() {
    for non_finite in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let result = assign(array![[0.0, 1.0], [non_finite, 2.0]].view());
        assert!(matches!(result, Err(Error::NotFinite { object: 1, query: 0 })));
    }
    let (logits, boxes) = (array![[0.0, f32::NAN]], array![[0.5, 0.5, 0.1, 0.1]]);
    let predictions =
        Predictions { logits: logits.view(), boxes: boxes.view(), scoring: Scoring::Softmax };
    let assign_class = |class| {
        Hungarian::default().assign(&predictions, &Target::new(vec![class], vec![[0.5; 4].into()]))
    };
    assert!(matches!(assign_class(0), Err(Error::NotFinite { .. })));
    assert!(matches!(assign_class(1), Err(Error::Mismatch(_))));
}

#[test]
fn sigmoid_scoring_matches_query_with_highest_logit() {
    let (logits, boxes) = (array![[-1.0], [2.0], [0.0]], Array2::from_elem((3, 4), 0.5));
    let predictions =
        Predictions { logits: logits.view(), boxes: boxes.view(), scoring: Scoring::Sigmoid };
    let pairs =
        Hungarian::default().assign(&predictions, &Target::new(vec![0], vec![[0.5; 4].into()]));
    assert_eq!(pairs.unwrap()[0].query, 1);
}

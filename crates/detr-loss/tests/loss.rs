//! Properties of the set loss.

use candle_core::{DType, Device, Tensor, Var};
use detr_core::{Centered, Corners, Pair, Scoring, Seed, Target};
use detr_loss::Criterion;
use detr_nn::PredictionSet;
use detr_nn::check::{compute_relative_error, sample_normal};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const QUERY_COUNT: usize = 6;

fn generate_predictions(seed: u64, scoring: Scoring) -> PredictionSet {
    let generate_tensor = |width, index| {
        sample_normal(&[1, QUERY_COUNT, width], Seed(seed).fold_in(index))
            .unwrap()
            .to_dtype(DType::F64)
            .unwrap()
    };
    let boxes = generate_tensor(4, 1).tanh().unwrap().affine(0.4, 0.5).unwrap();
    PredictionSet::new(generate_tensor(4, 0), boxes, generate_tensor(1, 2), scoring)
}

fn arbitrary_objects() -> impl Strategy<Value = Vec<(usize, Centered)>> {
    proptest::collection::vec(
        (0..3usize, prop::array::uniform4(0.1f32..0.9).prop_map(Centered::from)),
        0..9,
    )
}

fn compute_total_loss(set: &PredictionSet, objects: &[(usize, Centered)]) -> Tensor {
    let (classes, boxes) = objects.iter().copied().unzip();
    let loss = Criterion::paper().loss(
        std::slice::from_ref(set),
        &[Target::new(classes, boxes)],
        objects.len() as f64,
        None,
    );
    loss.unwrap().total
}

/// A plug-in term, written in stock candle ops.
struct SquaredBoxError;

impl detr_loss::LossTerm for SquaredBoxError {
    fn loss(&self, matched: &detr_loss::Matched) -> candle_core::Result<Option<Tensor>> {
        matched.average_over_objects(&(&matched.boxes - &matched.target_boxes)?.sqr()?).map(Some)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() })]

    #[test]
    fn loss_is_invariant_to_order_of_targets_and_queries(
        seed: u64,
        scoring in prop_oneof![Just(Scoring::Softmax), Just(Scoring::Sigmoid)],
        (objects, shuffled) in arbitrary_objects().prop_flat_map(|objects| (Just(objects.clone()), Just(objects).prop_shuffle())),
        order in Just((0..QUERY_COUNT as u32).collect::<Vec<_>>()).prop_shuffle(),
    ) {
        let set = generate_predictions(seed, scoring);
        let reorder = |values: &Tensor| values.index_select(&Tensor::new(&order[..], &Device::Cpu).unwrap(), 1).unwrap();
        let reordered = PredictionSet { logits: reorder(&set.logits), boxes: reorder(&set.boxes), ..set.clone() };
        prop_assert!(compute_relative_error(&compute_total_loss(&reordered, &shuffled), &compute_total_loss(&set, &objects)).unwrap() < 1e-6);
    }

    #[test]
    fn host_terms_match_autograd(
        seed: u64,
        scoring in prop_oneof![Just(Scoring::Softmax), Just(Scoring::Sigmoid)],
        iou_aware: bool,
        ia_bce: bool,
        objects in arbitrary_objects(),
    ) {
        let ia_bce = ia_bce && iou_aware && scoring == Scoring::Sigmoid;
        let criterion = Criterion::new(Box::new(detr_matcher::Hungarian::default()), true)
            .with_term("class", 1.5, Box::new(detr_loss::Class { iou_aware, ia_bce, ..Default::default() }))
            .with_term("l1", 5.0, Box::new(detr_loss::L1 {}))
            .with_term("giou", 2.0, Box::new(detr_loss::Giou {}))
            .with_term("plug-in", 0.5, Box::new(SquaredBoxError));
        // f64 predictions use tensor ops and autograd, and f32 predictions use the host terms.
        let compute_terms_and_gradients = |dtype| {
            let set = generate_predictions(seed, scoring);
            let [logits, boxes] = [&set.logits, &set.boxes].map(|values| {
                let batch = Tensor::cat(&[values, &(values * 0.9).unwrap()], 0).unwrap();
                Var::from_tensor(&batch.to_dtype(dtype).unwrap()).unwrap().into_inner()
            });
            let targets = [&objects[..], &objects[..objects.len() / 2]].map(|objects| {
                let (classes, boxes) = objects.iter().copied().unzip();
                Target::new(classes, boxes)
            });
            let set = PredictionSet { logits: logits.clone(), boxes: boxes.clone(), ..set };
            let loss = criterion.loss(&[set.clone(), set], &targets, 3.0, None).unwrap();
            let gradients = detr_nn::backward(&(&loss.total * 0.5).unwrap()).unwrap();
            let terms = loss.sets[1].terms.iter().map(|(_, value)| value.clone());
            let gradients = [logits, boxes].map(|input| gradients.get(&input).unwrap().clone());
            terms.chain(gradients).chain([loss.total.clone()]).collect::<Vec<_>>()
        };
        let (actual, expected) = (compute_terms_and_gradients(DType::F32), compute_terms_and_gradients(DType::F64));
        prop_assert_eq!((actual.len(), expected.len()), (7, 7));
        for (actual, expected) in actual.iter().zip(&expected) {
            prop_assert!(compute_relative_error(actual, expected).unwrap() < 1e-5, "{actual}, expected {expected}");
        }
    }

    #[test]
    fn gradients_equal_finite_differences(seed: u64, objects in arbitrary_objects()) {
        let (set, direction) = (generate_predictions(seed, Scoring::Softmax), generate_predictions(!seed, Scoring::Softmax).logits);
        let step = Var::new(0f64, &Device::Cpu).unwrap();
        let compute_loss_at = |step: &Tensor| {
            let perturb = |values: &Tensor| (values + direction.broadcast_mul(step).unwrap()).unwrap();
            compute_total_loss(&PredictionSet { logits: perturb(&set.logits), boxes: perturb(&set.boxes), ..set.clone() }, &objects)
        };
        let [loss_plus, loss_minus] = [1e-8, -1e-8].map(|step| compute_loss_at(&Tensor::new(step, &Device::Cpu).unwrap()).to_scalar::<f64>().unwrap());
        let gradient = compute_loss_at(&step).backward().unwrap().get(&step).unwrap().to_scalar::<f64>().unwrap();
        prop_assert!((gradient - (loss_plus - loss_minus) / 2e-8).abs() < 1e-4);
    }
}

#[test]
fn loss_of_fixed_assignment_matches_formula() {
    let mut set = generate_predictions(3, Scoring::Softmax);
    set.assignment = Some(vec![vec![Pair { query: 4, object: 0 }]]);
    let (host, target_box) = (set.to_host().unwrap(), Centered::from([0.4, 0.5, 0.3, 0.2]));
    let compute_cross_entropy = |(query, logits): (usize, &[f32])| {
        let probabilities = Scoring::Softmax.compute_probabilities(logits);
        if query == 4 {
            -probabilities[2].ln()
        } else {
            -0.1 * (1.0 - probabilities.iter().sum::<f32>()).ln()
        }
    };
    let class_loss =
        host.logits(0).chunks(4).enumerate().map(compute_cross_entropy).sum::<f32>() / 1.5;
    let predicted_box = Centered::from(host.boxes(0)[4]);
    let expected = class_loss
        + 5.0 * predicted_box.l1_distance(&target_box)
        + 2.0 * (1.0 - Corners::from(predicted_box).giou(&target_box.into()));
    assert!(
        (compute_total_loss(&set, &[(2, target_box)]).to_scalar::<f64>().unwrap()
            - f64::from(expected))
        .abs()
            < 1e-5
    );
}

#[test]
fn box_gradient_is_zero_for_batch_without_objects() {
    let set = generate_predictions(0, Scoring::Softmax);
    let boxes = Var::from_tensor(&set.boxes).unwrap().into_inner();
    let gradients =
        compute_total_loss(&PredictionSet { boxes: boxes.clone(), ..set }, &[]).backward().unwrap();
    assert_eq!(
        gradients
            .get(&boxes)
            .unwrap()
            .abs()
            .unwrap()
            .sum_all()
            .unwrap()
            .to_scalar::<f64>()
            .unwrap(),
        0.0
    );
}

#[test]
fn iou_aware_gradient_is_zero_where_probability_equals_iou() {
    let target = [Target::new(vec![0], vec![[0.5, 0.5, 0.2, 0.4].into()])];
    let boxes = Tensor::new(&[[[0.5f32, 0.5, 0.2, 0.1]]], &Device::Cpu).unwrap();
    let class = Box::new(detr_loss::Class { iou_aware: true, ..Default::default() });
    let criterion = Criterion::new(Box::new(detr_matcher::Hungarian::default()), true)
        .with_term("class", 1.0, class);
    for (scoring, logit_count) in [(Scoring::Sigmoid, 1), (Scoring::Softmax, 2)] {
        let compute_gradient = |probability: f32| {
            let logits = [(probability / (1.0 - probability)).ln(), 0.0];
            let logits = Var::from_slice(&logits[..logit_count], (1, 1, logit_count), &Device::Cpu)
                .unwrap()
                .into_inner();
            let set = PredictionSet::new(logits.clone(), boxes.clone(), boxes.clone(), scoring);
            let gradients =
                criterion.loss(&[set], &target, 1.0, None).unwrap().total.backward().unwrap();
            gradients.get(&logits).unwrap().to_vec3::<f32>().unwrap()[0][0][0]
        };
        assert!(
            compute_gradient(0.2) < 0.0
                && compute_gradient(0.25).abs() < 1e-6
                && compute_gradient(0.3) > 0.0,
            "{scoring:?}"
        );
    }
}

#[test]
fn only_enabled_box_terms_train_boxes() {
    for (terms, expected) in [
        ("class.weight = 1\nfocal.weight = 1\ndice.weight = 1\nl1.weight = 0", false),
        ("l1.weight = 5", true),
        ("giou.weight = 2", true),
    ] {
        let config: detr_loss::LossConfig = toml::from_str(terms).unwrap();
        assert_eq!(config.trains_boxes(&detr_loss::registry()).unwrap(), expected, "{terms}");
    }
}

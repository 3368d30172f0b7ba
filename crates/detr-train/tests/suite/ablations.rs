//! The effect of each ablation on the model.

use candle_core::{Device, Tensor};
use detr_core::{Category, Pair, Scoring, Seed, Size, Target};
use detr_nn::check::{compute_relative_error, sample_normal};
use detr_nn::{AttentionSite, FeatureMap, Padding, Pass, PredictionSet};
use detr_train::{Batch, Lab, Learner};

/// The maximum relative error that is attributed to rounding.
const MAX_ROUNDING_ERROR: f64 = 1e-5;
/// The minimum relative error that counts as a change.
const MIN_CHANGE: f64 = 1e-3;

fn create_learner(ablations: &[&str], settings: &[&str]) -> Learner {
    let lab = Lab::default();
    let classes = [1, 2, 3].map(|id| Category::thing(id, id.to_string()));
    Learner::from_scratch(
        &lab,
        &lab.recipe("shapes", ablations, settings).unwrap(),
        &classes,
        &Device::Cpu,
    )
    .unwrap()
}

/// Reshapes `[12, 64]` tokens to a 4x3 feature map.
fn to_feature_map(tokens: &Tensor) -> FeatureMap {
    let padding = Padding { full: Size::new(4, 3), valid: vec![Size::new(4, 3)] };
    FeatureMap { values: tokens.reshape((1, 3, 4, 64)).unwrap(), padding }
}

fn generate_tokens() -> Tensor {
    sample_normal(&[12, 64], Seed(0)).unwrap()
}

fn shuffle_tokens(tokens: &Tensor) -> Tensor {
    tokens
        .index_select(
            &Tensor::new(&[5u32, 0, 11, 3, 8, 1, 10, 2, 7, 4, 9, 6], &Device::Cpu).unwrap(),
            0,
        )
        .unwrap()
}

fn encode(learner: &Learner, tokens: &Tensor, pass: &mut Pass) -> Tensor {
    let positions = learner.model.position.encode(&to_feature_map(tokens).padding).unwrap();
    learner
        .model
        .encoder
        .forward(&to_feature_map(tokens), positions.as_ref(), pass)
        .unwrap()
        .values
        .reshape((12, 64))
        .unwrap()
}

fn decode(learner: &Learner, memory: &Tensor) -> Tensor {
    let positions = learner.model.position.encode(&to_feature_map(memory).padding).unwrap();
    learner
        .model
        .decoder
        .forward(&to_feature_map(memory), positions.as_ref(), &mut Pass::inference())
        .unwrap()
        .pop()
        .unwrap()
        .logits
}

fn compute_memory(learner: &Learner, tokens: &Tensor) -> Tensor {
    encode(learner, tokens, &mut Pass::inference())
}

fn compute_error(a: &Tensor, b: &Tensor) -> f64 {
    compute_relative_error(a, b).unwrap()
}

/// Returns whether the encoder and the decoder are sensitive to the order of the tokens.
fn measure_position_sensitivity(learner: &Learner) -> [bool; 2] {
    let encoder_error = compute_error(
        &compute_memory(learner, &shuffle_tokens(&generate_tokens())),
        &shuffle_tokens(&compute_memory(learner, &generate_tokens())),
    );
    [
        encoder_error,
        compute_error(
            &decode(learner, &shuffle_tokens(&generate_tokens())),
            &decode(learner, &generate_tokens()),
        ),
    ]
    .map(|error| {
        assert!(
            !(MAX_ROUNDING_ERROR..MIN_CHANGE).contains(&error),
            "{error} is above the rounding error but below the minimum change"
        );
        error > MAX_ROUNDING_ERROR
    })
}

fn load_batch() -> Batch {
    let lab = Lab::default();
    let recipe = lab.recipe("shapes", &[], &[]).unwrap();
    Batch::load(
        &*lab.open_data(&recipe).unwrap().training().unwrap().dataset,
        &[0, 1],
        &recipe,
        0,
        &Device::Cpu,
    )
    .unwrap()
}

#[test]
fn no_encoder_passes_features_to_decoder() {
    assert_eq!(
        compute_error(
            &compute_memory(&create_learner(&["no-encoder"], &[]), &generate_tokens()),
            &generate_tokens()
        ),
        0.0
    );
    assert!(
        compute_error(
            &compute_memory(&create_learner(&["baseline"], &[]), &generate_tokens()),
            &generate_tokens()
        ) > MIN_CHANGE
    );
}

#[test]
fn encoder_depth_ablations_run_expected_layer_count() {
    for (name, layer_count) in [("encoder-3", 3), ("encoder-12", 12)] {
        let sites: Vec<_> = (0..13).map(AttentionSite::Encoder).collect();
        let mut pass = Pass::inference().with_attention_recording(&sites);
        encode(&create_learner(&[name], &[]), &generate_tokens(), &mut pass);
        assert_eq!(
            sites.iter().filter(|&&site| pass.get_attention_weights(site).is_some()).count(),
            layer_count
        );
    }
}

#[test]
fn layer_without_ffn_and_attention_only_normalises() {
    let is_only_normalised = |ablation| {
        let learner = create_learner(&[ablation], &[]);
        for (_, weight) in
            learner.params.values().iter().filter(|(name, _)| name.contains("out_proj"))
        {
            weight.slice_set(&weight.zeros_like().unwrap(), 0, 0).unwrap();
        }
        let ones = Tensor::ones(64, candle_core::DType::F32, &Device::Cpu).unwrap();
        let normalised =
            detr_nn::ops::layer_norm(&generate_tokens(), &ones, &ones.zeros_like().unwrap())
                .unwrap();
        compute_error(&compute_memory(&learner, &generate_tokens()), &normalised)
            < MAX_ROUNDING_ERROR
    };
    assert_eq!(["no-ffn", "baseline"].map(is_only_normalised), [true, false]);
}

#[test]
fn position_ablations_affect_expected_stacks() {
    assert_eq!(measure_position_sensitivity(&create_learner(&["baseline"], &[])), [true, true]);
    assert_eq!(measure_position_sensitivity(&create_learner(&["learned-pos"], &[])), [true, true]);
    assert_eq!(
        measure_position_sensitivity(&create_learner(&["no-encoder-pos"], &[])),
        [false, true]
    );
    assert_eq!(
        measure_position_sensitivity(&create_learner(&["pos-at-input"], &[])),
        [true, false]
    );
    assert_eq!(
        measure_position_sensitivity(&create_learner(&["no-spatial-pos"], &[])),
        [false, false]
    );
}

#[test]
fn no_spatial_pos_is_invariant_to_token_order() {
    let learner = create_learner(&["no-spatial-pos"], &[]);
    let [expected, actual] = [generate_tokens(), shuffle_tokens(&generate_tokens())]
        .map(|tokens| decode(&learner, &compute_memory(&learner, &tokens)));
    assert!(compute_error(&actual, &expected) < MAX_ROUNDING_ERROR);
}

#[test]
fn only_pos_at_input_affects_attention_values() {
    // If all tokens are equal, so are all values, and the output is independent of the attention weights.
    let uniform = generate_tokens().narrow(0, 0, 1).unwrap().repeat((12, 1)).unwrap();
    let has_distinct_rows = |ablation| {
        let learner = create_learner(&[ablation], &[]);
        let (tokens, logits) =
            (compute_memory(&learner, &uniform), decode(&learner, &uniform).get(0).unwrap());
        [tokens, logits]
            .map(|rows| compute_error(&rows.get(0).unwrap(), &rows.get(7).unwrap()) > MIN_CHANGE)
    };
    assert_eq!(["baseline", "pos-at-input"].map(has_distinct_rows), [[false, false], [true, true]]);
}

#[test]
fn training_updates_learned_positions() {
    let mut learner = create_learner(&["learned-pos"], &[]);
    let encode = |learner: &Learner| {
        learner.model.position.encode(&to_feature_map(&generate_tokens()).padding).unwrap().unwrap()
    };
    let before = encode(&learner);
    learner.step(&[load_batch()], 1.0).unwrap();
    assert!(compute_error(&encode(&learner), &before) > 1e-4);
}

#[test]
fn box_ablations_remove_term_from_matcher_and_loss() {
    // Query 0 is close in L1 but does not overlap the targets. Query 1 covers them but is too large.
    let boxes =
        Tensor::new(&[[[0.53f32, 0.5, 0.02, 0.02], [0.5, 0.5, 0.02, 0.2]]], &Device::Cpu).unwrap();
    let logits = Tensor::zeros((1, 2, 2), candle_core::DType::F32, &Device::Cpu).unwrap();
    let sets = [PredictionSet::new(logits.clone(), boxes, logits, Scoring::Softmax)];
    let get_query_and_terms = |ablation, target_box: [f32; 4]| {
        let lab = Lab::default();
        let recipe = lab.recipe("shapes", &[ablation], &[]).unwrap();
        let criterion = recipe
            .loss
            .build(lab.matchers.parse_config(&recipe.matcher).unwrap(), &lab.loss_terms)
            .unwrap();
        let set = criterion
            .loss(&sets, &[Target::new(vec![0], vec![target_box.into()])], 1.0, None)
            .unwrap()
            .sets
            .remove(0);
        let [Pair { query, .. }] = set.assignment[0][..] else {
            panic!("expected one matched pair")
        };
        (query, set.terms.into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" "))
    };
    let (square_box, tall_box) = ([0.5, 0.5, 0.02, 0.02], [0.5, 0.5, 0.02, 0.05]);
    assert_eq!(get_query_and_terms("baseline", square_box), (0, "class giou l1".into()));
    assert_eq!(get_query_and_terms("no-l1", square_box), (1, "class giou".into()));
    assert_eq!(get_query_and_terms("baseline", tall_box), (1, "class giou l1".into()));
    assert_eq!(get_query_and_terms("no-giou", tall_box), (0, "class l1".into()));
}

#[test]
fn no_aux_loss_uses_only_last_layer() {
    let is_last_layer_only = |ablation| {
        let step = create_learner(&[ablation], &[]).step(&[load_batch()], 1.0).unwrap();
        (step.loss - (step.terms["class"] + 5.0 * step.terms["l1"] + 2.0 * step.terms["giou"]))
            .abs()
            < 1e-4
    };
    assert_eq!(["no-aux-loss", "baseline"].map(is_last_layer_only), [true, false]);
}

#[test]
fn padding_does_not_change_predictions() {
    for norm in ["model.transformer.norm=post", "model.transformer.norm=pre"] {
        let model = create_learner(&[], &[norm]).model;
        let predict = |features: FeatureMap| {
            let (positions, pass) =
                (model.position.encode(&features.padding).unwrap(), &mut Pass::inference());
            let memory = model.encoder.forward(&features, positions.as_ref(), pass).unwrap();
            model.decoder.forward(&memory, positions.as_ref(), pass).unwrap().pop().unwrap().logits
        };
        let FeatureMap { values, padding } = to_feature_map(&generate_tokens());
        let values = values.pad_with_same(1, 0, 2).unwrap().pad_with_zeros(2, 0, 1).unwrap();
        let padded = FeatureMap { values, padding: Padding { full: Size::new(5, 5), ..padding } };
        assert!(
            compute_error(&predict(padded), &predict(to_feature_map(&generate_tokens())))
                < MAX_ROUNDING_ERROR
        );
    }
}

#[test]
fn accumulating_duplicate_batch_equals_single_batch() {
    let [once, twice] = [vec![load_batch()], vec![load_batch(), load_batch()]]
        .map(|batches| create_learner(&[], &[]).step(&batches, 1.0).unwrap());
    assert_eq!((once.loss, once.gradient_norm), (twice.loss, twice.gradient_norm));
}

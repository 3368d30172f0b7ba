//! Zero ablation, against models whose corresponding weights are zero.

use crate::sandbox::Sandbox;
use candle_core::{Device, Tensor};
use detr::{Blueprint, Parts, Prediction, Predictor, RgbImage, Weights, ZeroAblation};
use detr_core::{Category, Part, Seed};
use detr_data::{Resize, Task};
use detr_nn::check::sample_normal;
use detr_nn::{AttentionSite, Params, Pass};
use detr_transformer::{Attention, AttentionConfig, AttentionContext, Dimensions, NormPlacement};

const HEAD_COUNT: usize = 2;
const HEAD_WIDTH: usize = 8;

/// A plug-in attention without heads: a linear layer on the queries.
#[derive(serde::Serialize, serde::Deserialize)]
struct LinearAttentionConfig {}

struct LinearAttention(detr_nn::Linear);

impl AttentionConfig for LinearAttentionConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        _: usize,
        vb: candle_nn::VarBuilder,
    ) -> candle_core::Result<Box<dyn Attention>> {
        let linear = detr_nn::Linear::new(dimensions.width, dimensions.width, vb.pp("out_proj"))?;
        Ok(Box::new(LinearAttention(linear)))
    }
}

impl Attention for LinearAttention {
    fn forward(
        &self,
        inputs: [&Tensor; 3],
        _: &AttentionContext,
        _: &mut Pass,
    ) -> candle_core::Result<Tensor> {
        self.0.forward(inputs[0])
    }
}

fn create_parts() -> Parts {
    let mut parts = Parts::default();
    parts.attentions.register::<LinearAttentionConfig>("linear", |config| Box::new(config));
    parts
}

/// Returns a model of 2 + 2 layers, changed by `edit`, with random weights and biases.
pub fn create_weights(edit: impl FnOnce(&mut Blueprint)) -> Weights {
    let categories = vec![Category::thing(1, "red"), Category::thing(2, "blue")];
    let resize = Resize { short_side: 32, long_side: 64 };
    let mut blueprint = Blueprint { categories, resize, ..Blueprint::coco() };
    let (model, width) = (&mut blueprint.model, HEAD_COUNT * HEAD_WIDTH);
    model.transformer =
        Dimensions { width, heads: HEAD_COUNT, feed_forward: 24, ..Default::default() };
    model.backbone = Part::new("small").with("stages", vec![vec![8], vec![8], vec![8]]);
    model.encoder = Part::new("transformer").with("layers", 2);
    model.decoder = Part::new("transformer").with("layers", 2).with("queries", 5);
    edit(&mut blueprint);
    blueprint.model.fill_defaults(&create_parts()).unwrap();
    let params = Params::new(Seed(0), &Device::Cpu);
    blueprint.build(&create_parts(), params.builder()).unwrap();
    let mut tensors = params.values();
    for (name, tensor) in &mut tensors {
        let noise = sample_normal(tensor.dims(), Seed(1).named(name)).unwrap();
        *tensor = (&*tensor + (noise * 0.1).unwrap()).unwrap();
    }
    Weights { blueprint, tensors }
}

pub fn create_predictor(weights: &Weights) -> Predictor {
    let mut predictor = Predictor::new(weights.clone(), &create_parts(), &Device::Cpu).unwrap();
    (predictor.threshold, predictor.panoptic_threshold) = (0.0, 0.0);
    predictor
}

pub fn create_image() -> RgbImage {
    RgbImage::from_fn(48, 32, |x, y| [x * 5, y * 7, x * y].map(|value| value as u8).into())
}

/// Returns `weights` with zeros in the last linear layer of each of `sites`, which have no wildcards:
/// in its weight and bias for a branch, and in the head's columns of its weight for a head.
fn zero_weights(weights: &Weights, sites: &[&str]) -> Weights {
    let mut weights = weights.clone();
    for site in sites {
        let components = Vec::from_iter(site.split('.'));
        let module = match components[2] {
            "attention" | "self_attention" => "self_attn.out_proj",
            "cross_attention" => "cross_attn.out_proj",
            _ => "ffn.fc2",
        };
        let prefix = format!("{}.layers.{}.{module}", components[0], components[1]);
        let head = components.get(4).map(|head| head.parse::<usize>().unwrap());
        for name in if head.is_some() { &["weight"][..] } else { &["weight", "bias"] } {
            let tensor = weights.tensors.get_mut(&format!("{prefix}.{name}")).unwrap();
            let column_count = *tensor.dims().last().unwrap();
            let mask = (0..column_count)
                .map(|column| f32::from(head.is_some_and(|head| column / HEAD_WIDTH != head)));
            *tensor =
                tensor.broadcast_mul(&Tensor::from_iter(mask, &Device::Cpu).unwrap()).unwrap();
        }
    }
    weights
}

/// Asserts for each site that ablation, alone and in a sweep, equals zeroed weights. Returns the sites.
fn assert_every_site_matches_zeroed_weights(weights: &Weights) -> Vec<String> {
    let (mut predictor, image) = (create_predictor(weights), create_image());
    let (sites, intact) =
        (predictor.list_ablation_sites().unwrap(), predictor.predict(&image).unwrap());
    let names = Vec::from_iter(sites.iter().map(ToString::to_string));
    // In reverse, the encoder's ablations follow the pass whose memory is shared; in order, they precede it.
    let sweep_names = Vec::from_iter(names.iter().chain(names.iter().rev()));
    let ablations = sweep_names.iter().map(|name| ZeroAblation::parse(&[name], &sites).unwrap());
    let sweep = predictor.sweep_zero_ablations(&image, &Vec::from_iter(ablations)).unwrap();
    for (index, name) in names.iter().enumerate() {
        let expected: Prediction =
            create_predictor(&zero_weights(weights, &[name])).predict(&image).unwrap();
        predictor.set_zero_ablation(&[name]).unwrap();
        assert_ne!(expected, intact, "{name}");
        assert_eq!(predictor.predict(&image).unwrap(), expected, "{name}");
        assert_eq!([&sweep[index], &sweep[sweep.len() - 1 - index]], [&expected; 2], "{name}");
    }
    predictor.set_zero_ablation(&[]).unwrap();
    assert_eq!(predictor.predict(&image).unwrap(), intact);
    names
}

#[test]
fn every_site_matches_zeroed_weights_in_each_decoder_and_norm_placement() {
    for placement in [NormPlacement::Post, NormPlacement::Pre] {
        for decoder_keys in [&[][..], &["conditional"], &["conditional", "anchors", "proposals"]] {
            let weights = create_weights(|Blueprint { model, .. }| {
                model.transformer.norm = placement;
                model
                    .decoder
                    .settings
                    .extend(decoder_keys.iter().map(|&key| (key.into(), true.into())));
            });
            assert_eq!(
                assert_every_site_matches_zeroed_weights(&weights).len(),
                10 + 6 * HEAD_COUNT
            );
        }
    }
}

#[test]
fn every_site_matches_zeroed_weights_with_tiles_and_masks() {
    assert_every_site_matches_zeroed_weights(&create_weights(|blueprint| {
        blueprint.model.tile_size = 32
    }));
    let sandbox = Sandbox::with_fixtures();
    let weights = Weights::load(sandbox.resolve_path("panoptic").to_str().unwrap()).unwrap();
    assert_eq!(weights.blueprint.task, Task::Panoptic);
    assert_every_site_matches_zeroed_weights(&weights);
}

#[test]
fn sites_are_those_that_the_model_has() {
    let weights = create_weights(|Blueprint { model, .. }| {
        model.transformer.feed_forward = 0;
        model.encoder = Part::new("transformer").with("layers", 0);
        model.decoder = model.decoder.clone().with("layers", 1);
        model.sublayers.decoder_self_attention = Part::new("linear");
    });
    assert_eq!(
        assert_every_site_matches_zeroed_weights(&weights),
        [
            "decoder.0.self_attention",
            "decoder.0.cross_attention",
            "decoder.0.cross_attention.head.0",
            "decoder.0.cross_attention.head.1"
        ]
    );
}

#[test]
fn wildcards_and_repeated_sites_combine() {
    let (weights, image) = (create_weights(|_| ()), create_image());
    let mut predictor = create_predictor(&weights);
    let patterns = [
        "decoder.*.cross_attention.head.1",
        "encoder.*.ffn",
        "encoder.0.ffn",
        "decoder.1.self_attention",
    ];
    predictor.set_zero_ablation(&patterns).unwrap();
    let sites = [
        "encoder.0.ffn",
        "encoder.1.ffn",
        "decoder.0.cross_attention.head.1",
        "decoder.1.self_attention",
        "decoder.1.cross_attention.head.1",
    ];
    assert_eq!(predictor.get_zero_ablation().list_site_names(), sites);
    let expected = create_predictor(&zero_weights(&weights, &sites));
    assert_eq!(
        predictor.predict_with_raw_output(&image).unwrap().0,
        expected.predict(&image).unwrap()
    );
    let [actual, expected] = [predictor, expected]
        .map(|predictor| predictor.attention(&image, &[AttentionSite::Queries(1)]).unwrap().maps);
    assert_eq!(actual, expected);
}

#[test]
fn unknown_site_is_an_error_that_lists_the_valid_ones() {
    let sandbox = Sandbox::with_fixtures();
    let valid = "expected one of: encoder.0.attention, encoder.0.ffn, decoder.0.self_attention, decoder.0.cross_attention, decoder.0.ffn. \
        Layers count from 0, and `*` stands for every layer. The suffix `.head.H`, with H from 0 to 1,";
    for site in [
        "encoder.1.ffn",
        "encoder.0.ffn.head.0",
        "encoder.0.attention.head.2",
        "*.0.ffn",
        "decoder.0",
    ] {
        let expected = format!("`{site}`; {valid}");
        sandbox.assert_fails_with(
            &format!("eval --weights boxes --data data --zero-ablate {site}"),
            &expected,
        );
    }
    sandbox.assert_fails_with(
        "zero-ablate encoder.0.ffn,typo --weights boxes --data data --out sweep",
        "`typo`; expected one of",
    );
    assert!(!sandbox.resolve_path("sweep").exists());
    sandbox.assert_fails_with(
        "eval --predictions file --data data --zero-ablate encoder.0.ffn",
        "cannot be used with",
    );
}

#[test]
fn sweep_rows_equal_eval_and_are_saved() {
    let (sandbox, options) = (Sandbox::with_fixtures(), "--weights boxes --data data");
    let report = sandbox
        .run_for_json(&format!("zero-ablate {options} --heads --save-detections --out sweep"));
    let rows = report["rows"].as_array().unwrap();
    // The intact model, 5 branches in all layers and in the only one, and 2 heads of 3 attentions.
    assert_eq!(rows.len(), 1 + 2 * 5 + 2 * 3);
    let get_ap = |scores: &serde_json::Value| scores["bbox"]["ap"].as_f64().unwrap();
    let baseline = get_ap(&sandbox.run_for_json(&format!("eval {options}")));
    assert_eq!((&rows[0]["site"], get_ap(&rows[0])), (&"none".into(), baseline));
    for index in [1, 9, 16] {
        let (row, site) = (&rows[index], rows[index]["site"].as_str().unwrap());
        let scores =
            sandbox.run_for_json(&format!("eval {options} --zero-ablate {site} --out {index}"));
        assert_eq!((get_ap(row), &row["zero_ablated"]), (get_ap(&scores), &scores["zero_ablated"]));
        assert!((row["ap_change"].as_f64().unwrap() - (get_ap(&scores) - baseline)).abs() < 1e-12);
        assert_eq!(
            sandbox.read(row["detections"].as_str().unwrap()),
            sandbox.read(&format!("{index}/detections.json"))
        );
    }
    assert_eq!(rows[9]["zero_ablated"], serde_json::json!(["decoder.0.cross_attention"]));
    assert!(get_ap(&rows[9]) < baseline);

    assert_eq!(sandbox.read_json("sweep/report.json"), report);
    let csv = sandbox.read_text("sweep/report.csv");
    assert!(
        csv.lines().nth(1).unwrap().starts_with(&format!("none,{:.2},0.00,", 100.0 * baseline))
    );
    assert_eq!(csv.lines().count(), 1 + rows.len());
    assert_eq!(
        sandbox.read_text("sweep/report.html").matches("<td title=").count(),
        rows.len() - 1
    );
    sandbox
        .assert_fails_with(&format!("zero-ablate {options} --out sweep"), "would be overwritten");
}

#[test]
fn sweep_takes_a_list_of_combined_sites() {
    let sandbox = Sandbox::with_fixtures();
    let report = sandbox.run_for_json(
        "zero-ablate decoder.*.ffn,encoder.0.attention --weights panoptic --per-layer",
    );
    let scores = sandbox.run_for_json(
        "eval --weights panoptic --zero-ablate decoder.0.ffn --zero-ablate encoder.*.attention",
    );
    assert_eq!(report["rows"].as_array().unwrap().len(), 2);
    assert_eq!(report["rows"][1]["layers"][0]["bbox"]["ar100"], scores["bbox"]["ar100"]);
    assert_eq!(report["rows"][1]["zero_ablated"], scores["zero_ablated"]);
    assert!(sandbox.resolve_path("runs/zero-ablate-1/report.html").is_file());
}

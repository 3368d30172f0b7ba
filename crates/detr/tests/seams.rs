//! The seams for necks, sublayers and position transforms, through public items only.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Module, VarBuilder};
use detr::{Blueprint, Detr, Initialisation, Parts, Weights};
use detr_backbone::{Neck, NeckConfig};
use detr_core::{Category, Part, Seed, Size, Target};
use detr_nn::check::{compute_relative_error, sample_normal};
use detr_nn::{AttentionSite, FeatureMap, Level, Padding, Params, Pass};
use detr_transformer::*;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

const WIDTH: usize = 16;

fn assert_f32(tensors: &[&Tensor]) {
    assert!(tensors.iter().all(|tensor| tensor.dtype() == DType::F32));
}

/// The config of every plug-in here. The sublayers wrap the built-in ones, and implement only `forward`.
#[derive(Serialize, Deserialize)]
struct PlugIn {}

struct Wrapper<T>(T);

impl AttentionConfig for PlugIn {
    fn build(
        &self,
        dimensions: &Dimensions,
        levels: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Attention>> {
        Ok(Box::new(Wrapper(MultiHeadConfig {}.build(dimensions, levels, vb)?)))
    }
}

impl Attention for Wrapper<Box<dyn Attention>> {
    fn forward(
        &self,
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        assert_f32(&inputs);
        let token_count: usize = context.levels.iter().map(|level| level.full.area()).sum();
        assert!(context.levels.is_empty() || inputs[1].dims3()?.1 == token_count);
        self.0.forward(inputs, context, pass)
    }
}

impl FeedForwardConfig for PlugIn {
    fn build(
        &self,
        dimensions: &Dimensions,
        stack: &str,
        vb: VarBuilder,
    ) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(Wrapper(MlpConfig {}.build(dimensions, stack, vb)?)))
    }
}

impl FeedForward for Wrapper<Box<dyn FeedForward>> {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        assert_f32(&[x]);
        self.0.forward(x, pass)
    }
}

impl NormConfig for PlugIn {
    fn build(&self, width: usize, vb: VarBuilder) -> Result<Box<dyn Norm>> {
        Ok(Box::new(Wrapper(LayerNormConfig {}.build(width, vb)?)))
    }
}

impl Norm for Wrapper<Box<dyn Norm>> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        assert_f32(&[x]);
        self.0.forward(x)
    }
}

/// The sine encoding, with a transform that negates its input. Among image tokens that cancels out.
impl PositionConfig for PlugIn {
    fn build(
        &self,
        width: usize,
        max_side: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn PositionEncoding>> {
        Ok(Box::new(Wrapper(SineConfig::default().build(width, max_side, vb)?)))
    }
}

impl PositionEncoding for Wrapper<Box<dyn PositionEncoding>> {
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>> {
        self.0.encode(padding)
    }

    fn create_query_key_transform(&self, _: &[Padding]) -> Result<Option<QueryKeyTransform>> {
        Ok(Some(Arc::new(|x| {
            assert_f32(&[x]);
            x.neg()
        })))
    }
}

/// Projects each of the backbone's feature maps.
impl NeckConfig for PlugIn {
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>> {
        let build_level = |level: &Level| {
            Ok((level.stride, candle_nn::linear(level.channels, width, vb.pp(level.stride))?))
        };
        Ok(Box::new(Wrapper(levels.iter().map(build_level).collect::<Result<Vec<_>>>()?)))
    }
}

impl Neck for Wrapper<Vec<(usize, candle_nn::Linear)>> {
    fn list_strides(&self) -> Vec<usize> {
        self.0.iter().map(|&(stride, _)| stride).collect()
    }

    fn forward(&self, maps: &[FeatureMap], _: &mut Pass) -> Result<Vec<FeatureMap>> {
        let pairs = maps.iter().zip(&self.0);
        pairs.map(|(map, (_, linear))| map.derive(linear.forward(&map.values)?)).collect()
    }
}

/// The identity, as an encoder that implements only `forward`.
impl EncoderConfig for PlugIn {
    fn build(&self, _: &Dimensions, _: VarBuilder) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(PlugIn {}))
    }
}

impl Encoder for PlugIn {
    fn forward(
        &self,
        features: &FeatureMap,
        _: Option<&Tensor>,
        _: &mut Pass,
    ) -> Result<FeatureMap> {
        Ok(features.clone())
    }
}

fn create_parts() -> Parts {
    let mut parts = Parts::default();
    parts.necks.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts.positions.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts.encoders.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts.attentions.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts.ffns.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts.norms.register::<PlugIn>("plug-in", |config| Box::new(config));
    parts
}

/// Returns a small model with the plug-in at each of the space-separated `seams`.
fn create_blueprint(seams: &str) -> Blueprint {
    let mut blueprint =
        Blueprint { categories: vec![Category::thing(1, "a")], ..Blueprint::coco() };
    let model = &mut blueprint.model;
    model.transformer =
        Dimensions { width: WIDTH, heads: 2, feed_forward: 24, ..Default::default() };
    model.backbone = Part::new("small").with("stages", vec![vec![8], vec![8]]);
    model.encoder = Part::new("transformer").with("layers", 1);
    model.decoder = Part::new("transformer").with("layers", 2).with("queries", 5).with("groups", 3);
    for seam in seams.split_whitespace() {
        *match seam {
            "neck" => &mut model.neck,
            "position" => &mut model.position,
            "encoder" => &mut model.encoder,
            "encoder_self_attention" => &mut model.sublayers.encoder_self_attention,
            "decoder_self_attention" => &mut model.sublayers.decoder_self_attention,
            "cross_attention" => &mut model.sublayers.cross_attention,
            "ffn" => &mut model.sublayers.ffn,
            "norm" => &mut model.sublayers.norm,
            _ => panic!("unknown seam {seam}"),
        } = Part::new("plug-in");
    }
    blueprint
}

const ALL_SUBLAYERS: &str =
    "encoder_self_attention decoder_self_attention cross_attention ffn norm";

fn with_proposals(mut blueprint: Blueprint) -> Blueprint {
    for key in ["conditional", "anchors", "proposals"] {
        blueprint.model.decoder = blueprint.model.decoder.with(key, true);
    }
    blueprint
}

fn build_model(blueprint: &Blueprint) -> detr::Result<(Detr, Params)> {
    let params = Params::new(Seed(0), &Device::Cpu);
    Ok((blueprint.build(&create_parts(), params.builder())?, params))
}

/// Returns a padded batch of two images.
fn create_images() -> Result<FeatureMap> {
    let bytes = Vec::from_iter((0..3 * 16 * 12).map(|index| (index * index % 251) as u8));
    let images = [(&bytes[..], Size::new(16, 12)), (&bytes[..3 * 8 * 8], Size::new(8, 8))];
    FeatureMap::from_pictures(&images, &Device::Cpu)
}

/// Returns the names of the parameters, and the concatenated gradients of a training pass with dropout.
fn compute_gradients(
    blueprint: &Blueprint,
    uses_checkpointing: bool,
) -> detr::Result<(Vec<String>, Tensor)> {
    let ((model, params), targets) = (build_model(blueprint)?, vec![Target::default(); 2]);
    let mut pass =
        Pass::training(Seed(1), &targets).with_gradient_checkpointing(uses_checkpointing);
    let mut loss = Tensor::new(0f32, &Device::Cpu)?;
    for set in model.forward(&create_images()?, &mut pass)?.sets {
        loss = ((loss + set.logits.sqr()?.sum_all()?)? + set.boxes.sum_all()?)?;
    }
    let store = detr_nn::backward(&loss)?;
    let (names, parameters): (Vec<_>, Vec<_>) = params.trainable().into_iter().unzip();
    let gradients = parameters.iter().map(|parameter| store.get(parameter).unwrap().flatten_all());
    Ok((names, Tensor::cat(&gradients.collect::<Result<Vec<_>>>()?, 0)?))
}

#[test]
fn plug_in_sublayers_match_built_in_parameter_names_and_gradients() -> detr::Result<()> {
    for placement in [NormPlacement::Post, NormPlacement::Pre] {
        let [expected, actual] =
            [("", false), (ALL_SUBLAYERS, true)].map(|(seams, checkpoints)| {
                let mut blueprint = create_blueprint(seams);
                blueprint.model.transformer.norm = placement;
                compute_gradients(&blueprint, checkpoints).unwrap()
            });
        assert_eq!(actual.0, expected.0);
        assert!(compute_relative_error(&actual.1, &expected.1)? < 1e-4);
    }
    Ok(())
}

#[test]
fn transform_applies_to_image_tokens_but_not_to_object_queries() -> detr::Result<()> {
    let run_model = |seams, memory_positions: bool| -> detr::Result<_> {
        let mut blueprint = create_blueprint(seams);
        blueprint.model.decoder =
            blueprint.model.decoder.with("memory_positions", memory_positions);
        let output =
            build_model(&blueprint)?.0.forward(&create_images()?, &mut Pass::inference())?;
        Ok([output.memory.values.clone(), output.get_final_predictions().logits.clone()])
    };
    for memory_positions in [true, false] {
        let [expected_memory, expected_logits] = run_model("", memory_positions)?;
        let [memory, logits] = run_model("position", memory_positions)?;
        assert!(compute_relative_error(&memory, &expected_memory)? < 1e-6);
        assert_eq!(compute_relative_error(&logits, &expected_logits)? > 1e-3, memory_positions);
    }
    Ok(())
}

#[test]
fn padding_of_several_levels_changes_no_prediction_or_attention_weight() -> detr::Result<()> {
    let sizes = [(Size::new(4, 3), Size::new(6, 4)), (Size::new(2, 1), Size::new(3, 2))];
    let site = AttentionSite::Cross(1);
    for blueprint in [create_blueprint("neck"), with_proposals(create_blueprint("neck"))] {
        let (model, _) = build_model(&blueprint)?;
        let decode = |maps: &[FeatureMap], image: usize| -> Result<_> {
            let pass = &mut Pass::inference().with_attention_recording(&[site]);
            let memory =
                model.encoder.forward_tokens(&Tokens::new(maps, &*model.position)?, pass)?;
            let set = model.decoder.forward_tokens(&memory, pass)?.pop().unwrap();
            let predictions = Tensor::cat(&[set.logits, set.boxes], 2)?.get(image)?;
            Ok((predictions, pass.get_attention_weights(site).unwrap().get(image)?))
        };
        let (mut padded, mut unpadded) = (Vec::new(), Vec::new());
        for (valid, full) in sizes {
            let values =
                sample_normal(&[2, full.height, full.width, WIDTH], Seed(full.width as u64))?;
            let crop =
                values.narrow(0, 1, 1)?.narrow(1, 0, valid.height)?.narrow(2, 0, valid.width)?;
            let padding = Padding { full: valid, valid: vec![valid] };
            unpadded.push(FeatureMap { values: crop.contiguous()?, padding });
            padded.push(FeatureMap { values, padding: Padding { full, valid: vec![full, valid] } });
        }
        let (expected, expected_weights) = decode(&unpadded, 0)?;
        let (actual, weights) = decode(&padded, 1)?;
        assert!(compute_relative_error(&actual, &expected)? < 1e-4);
        let valid_keys =
            Tensor::new(&[0u32, 1, 2, 3, 6, 7, 8, 9, 12, 13, 14, 15, 24, 25], &Device::Cpu)?;
        assert!(
            compute_relative_error(&weights.index_select(&valid_keys, 2)?, &expected_weights)?
                < 1e-4
        );

        let tokens = Tokens::new(&padded, &*model.position)?;
        assert_eq!(compute_relative_error(&tokens.get_level(1)?.values, &padded[1].values)?, 0.0);
    }
    Ok(())
}

#[test]
fn incompatible_parts_give_errors_that_name_their_keys() -> detr::Result<()> {
    let get_message = |blueprint| compute_gradients(&blueprint, false).unwrap_err().to_string();
    let message = get_message(create_blueprint("neck encoder"));
    assert!(message.contains("`model.encoder` takes one feature map"), "{message}");
    let message = get_message(with_proposals(create_blueprint("cross_attention")));
    assert!(message.contains("`model.sublayers.cross_attention.kind`"), "{message}");
    let mut blueprint = create_blueprint("neck");
    blueprint.model.fused_maps = true;
    assert!(get_message(blueprint).contains("`model.fused_maps` needs `model.neck.kind`"));
    Ok(())
}

#[test]
fn count_is_partial_for_each_part_with_an_undeclared_plug_in() -> detr::Result<()> {
    for (seams, expected) in [
        ("norm", &[][..]),
        ("neck position", &["projection", "position"]),
        ("encoder cross_attention", &["encoder", "decoder"]),
        ("encoder_self_attention", &["encoder"]),
        ("ffn", &["encoder", "decoder"]),
    ] {
        assert_eq!(
            create_blueprint(seams).model.list_partially_counted_parts(&create_parts())?,
            expected
        );
    }
    Ok(())
}

#[test]
fn fine_tuning_into_plug_ins_keeps_matching_tensors_and_rejects_incomplete_weights()
-> detr::Result<()> {
    let blueprint = create_blueprint("");
    let mut weights = Weights { tensors: build_model(&blueprint)?.1.values(), blueprint };
    let fine_tune = |weights: &Weights| -> detr::Result<_> {
        let params = Params::new(Seed(1), &Device::Cpu);
        let start =
            Initialisation::AlteredModel { weights: Box::new(weights.clone()), keep_classes: true };
        start.build(&create_blueprint("neck ffn"), &create_parts(), &params)?;
        Ok(params.values())
    };
    let values = fine_tune(&weights)?;
    for (name, trained) in weights.tensors.iter().filter(|(name, _)| values.contains_key(*name)) {
        let difference = (&values[name] - trained)?.abs()?.sum_all()?.to_scalar::<f32>()?;
        assert_eq!(difference > 0.0, name.starts_with("decoder.training."), "{name}");
    }
    weights.tensors.remove("encoder.layers.0.ffn.fc1.bias");
    let message = fine_tune(&weights).unwrap_err().to_string();
    assert!(message.contains("1 missing: encoder.layers.0.ffn.fc1.bias"), "{message}");
    Ok(())
}

/// On a GPU the layers' activations are bf16, and each plug-in asserts that it receives f32.
#[test]
#[cfg(feature = "emulated-gpu")]
fn plug_ins_receive_f32_and_pass_gradients_on_gpu_in_bf16() -> detr::Result<()> {
    use detr_nn::runtime::{Emulation, Precision, with_precision};
    for blueprint in [
        create_blueprint(&format!("neck position {ALL_SUBLAYERS}")),
        with_proposals(create_blueprint("neck position ffn norm")),
    ] {
        let (_, expected) = compute_gradients(&blueprint, false)?;
        // The emulation is a setting of one thread, so that thread must run no other test's work.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).stack_size(64 << 20);
        let run_in_bf16 =
            || with_precision(Precision::Bf16, || compute_gradients(&blueprint, true));
        let (_, actual) =
            pool.build().unwrap().install(|| Emulation::default().run(run_in_bf16))?;
        let error = compute_relative_error(&actual, &expected)?;
        assert!((1e-4..0.2).contains(&error), "{error}");
    }
    Ok(())
}

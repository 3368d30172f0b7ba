//! Every use of the API in `docs/`, `by_hand.rs`, `fourier-positions` and `conv-head`.

use candle_core::{Device, Result, Tensor};
use candle_nn::{Init, Module, VarBuilder};
use detr_backbone::{BackboneConfig, ResNetConfig};
use detr_core::{Registry, Scoring, Seed, Size};
use detr_nn::ops::Window;
use detr_nn::{Conv2d, FeatureMap, GroupNorm, Linear, Padding, Params, Pass, PredictionSet};
use detr_nn::{frozen, init};
use detr_train::{Batch, Lab, Learner};
use detr_transformer::{
    Decoder, DecoderConfig, Dimensions, EncoderConfig, PositionConfig, PositionEncoding,
    SineConfig, TransformerDecoderConfig, TransformerEncoderConfig,
};
use serde::{Deserialize, Serialize};

#[test]
fn model_is_assembled_from_single_crates() -> Result<()> {
    let vb = frozen(Params::new(Seed(0), &Device::Cpu).builder());
    let (shape, class_count) = (Dimensions::default(), 91);
    let backbone = ResNetConfig::default().build(vb.pp("backbone"))?;
    let projection = Linear::new(2048, shape.width, vb.pp("projection"))?;
    let sine = SineConfig::default().build(shape.width, 50, vb.pp("position"))?;
    let encoder = TransformerEncoderConfig::default().build(&shape, vb.pp("encoder"))?;
    let decoder =
        TransformerDecoderConfig::default().build(&shape, class_count, vb.pp("decoder"))?;

    let size = Size::new(64, 48);
    let images = FeatureMap::from_pictures(&[(&vec![128; 3 * size.area()], size)], &Device::Cpu)?;
    let pass = &mut Pass::inference();

    let features = &backbone.forward(&images, pass)?[3];
    let features = features.derive(projection.forward(&features.values)?)?;
    let positions = sine.encode(&features.padding)?;
    let memory = encoder.forward(&features, positions.as_ref(), pass)?;
    let predictions = &decoder.forward(&memory, positions.as_ref(), pass)?[5];

    assert_eq!(predictions.logits.dims(), [1, 100, class_count + 1]);
    assert_eq!(predictions.boxes.dims(), [1, 100, 4]);
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct FourierConfig {
    bandwidth: f64,
}

impl PositionConfig for FourierConfig {
    fn build(&self, width: usize, _: usize, vb: VarBuilder) -> Result<Box<dyn PositionEncoding>> {
        let init = Init::Randn { mean: 0.0, stdev: self.bandwidth };
        Ok(Box::new(Fourier {
            frequencies: vb.get_with_hints((1, width), "frequencies", init)?,
            mix: candle_nn::linear(width, width, vb.pp("mix"))?,
        }))
    }
}

struct Fourier {
    frequencies: Tensor,
    mix: candle_nn::Linear,
}

impl PositionEncoding for Fourier {
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>> {
        let (full, sizes) = (padding.full, padding.distinct());
        let mut columns = Vec::new();
        for valid in sizes {
            let get_column = |token| (token % full.width) as f32 / valid.width as f32;
            columns.extend((0..full.area()).map(get_column));
        }
        let columns = Tensor::new(columns, self.frequencies.device())?.reshape(((), 1))?;
        let encoding = self.mix.forward(&columns.matmul(&self.frequencies)?.sin()?)?;
        encoding.reshape((sizes.len(), full.height, full.width, ())).map(Some)
    }
}

#[derive(Serialize, Deserialize)]
struct ConvHeadConfig {
    groups: usize,
}

impl DecoderConfig for ConvHeadConfig {
    fn build(
        &self,
        shape: &Dimensions,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>> {
        let (width, window) = (shape.width, Window::new(3, 1));
        Ok(Box::new(ConvHead {
            conv: Conv2d::new(width, width, window, init::by_fan_in(9 * width), vb.pp("conv"))?,
            norm: GroupNorm::new(width, self.groups, vb.pp("norm"))?,
            class: Linear::new(width, class_count + 1, vb.pp("class_head"))?,
            boxes: Linear::with_init(width, 4, init::ZEROS, init::ZEROS, vb.pp("box_head"))?,
        }))
    }
}

struct ConvHead {
    conv: Conv2d,
    norm: GroupNorm,
    class: Linear,
    boxes: Linear,
}

impl Decoder for ConvHead {
    fn forward(
        &self,
        memory: &FeatureMap,
        _: Option<&Tensor>,
        _: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        assert!(!memory.padding.hides(0, 0) && memory.padding.valid[0].height > 0);
        let x = self.norm.forward_relu(&self.conv.forward(&memory.values)?)?;
        let logits = self.class.forward(&x)?.flatten(1, 2)?;
        let boxes = candle_nn::ops::sigmoid(&self.boxes.forward(&x)?.flatten(1, 2)?)?;
        Ok(vec![PredictionSet::new(logits, boxes, x.flatten(1, 2)?, Scoring::Softmax)])
    }
}

#[test]
fn plugins_that_implement_only_the_released_methods_train() -> anyhow::Result<()> {
    let mut lab = Lab::default();
    lab.parts.positions.register::<FourierConfig>("fourier", |config| Box::new(config));
    lab.parts.decoders.register::<ConvHeadConfig>("conv", |config| Box::new(config));
    let settings = ["model.position.kind=fourier", "model.position.bandwidth=4"];
    lab.add_ablation("fourier-pos", "Fourier features", &settings)?;
    let settings = ["model.decoder.kind=conv", "model.decoder.groups=8"];
    lab.add_ablation("conv-head", "A convolutional head", &settings)?;
    lab.add_study("conv-head", "No transformer", &["no-encoder", "conv-head"]);

    for ablations in [&["fourier-pos"][..], &["conv-head"], &["fourier-pos", "conv-head"]] {
        let recipe = lab.recipe("shapes", ablations, &[])?;
        let scenes = lab.open_data(&recipe)?.training()?.dataset;
        let mut learner = Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu)?;
        let batch = [Batch::load(&*scenes, &[0, 1], &recipe, 0, &Device::Cpu)?];
        assert!(learner.step(&batch, 1.0)?.loss.is_finite(), "{ablations:?}");
    }
    Ok(())
}

/// The names that `docs/` gives in prose. They only need to compile.
const _: fn(Lab, &mut Pass, Linear, Conv2d) = |lab, pass, linear, conv| {
    let _: &Registry<dyn BackboneConfig> = &lab.parts.backbones;
    let _: &Registry<dyn EncoderConfig> = &lab.parts.encoders;
    let _: &Registry<dyn detr_panoptic::MaskHeadConfig> = &lab.parts.mask_heads;
    let _: &Registry<dyn detr_matcher::Matcher> = &lab.matchers;
    let _: &Registry<dyn detr_loss::LossTerm> = &lab.loss_terms;
    let _: &Registry<dyn detr_data::DatasetConfig> = &lab.datasets;
    let _: std::process::ExitCode = lab.run();

    let _: Option<&dyn detr_backbone::Backbone> = None;
    let _: Option<&dyn detr_transformer::Encoder> = None;
    let _: Option<&dyn detr_panoptic::MaskHead> = None;
    let _: Option<&dyn detr_data::Dataset> = None;
    let _: Option<detr_nn::Attention> = None;
    let _: &dyn std::alloc::GlobalAlloc = &detr_nn::runtime::Aligned;

    let _ = (pass.draw(), pass.dropout(0.1));
    let _ = (linear.feeding_layers(true), conv.feeding_layers(true));
    let _ = (detr::Predictor::new, detr::Predictor::attention, detr_matcher::assign);
    let _ = (detr_nn::runtime::use_threads, detr_nn::runtime::open_gpu);
};

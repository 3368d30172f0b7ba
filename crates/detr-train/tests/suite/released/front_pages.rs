//! The snippets of the README and of each crate's front page.

use crate::sandbox::{Sandbox, TINY_DATA};

#[test]
fn detr_core_computes_iou() {
    use detr_core::{Centered, Corners};

    let left = Corners::from_xywh([0.0, 0.0, 2.0, 2.0]);
    let right = Corners::from(Centered { cx: 2.0, cy: 1.0, w: 2.0, h: 2.0 });
    assert_eq!(left.iou(&right), 1.0 / 3.0);
}

#[test]
fn detr_data_samples_and_scores() -> Result<(), detr_data::Error> {
    use detr_data::{Augment, DatasetConfig, Resize, ScenesConfig, Task, score};

    let config = ScenesConfig { train: 10, validation: 10, ..Default::default() };
    let splits = config.open(Task::Boxes)?;
    let scenes = splits.validation()?.dataset;

    let resize = Resize { short_side: 128, long_side: 128 };
    let sample = Augment::Flip.sample(&*scenes, 0, resize, false, detr_data::detr_core::Seed(0))?;
    assert_eq!(sample.picture.dimensions(), (128, 128));

    let detections: Vec<Vec<_>> = (0..scenes.len())
        .map(|index| {
            let record = scenes.record(index);
            let objects = record.objects.iter();
            objects.map(|object| score::Found::boxed(object.class, 1.0, object.bbox)).collect()
        })
        .collect();
    assert!(score::box_ap(&*scenes, &detections, 100)?.ap > Some(0.999));
    Ok(())
}

#[test]
fn detr_matcher_assigns_queries() -> Result<(), detr_matcher::Error> {
    use detr_matcher::detr_core::{Pair, Scoring, Target};
    use detr_matcher::{Hungarian, Matcher, Predictions, ndarray::array};

    let logits = array![[0.0, 2.0], [2.0, 0.0]];
    let boxes = array![[0.2, 0.2, 0.1, 0.1], [0.7, 0.7, 0.2, 0.2]];
    let predictions =
        Predictions { logits: logits.view(), boxes: boxes.view(), scoring: Scoring::Softmax };
    let target = Target::new(vec![0], vec![[0.7, 0.7, 0.25, 0.2].into()]);

    let pairs = Hungarian::default().assign(&predictions, &target)?;
    assert_eq!(pairs, [Pair { query: 1, object: 0 }]);
    Ok(())
}

#[test]
fn detr_nn_layers_pass_gradients() -> detr_nn::candle_core::Result<()> {
    use detr_nn::candle_core::{Device, Tensor};
    use detr_nn::detr_core::Seed;
    use detr_nn::{LayerNorm, Linear, Params};

    let params = Params::new(Seed(0), &Device::Cpu);
    let linear = Linear::new(3, 8, params.builder().pp("linear"))?;
    let norm = LayerNorm::new(8, params.builder().pp("norm"))?;

    let x = Tensor::new(&[[1f32, 2.0, 3.0]], &Device::Cpu)?;
    let gradients = norm.forward(&linear.forward(&x)?)?.exp()?.sum_all()?.backward()?;
    assert!(params.trainable().iter().all(|(_, weight)| gradients.get(weight).is_some()));
    Ok(())
}

#[test]
fn detr_backbone_returns_feature_maps() -> detr_backbone::candle_core::Result<()> {
    use detr_backbone::candle_core::Device;
    use detr_backbone::detr_core::{Seed, Size};
    use detr_backbone::detr_nn::{FeatureMap, Params, Pass};
    use detr_backbone::{BackboneConfig, ResNetConfig};

    let params = Params::new(Seed(0), &Device::Cpu);
    let resnet = ResNetConfig { depth: 18, ..Default::default() }.build(params.builder())?;

    let size = Size::new(96, 64);
    let images = FeatureMap::from_pictures(&[(&vec![128; 3 * size.area()], size)], &Device::Cpu)?;
    let levels = resnet.forward(&images, &mut Pass::inference())?;
    assert_eq!(levels[3].values.dims(), [1, 2, 3, 512]);
    Ok(())
}

#[test]
fn detr_transformer_returns_prediction_sets() -> detr_transformer::candle_core::Result<()> {
    use detr_transformer::candle_core::{DType, Device, Tensor};
    use detr_transformer::detr_core::{Seed, Size};
    use detr_transformer::detr_nn::{FeatureMap, Padding, Params, Pass};
    use detr_transformer::*;

    let vb = Params::new(Seed(0), &Device::Cpu).builder();
    let shape = Dimensions { width: 32, heads: 4, feed_forward: 64, ..Default::default() };
    let sine = SineConfig::default().build(shape.width, 5, vb.pp("position"))?;
    let encoder = TransformerEncoderConfig::default().build(&shape, vb.pp("encoder"))?;
    let decoder = TransformerDecoderConfig::default().build(&shape, 3, vb.pp("decoder"))?;

    let padding = Padding { full: Size::new(5, 4), valid: vec![Size::new(5, 4)] };
    let values = Tensor::ones((1, 4, 5, 32), DType::F32, &Device::Cpu)?;
    let features = FeatureMap { values, padding };
    let (positions, pass) = (sine.encode(&features.padding)?, &mut Pass::inference());
    let memory = encoder.forward(&features, positions.as_ref(), pass)?;
    let sets = decoder.forward(&memory, positions.as_ref(), pass)?;
    assert_eq!(sets[5].logits.dims(), [1, 100, 4]);
    Ok(())
}

#[test]
fn detr_loss_scores_a_prediction_set() -> detr_loss::candle_core::Result<()> {
    use detr_loss::Criterion;
    use detr_loss::candle_core::{DType, Device, Tensor};
    use detr_loss::detr_core::{Scoring, Target};
    use detr_loss::detr_nn::PredictionSet;

    let logits = Tensor::zeros((1, 1, 2), DType::F32, &Device::Cpu)?;
    let boxes = Tensor::new(&[[[0.5f32, 0.5, 0.25, 0.25]]], &Device::Cpu)?;
    let set = PredictionSet::new(logits.clone(), boxes, logits, Scoring::Softmax);
    assert!(!set.auxiliary);
    let targets = [Target::new(vec![0], vec![[0.5, 0.5, 0.25, 0.25].into()])];

    let loss = Criterion::paper().loss(&[set], &targets, 1.0, None)?;
    assert!((loss.total.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-6);
    Ok(())
}

#[test]
fn detr_panoptic_merges_masks() -> detr_panoptic::candle_core::Result<()> {
    use detr_panoptic::candle_core::{Device, Tensor};
    use detr_panoptic::detr_core::{Category, Size};

    let logits = Tensor::new(&[[[5f32, -5.0]], [[-5.0, 5.0]]], &Device::Cpu)?;
    let frame = detr_panoptic::Frame::unpadded(Size::new(8, 4), Size::new(8, 4));
    let map = detr_panoptic::merge(&logits, &[0, 0], &[Category::thing(1, "cat")], frame)?;
    assert_eq!(map.ids[..8], [1, 1, 1, 1, 2, 2, 2, 2]);
    Ok(())
}

/// The snippet loads `facebook/detr-resnet-50`; a run directory avoids the download.
#[test]
fn detr_predicts() -> Result<(), detr::Error> {
    let sandbox = Sandbox::new();
    sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out run"));
    detr::RgbImage::new(64, 48).save(sandbox.resolve_path("photo.png")).unwrap();
    let [weights, photo] = ["run", "photo.png"].map(|name| sandbox.resolve_path(name));

    let predictor = detr::Predictor::load(weights.to_str().unwrap())?;
    let image = detr::read_picture(photo.to_str().unwrap())?;
    assert_eq!(image.dimensions(), (64, 48));
    for detection in predictor.predict(&image)?.detections {
        let label = predictor.label(&detection);
        println!("{} {:.2} {:?}", label, detection.score, detection.bbox);
    }
    Ok(())
}

#[test]
fn detr_builds_a_blueprint() -> Result<(), detr::Error> {
    use detr::detr_core::{Part, Seed};
    use detr::{Blueprint, Parts, candle_core::Device, detr_nn::Params};

    let mut blueprint = Blueprint::coco();
    blueprint.model.encoder = Part::new("transformer").with("layers", 0);

    let params = Params::new(Seed(0), &Device::Cpu);
    let _model = blueprint.build(&Parts::default(), params.builder())?;
    let trainable: usize = params.trainable().iter().map(|(_, weight)| weight.elem_count()).sum();
    assert_eq!(trainable, 33_411_936);
    Ok(())
}

#[test]
fn detr_train_takes_steps() -> detr_train::anyhow::Result<()> {
    use detr_train::detr::candle_core::Device;
    use detr_train::{Batch, Lab, Learner, anyhow};

    let lab = Lab::default();
    let recipe = lab.recipe("shapes", &["no-encoder"], &["model.decoder.queries=8"])?;
    let scenes = lab.open_data(&recipe)?.training()?.dataset;
    let mut learner = Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu)?;

    let batch = [Batch::load(&*scenes, &[0, 1, 2, 3], &recipe, 0, &Device::Cpu)?];
    let losses = (0..30).map(|_| Ok(learner.step(&batch, 1.0)?.loss));
    let losses = losses.collect::<anyhow::Result<Vec<_>>>()?;
    assert!(losses[29] < losses[0]);
    Ok(())
}

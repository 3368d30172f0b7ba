//! How well does one-to-one matching do with no transformer?
//!
//! The decoder here is a RetinaNet-like head (Lin et al. 2017): a few convolutions, after which
//! every location of the feature map predicts one object. The matcher and the loss are DETR's, and there is no NMS.
//!
//! `cargo run -p conv-head -- ablate conv-head`

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::ops::sigmoid;
use detr_core::Scoring;
use detr_nn::ops::Window;
use detr_nn::{Conv2d, FeatureMap, GroupNorm, Linear, Padding, Pass, PredictionSet, init};
use detr_train::Lab;
use detr_transformer::{Decoder, DecoderConfig, Dimensions};
use serde::{Deserialize, Serialize};

/// Subtracted from the class logits of padding locations, so that they predict no-object.
const PADDING_PENALTY: f32 = 1e4;

#[derive(Serialize, Deserialize)]
struct ConvHeadConfig {
    /// The number of 3x3 convolutions before the heads.
    convolutions: usize,
}

impl DecoderConfig for ConvHeadConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Decoder>> {
        let width = dimensions.width;
        let build_layer = |index| {
            let vb = vb.pp("tower").pp(index);
            let conv = Conv2d::new(
                width,
                width,
                Window::new(3, 1),
                init::by_fan_in(9 * width),
                vb.pp("conv"),
            )?;
            Ok((conv, GroupNorm::new(width, 8, vb.pp("norm"))?))
        };
        Ok(Box::new(ConvHead {
            tower: (0..self.convolutions).map(build_layer).collect::<Result<_>>()?,
            class_head: Linear::new(width, class_count + 1, vb.pp("class_head"))?,
            // Every box starts at its anchor.
            box_head: Linear::with_init(width, 4, init::ZEROS, init::ZEROS, vb.pp("box_head"))?,
        }))
    }

    /// All of its layers are `detr_nn`'s.
    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct ConvHead {
    tower: Vec<(Conv2d, GroupNorm)>,
    class_head: Linear,
    box_head: Linear,
}

impl Decoder for ConvHead {
    fn forward(
        &self,
        memory: &FeatureMap,
        _: Option<&Tensor>,
        _: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        let mut x = memory.values.clone();
        for (conv, norm) in &self.tower {
            x = norm.forward_relu(&conv.forward(&x)?)?;
        }
        let (logits, offsets) = (
            self.class_head.forward(&x)?.flatten(1, 2)?,
            self.box_head.forward(&x)?.flatten(1, 2)?,
        );
        let anchors = build_per_location(&memory.padding, &offsets, compute_anchor_logits)?;
        let class_count = logits.dim(2)? - 1;
        let penalties =
            build_per_location(&memory.padding, &logits, |padding, image, location| {
                let penalty = if padding.hides(image, location) { PADDING_PENALTY } else { 0.0 };
                (0..=class_count).map(move |class| if class < class_count { penalty } else { 0.0 })
            })?;
        let (logits, boxes) = ((logits - penalties)?, sigmoid(&(offsets + anchors)?)?);
        Ok(vec![PredictionSet::new(logits, boxes, x.flatten(1, 2)?, Scoring::Softmax)])
    }
}

/// Returns the inverse sigmoid of a box centred on `location`, with a quarter of the image's sides.
fn compute_anchor_logits(padding: &Padding, image: usize, location: usize) -> [f32; 4] {
    let (width, valid) = (padding.full.width, padding.valid[image]);
    let centre = |index: usize, length: usize| (index.min(length - 1) as f32 + 0.5) / length as f32;
    [centre(location % width, valid.width), centre(location / width, valid.height), 0.25, 0.25]
        .map(|value| (value / (1.0 - value)).ln())
}

/// Builds a constant with the shape of `like`, `[batch, locations, channels]`, from the values at each
/// image and location.
fn build_per_location<I: IntoIterator<Item = f32>>(
    padding: &Padding,
    like: &Tensor,
    values: impl Fn(&Padding, usize, usize) -> I,
) -> Result<Tensor> {
    let (batch, location_count, _) = like.dims3()?;
    Tensor::from_iter(
        (0..batch * location_count)
            .flat_map(|index| values(padding, index / location_count, index % location_count)),
        like.device(),
    )?
    .reshape(like.shape())
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut lab = Lab::default();
    lab.parts.decoders.register::<ConvHeadConfig>("conv", |config| Box::new(config));
    let settings = [
        "model.decoder.kind=conv",
        "model.decoder.convolutions=4",
        "model.encoder.layers=0",
        "model.position.kind=none",
    ];
    lab.add_ablation(
        "conv-head",
        "No transformer: four convolutions, and a prediction from each location",
        &settings,
    )?;
    lab.add_study(
        "conv-head",
        "One-to-one matching with no transformer",
        &["no-encoder", "conv-head"],
    );
    Ok(lab.run())
}

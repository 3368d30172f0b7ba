//! A DETR assembled from the individual crates and run on one image, like the listing in the paper.

use candle_core::{Device, Result};
use detr_backbone::{BackboneConfig, ResNetConfig};
use detr_core::{Seed, Size};
use detr_nn::{FeatureMap, Linear, Params, Pass, frozen};
use detr_transformer::{
    DecoderConfig, Dimensions, EncoderConfig, PositionConfig, SineConfig, TransformerDecoderConfig,
    TransformerEncoderConfig,
};

fn main() -> Result<()> {
    // Seeded random weights, frozen because nothing is trained here.
    let vb = frozen(Params::new(Seed(0), &Device::Cpu).builder());
    let (dimensions, class_count) = (Dimensions::default(), 91);
    let backbone = ResNetConfig::default().build(vb.pp("backbone"))?;
    let projection = Linear::new(2048, dimensions.width, vb.pp("projection"))?;
    let sine = SineConfig::default().build(dimensions.width, 50, vb.pp("position"))?;
    let encoder = TransformerEncoderConfig::default().build(&dimensions, vb.pp("encoder"))?;
    let decoder =
        TransformerDecoderConfig::default().build(&dimensions, class_count, vb.pp("decoder"))?;

    let size = Size::new(640, 480);
    let images = FeatureMap::from_pictures(&[(&vec![128; 3 * size.area()], size)], &Device::Cpu)?;
    let pass = &mut Pass::inference();

    let features = &backbone.forward(&images, pass)?[3];
    let features = features.derive(projection.forward(&features.values)?)?;
    let positions = sine.encode(&features.padding)?;
    let memory = encoder.forward(&features, positions.as_ref(), pass)?;
    let predictions = &decoder.forward(&memory, positions.as_ref(), pass)?[5];

    assert_eq!(predictions.logits.dims(), [1, 100, class_count + 1]);
    println!("logits {:?}, boxes {:?}", predictions.logits.shape(), predictions.boxes.shape());
    Ok(())
}

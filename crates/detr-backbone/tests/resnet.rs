//! Every ResNet has torchvision's parameter count and the strides that it declares.

use candle_core::{Device, Result};
use detr_backbone::{BackboneConfig, ResNetConfig};
use detr_core::{Seed, Size};
use detr_nn::{FeatureMap, Params, Pass};

#[test]
fn parameter_counts_and_output_shapes_match_torchvision() -> Result<()> {
    let size = Size::new(70, 33);
    let images = FeatureMap::from_pictures(&[(&vec![90; 3 * size.area()], size)], &Device::Cpu)?;
    // torchvision's parameter counts, without the classifier.
    for (depth, expected_count) in
        [(18, 11_176_512), (34, 21_284_672), (50, 23_508_032), (101, 42_500_160)]
    {
        for dilated in [false, true] {
            let params = Params::new(Seed(0), &Device::Cpu);
            let resnet =
                ResNetConfig { depth, dilated, ..Default::default() }.build(params.builder())?;
            let weights =
                params.values().into_iter().filter(|(name, _)| !name.contains("running_"));
            assert_eq!(
                weights.map(|(_, weight)| weight.elem_count()).sum::<usize>(),
                expected_count
            );
            assert!(
                params
                    .trainable()
                    .iter()
                    .all(|(name, _)| name.as_str() > "layer2" && !name.contains("bn"))
            );

            assert_eq!(resnet.levels()[3].stride, if dilated { 16 } else { 32 });
            for (map, level) in
                resnet.forward(&images, &mut Pass::inference())?.iter().zip(resnet.levels())
            {
                assert_eq!(
                    map.values.dims(),
                    [
                        1,
                        33usize.div_ceil(level.stride),
                        70usize.div_ceil(level.stride),
                        level.channels
                    ]
                );
            }
        }
    }
    Ok(())
}

use crate::backbone::{Backbone, BackboneConfig};
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Window};
use detr_nn::{Conv2d, FeatureMap, GroupNorm, Level, Pass, init};
use serde::{Deserialize, Serialize};

/// A small CNN of 3x3 convolutions with group norm, which trains from scratch at any batch size.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SmallConfig {
    /// The output channels of each stage's convolutions. The first of a stage has stride 2.
    pub stages: Vec<Vec<usize>>,
    /// The number of groups of each group norm.
    pub groups: usize,
}

impl Default for SmallConfig {
    fn default() -> Self {
        Self { stages: vec![vec![16], vec![32, 32], vec![64, 64]], groups: 8 }
    }
}

impl BackboneConfig for SmallConfig {
    fn build(&self, vb: VarBuilder) -> Result<Box<dyn Backbone>> {
        if !(1..=10).contains(&self.stages.len()) || self.stages.iter().any(Vec::is_empty) {
            bail!(
                "`model.backbone.stages` must have 1 to 10 non-empty stages, got {:?}",
                self.stages
            );
        }
        let mut level = Level { channels: 3, stride: 1 };
        let mut stages = Vec::new();
        for (stage, widths) in self.stages.iter().enumerate() {
            let mut layers = Vec::new();
            for (index, &channels) in widths.iter().enumerate() {
                let (vb, stride) =
                    (vb.pp(format!("stages.{stage}.{index}")), if index == 0 { 2 } else { 1 });
                let initialiser = init::by_fan_in(9 * level.channels);
                let conv = Conv2d::new(
                    level.channels,
                    channels,
                    Window::new(3, stride),
                    initialiser,
                    vb.pp("conv"),
                )?;
                layers.push((conv, GroupNorm::new(channels, self.groups, vb.pp("norm"))?));
                level = Level { channels, stride: level.stride * stride };
            }
            stages.push(Stage { layers, level });
        }
        Ok(Box::new(SmallCnn { stages }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Stage {
    layers: Vec<(Conv2d, GroupNorm)>,
    level: Level,
}

struct SmallCnn {
    stages: Vec<Stage>,
}

impl Backbone for SmallCnn {
    fn levels(&self) -> Vec<Level> {
        self.stages.iter().map(|stage| stage.level).collect()
    }

    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>> {
        let mut x = ops::to_compute_dtype(&images.values)?;
        let mut feature_maps = Vec::new();
        for stage in &self.stages {
            for layer in &stage.layers {
                let (conv, norm) = layer.clone();
                x = pass.run_block(move |_| norm.forward_relu(&conv.forward(&x)?))?;
            }
            feature_maps.push(images.derive(x.clone())?);
        }
        Ok(feature_maps)
    }
}

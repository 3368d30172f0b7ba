//! A backbone of `candle_nn`'s own `Conv2d` and `BatchNorm`, initialised from a PyTorch state dict.
//!
//! `cargo run -p stock-backbone -- --ablation stock-backbone [--set model.backbone.pretrained=FILE]`
//!
//! FILE is a safetensors file with `features.N.conv.weight` and `features.N.bn.*` for each stage N.

use candle_core::{Result, Tensor};
use candle_nn::{BatchNorm, Conv2d, Conv2dConfig, Module, ModuleT, VarBuilder};
use detr_backbone::{Backbone, BackboneConfig};
use detr_nn::{FeatureMap, Level, Normalisation, Pass, SettingEffect};
use detr_train::Lab;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The `[model.backbone]` table of a recipe.
#[derive(Serialize, Deserialize)]
struct ConvNetConfig {
    /// The output channels of each stage, which halves the resolution.
    channels: Vec<usize>,
    /// The path or the Hub id of the pretrained weights.
    pretrained: Option<String>,
}

impl BackboneConfig for ConvNetConfig {
    fn build(&self, vb: VarBuilder) -> Result<Box<dyn Backbone>> {
        let (mut stages, mut level) = (Vec::new(), Level { channels: 3, stride: 1 });
        for (index, &channels) in self.channels.iter().enumerate() {
            let (vb, config) = (vb.pp(index), Conv2dConfig { stride: 2, ..Default::default() });
            let conv =
                candle_nn::conv2d_no_bias(level.channels, channels, 3, config, vb.pp("conv"))?;
            let norm = candle_nn::batch_norm(channels, 1e-5, vb.pp("bn"))?;
            level = Level { channels, stride: level.stride.saturating_mul(2) };
            stages.push(Stage { conv, norm, level });
        }
        Ok(Box::new(ConvNet { stages }))
    }

    fn pretrained(&self) -> Option<String> {
        self.pretrained.clone()
    }

    /// Keeps the feature extractor, and drops the classifier. The layouts are already candle's.
    fn convert_pretrained(
        &self,
        tensors: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let tensors =
            tensors.into_iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
        Ok(tensors
            .filter_map(|(name, tensor)| Some((name.strip_prefix("features.")?.into(), tensor)))
            .collect())
    }

    fn get_setting_effect(&self, key: &str) -> SettingEffect {
        match key {
            "pretrained" => SettingEffect::Compatible,
            _ => SettingEffect::ReplacesBackbone,
        }
    }
}

struct Stage {
    conv: Conv2d,
    norm: BatchNorm,
    level: Level,
}

struct ConvNet {
    stages: Vec<Stage>,
}

impl Backbone for ConvNet {
    fn levels(&self) -> Vec<Level> {
        self.stages.iter().map(|stage| stage.level).collect()
    }

    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>> {
        // candle's layers are channels-first, and feature maps are channels-last.
        let mut x = images.values.permute((0, 3, 1, 2))?;
        let mut feature_maps = Vec::new();
        for Stage { conv, norm, .. } in &self.stages {
            // This equals `padding: 1`, and makes both sides odd: candle's backward pass of a strided
            // convolution fails if the height and the width differ in parity.
            for axis in [2, 3] {
                x = x.pad_with_zeros(axis, 1, x.dim(axis)? % 2)?;
            }
            // A stage that the recipe freezes uses its running statistics in training too.
            let is_training = pass.is_training() && conv.weight().is_variable();
            x = norm.forward_t(&conv.forward(&x)?, is_training)?.relu()?;
            feature_maps.push(images.derive(x.permute((0, 2, 3, 1))?.contiguous()?)?);
        }
        Ok(feature_maps)
    }

    /// Pixels in `-1..=1`.
    fn get_input_normalisation(&self) -> Normalisation {
        Normalisation { mean: [0.5; 3], std: [0.5; 3] }
    }
}

fn create_lab() -> anyhow::Result<Lab> {
    let mut lab = Lab::default();
    lab.parts.backbones.register::<ConvNetConfig>("conv-net", |config| Box::new(config));
    let settings = ["model.backbone.kind=conv-net", "model.backbone.channels=[16, 32, 64]"];
    lab.add_ablation("stock-backbone", "A backbone of candle-nn layers", &settings)?;
    Ok(lab)
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    Ok(create_lab()?.run())
}

#[cfg(test)]
mod tests;

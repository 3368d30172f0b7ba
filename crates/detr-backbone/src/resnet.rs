//! ResNet (He et al. 2016) as torchvision builds and names it, with every batch norm frozen.

use crate::backbone::{Backbone, BackboneConfig};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Epilogue, Window};
use detr_nn::{Conv2d, FeatureMap, Level, Pass, SettingEffect, frozen, init};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The paper's backbone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ResNetConfig {
    /// 18, 34, 50 or 101.
    pub depth: usize,
    /// DC5: the last stage uses dilation in place of its stride, which doubles the resolution.
    pub dilated: bool,
    /// The number of leading stages that are frozen. The stem counts as the first of five.
    pub frozen_stages: usize,
    /// `imagenet` for torchvision's weights, `none`, or the Hub id or path of a timm ResNet.
    pub pretrained: String,
}

impl Default for ResNetConfig {
    fn default() -> Self {
        Self { depth: 50, dilated: false, frozen_stages: 2, pretrained: "imagenet".into() }
    }
}

impl BackboneConfig for ResNetConfig {
    fn build(&self, vb: VarBuilder) -> Result<Box<dyn Backbone>> {
        let (block_counts, is_bottleneck) = match self.depth {
            18 => ([2, 2, 2, 2], false),
            34 => ([3, 4, 6, 3], false),
            50 => ([3, 4, 6, 3], true),
            101 => ([3, 4, 23, 3], true),
            other => bail!("`model.backbone.depth` must be 18, 34, 50 or 101, got {other}"),
        };
        let get_builder =
            |stage| if stage < self.frozen_stages { frozen(vb.clone()) } else { vb.clone() };
        let stem = build_conv_bn(
            3,
            64,
            Window::new(7, 2),
            get_builder(0).pp("conv1"),
            get_builder(0).pp("bn1"),
        )?;

        let mut level = Level { channels: 64, stride: 4 };
        let mut stages = Vec::new();
        for (stage, block_count) in (1..).zip(block_counts) {
            let (width, is_dilated) = (32 << stage, self.dilated && stage == 4);
            let mut blocks = Vec::new();
            for index in 0..block_count {
                let stride = if index == 0 && stage > 1 && !is_dilated { 2 } else { 1 };
                // As in torchvision, the first block keeps the previous stage's dilation.
                let window = Window {
                    kernel_size: 3,
                    stride,
                    dilation: if is_dilated && index > 0 { 2 } else { 1 },
                };
                let pointwise = Window::new(1, 1);
                let layers: &[_] = match is_bottleneck {
                    true => &[(width, pointwise), (width, window), (4 * width, pointwise)],
                    false => &[(width, window), (width, Window { stride: 1, ..window })],
                };
                blocks.push(Arc::new(Block::new(
                    level.channels,
                    layers,
                    stride,
                    index + 1 == block_count,
                    get_builder(stage).pp(format!("layer{stage}.{index}")),
                )?));
                level =
                    Level { channels: layers[layers.len() - 1].0, stride: level.stride * stride };
            }
            stages.push((blocks, level));
        }
        Ok(Box::new(ResNet { stem, stages }))
    }

    fn pretrained(&self) -> Option<String> {
        match self.pretrained.as_str() {
            "none" => None,
            "imagenet" => Some(format!("timm/resnet{}.tv_in1k", self.depth)),
            source => Some(source.into()),
        }
    }

    fn get_frozen_stages_key(&self) -> Option<&'static str> {
        Some("frozen_stages")
    }

    fn get_setting_effect(&self, key: &str) -> SettingEffect {
        match key {
            "pretrained" | "frozen_stages" => SettingEffect::Compatible,
            "depth" => SettingEffect::ReplacesBackbone,
            _ => SettingEffect::ChangesArchitecture,
        }
    }

    fn list_exportable_keys(&self) -> &'static [&'static str] {
        &["depth", "dilated", "frozen_stages", "pretrained"]
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct ResNet {
    stem: Conv2d,
    stages: Vec<(Vec<Arc<Block>>, Level)>,
}

impl Backbone for ResNet {
    fn levels(&self) -> Vec<Level> {
        self.stages.iter().map(|&(_, level)| level).collect()
    }

    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>> {
        let mut x = ops::to_compute_dtype(&images.values)?;
        x = ops::max_pool(&self.stem.forward_fused(&x, Epilogue::RELU)?)?;
        let mut feature_maps = Vec::new();
        for (blocks, _) in &self.stages {
            for block in blocks {
                let block = block.clone();
                x = pass.run_block(move |_| block.forward(&x))?;
            }
            feature_maps.push(images.derive(x.clone())?);
        }
        Ok(feature_maps)
    }
}

/// A residual block: a basic block of two convolutions, or a bottleneck of three.
struct Block {
    convs: Vec<Conv2d>,
    downsample: Option<Conv2d>,
}

impl Block {
    fn new(
        inputs: usize,
        layers: &[(usize, Window)],
        stride: usize,
        is_last_in_stage: bool,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (mut convs, mut channels) = (Vec::new(), inputs);
        for (number, &(outputs, window)) in (1..).zip(layers) {
            let [conv, norm] = ["conv", "bn"].map(|name| vb.pp(format!("{name}{number}")));
            // Any op may read a stage's output, so it stays f32. So does the input of a 3x3
            // convolution with stride 1, which would convert it back to f32.
            let next = layers.get(number).map(|(_, next)| next);
            let allows_bf16_output =
                next.map_or(!is_last_in_stage, |next| next.kernel_size == 1 || next.stride > 1);
            convs.push(
                build_conv_bn(channels, outputs, window, conv, norm)?
                    .feeding_layers(allows_bf16_output),
            );
            channels = outputs;
        }
        let downsample = (stride > 1 || channels != inputs).then(|| {
            build_conv_bn(
                inputs,
                channels,
                Window::new(1, stride),
                vb.pp("downsample.0"),
                vb.pp("downsample.1"),
            )
        });
        Ok(Self {
            convs,
            downsample: downsample.transpose()?.map(|conv| conv.feeding_layers(true)),
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = &if self.downsample.is_some() { ops::share_bf16_copy(x)? } else { x.clone() };
        let identity =
            self.downsample.as_ref().map_or_else(|| Ok(x.clone()), |conv| conv.forward(x))?;
        self.convs.iter().enumerate().try_fold(x.clone(), |x, (index, conv)| {
            let is_last = index + 1 == self.convs.len();
            conv.forward_fused(
                &x,
                Epilogue { skip: is_last.then_some(&identity), ..Epilogue::RELU },
            )
        })
    }
}

fn build_conv_bn(
    inputs: usize,
    outputs: usize,
    window: Window,
    conv: VarBuilder,
    norm: VarBuilder,
) -> Result<Conv2d> {
    Conv2d::new(inputs, outputs, window, init::kaiming(outputs * window.kernel_size.pow(2)), conv)?
        .with_frozen_norm(norm)
}

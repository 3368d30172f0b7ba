//! DINOv2's vision transformer (Oquab et al. 2024), with registers (Darcet et al. 2024) and
//! RF-DETR's windowed attention.

mod embedding;
mod layer;
mod positions;
mod pretrained;

use crate::backbone::{Backbone, BackboneConfig};
use candle_core::{Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use detr_nn::{FeatureMap, LayerNorm, Level, Pass, SettingEffect, frozen};
use embedding::Embedding;
use layer::Layer;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

const INITIALISER: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// A vision transformer. The default is `facebook/dinov2-small`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[doc(alias = "Dinov2")]
pub struct VitConfig {
    /// The embedding width: 384, 768, 1024 and 1536 in DINOv2's four sizes.
    pub width: usize,
    /// The width of one attention head.
    pub head_width: usize,
    /// The hidden width of each feed-forward network, as a multiple of `width`.
    pub mlp_ratio: usize,
    /// Whether the feed-forward networks are SwiGLUs of two thirds that width, as in DINOv2's giant.
    pub swiglu: bool,
    /// The side of a patch, in pixels. It is the stride of every feature map.
    pub patch_size: usize,
    /// The side of the table of position embeddings, which is interpolated to each image's grid.
    pub positions: usize,
    /// Whether that interpolation is antialiased.
    pub antialias: bool,
    /// The number of register tokens.
    pub registers: usize,
    /// The layers whose outputs are the feature maps, in ascending order and counted from 1. The
    /// last of them ends the network.
    pub outputs: Vec<usize>,
    /// Attention stays within each of `windows` x `windows` parts of the image, except in the
    /// layers that follow one of `outputs`.
    pub windows: usize,
    /// The number of leading stages that are frozen: the embeddings, and then each layer.
    pub frozen_stages: usize,
    /// `dinov2` for the released model of this width, `none`, or the Hub id or path of a DINOv2 in
    /// transformers' layout.
    pub pretrained: String,
}

impl Default for VitConfig {
    fn default() -> Self {
        Self {
            width: 384,
            head_width: 64,
            mlp_ratio: 4,
            swiglu: false,
            patch_size: 14,
            positions: 37,
            antialias: false,
            registers: 0,
            outputs: vec![3, 6, 9, 12],
            windows: 1,
            frozen_stages: 0,
            pretrained: "dinov2".into(),
        }
    }
}

impl VitConfig {
    fn count_layers(&self) -> usize {
        self.outputs.last().copied().unwrap_or(0)
    }

    fn check(&self) -> Result<()> {
        let ranges = [
            ("width", self.width, 1..=1 << 14),
            ("mlp_ratio", self.mlp_ratio, 1..=64),
            ("patch_size", self.patch_size, 1..=64),
            ("positions", self.positions, 1..=1024),
            ("registers", self.registers, 0..=1024),
            ("windows", self.windows, 1..=16),
        ];
        for (key, value, range) in ranges {
            if !range.contains(&value) {
                bail!(
                    "`model.backbone.{key}` must be from {} to {}, got {value}",
                    range.start(),
                    range.end()
                );
            }
        }
        let Self { width, head_width, outputs, .. } = self;
        if !width.is_multiple_of(*head_width) {
            bail!("`model.backbone.head_width` must divide the width {width}, got {head_width}");
        } else if !outputs.is_sorted_by(|a, b| a < b)
            || outputs.contains(&0)
            || !(1..=256).contains(&self.count_layers())
        {
            bail!(
                "`model.backbone.outputs` must list ascending layers from 1 to 256, got {outputs:?}"
            );
        }
        Ok(())
    }
}

fn build_norm(width: usize, vb: VarBuilder) -> Result<LayerNorm> {
    Ok(LayerNorm::new(width, vb)?.with_epsilon(1e-6))
}

impl BackboneConfig for VitConfig {
    fn build(&self, vb: VarBuilder) -> Result<Box<dyn Backbone>> {
        self.check()?;
        let get_builder =
            |stage| if stage < self.frozen_stages { frozen(vb.clone()) } else { vb.clone() };
        let build_layer = |index| {
            Layer::new(self, index, get_builder(index + 1).pp("layers").pp(index)).map(Arc::new)
        };
        Ok(Box::new(Vit {
            embedding: Embedding::new(self, get_builder(0).pp("embedding"))?,
            layers: (0..self.count_layers()).map(build_layer).collect::<Result<_>>()?,
            norm: build_norm(self.width, get_builder(self.count_layers()).pp("norm"))?,
            config: self.clone(),
        }))
    }

    fn pretrained(&self) -> Option<String> {
        match self.pretrained.as_str() {
            "none" => None,
            "dinov2" => Some(pretrained::get_hub_id(self)),
            source => Some(source.into()),
        }
    }

    fn convert_pretrained(
        &self,
        tensors: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        self.import_tensors(tensors)
    }

    fn get_frozen_stages_key(&self) -> Option<&'static str> {
        Some("frozen_stages")
    }

    fn count_later_layers(&self, name: &str) -> usize {
        let mut segments = name.split('.');
        match (segments.next(), segments.next().map(str::parse::<usize>)) {
            (Some("embedding"), _) => self.count_layers(),
            (_, Some(Ok(index))) => self.count_layers().saturating_sub(index + 1),
            _ => 0,
        }
    }

    fn get_setting_effect(&self, key: &str) -> SettingEffect {
        match key {
            "pretrained" | "frozen_stages" => SettingEffect::Compatible,
            "outputs" | "windows" | "antialias" => SettingEffect::ChangesArchitecture,
            _ => SettingEffect::ReplacesBackbone,
        }
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Vit {
    embedding: Embedding,
    layers: Vec<Arc<Layer>>,
    /// Applies to each output.
    norm: LayerNorm,
    config: VitConfig,
}

impl Backbone for Vit {
    fn levels(&self) -> Vec<Level> {
        let VitConfig { width, patch_size, outputs, .. } = &self.config;
        vec![Level { channels: *width, stride: *patch_size }; outputs.len()]
    }

    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>> {
        let (mut x, layout) = self.embedding.forward(&images.values)?;
        let mut feature_maps = Vec::new();
        for (number, layer) in (1..).zip(&self.layers) {
            let layer = layer.clone();
            x = pass.run_block(move |_| layer.forward(&x))?;
            if self.config.outputs.contains(&number) {
                feature_maps.push(images.derive(self.norm.forward(&layout.merge_windows(&x)?)?)?);
            }
        }
        Ok(feature_maps)
    }
}

//! The paper's mask head: an FPN-style CNN that upsamples through the backbone's feature maps.

use crate::attention_maps::AttentionMaps;
use crate::box_maps::{self, BoxMaps};
use crate::head::{MaskHead, MaskHeadConfig, MaskInputs};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_core::Part;
use detr_nn::ops::{self, Epilogue, Window};
use detr_nn::{Conv2d, GroupNorm, Level, Linear, Query, init};
use serde::{Deserialize, Serialize};

/// Every convolution is 3x3 with stride 1.
const WINDOW: Window = Window::new(3, 1);
/// The number of queries that are processed together, which bounds the memory use of inference.
const QUERY_CHUNK_SIZE: usize = 16;

/// The config of the paper's mask head.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[doc(alias = "MaskHeadSmallConv")]
pub struct FpnConfig {
    /// The per-query input, which conditions the head on one object.
    pub maps: Maps,
    /// The channel count at each resolution, from coarse to fine.
    pub channels: Vec<usize>,
}

/// The source of the mask head's per-query input maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Maps {
    /// Learned attention over the encoder's output, as in the paper. It needs a large data set.
    Attention,
    /// Fixed functions of the predicted box, which are also added at every resolution.
    Box,
}

impl Default for FpnConfig {
    fn default() -> Self {
        Self { maps: Maps::Attention, channels: vec![128, 64, 32, 16] }
    }
}

impl MaskHeadConfig for FpnConfig {
    fn build(
        &self,
        levels: &[Level],
        width: usize,
        head_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn MaskHead>> {
        if !(1..=levels.len()).contains(&self.channels.len()) {
            bail!(
                "`model.masks.channels` must have 1 to {} entries, one per backbone level, got {:?}",
                levels.len(),
                self.channels
            );
        }
        let uses_box_maps = self.maps == Maps::Box;
        let input_channels =
            width + if uses_box_maps { box_maps::INPUT_CHANNELS } else { head_count };
        let mut stages = Vec::new();
        for (index, (&[in_channels, out_channels], level)) in
            self.channels.array_windows().zip(levels.iter().rev().skip(1)).enumerate()
        {
            let vb = vb.pp("climbs").pp(index);
            let build_projection = |fan_in, name| {
                Linear::with_init(
                    fan_in,
                    in_channels,
                    kaiming_uniform(fan_in),
                    init::ZEROS,
                    vb.pp(name),
                )
            };
            stages.push(UpsamplingStage {
                lateral: build_projection(level.channels, "adapter")?,
                box_projection: uses_box_maps
                    .then(|| build_projection(box_maps::GEOMETRY_CHANNELS, "guide"))
                    .transpose()?,
                block: ConvBlock::new(in_channels, out_channels, vb)?,
            });
        }
        Ok(Box::new(Fpn {
            attention: (!uses_box_maps)
                .then(|| AttentionMaps::new(width, head_count, vb.pp("attention")))
                .transpose()?,
            input_weight: vb.get_with_hints(
                (input_channels, 3, 3, input_channels),
                "entry.conv.weight",
                kaiming_uniform(9 * input_channels),
            )?,
            input_bias: vb.get_with_hints(input_channels, "entry.conv.bias", init::ZEROS)?,
            input_norm: build_norm(input_channels, vb.pp("entry.norm"))?,
            reduction: ConvBlock::new(input_channels, self.channels[0], vb.pp("narrow"))?,
            stages,
            output_conv: build_conv(self.channels[self.channels.len() - 1], 1, vb.pp("exit"))?,
        }))
    }

    fn fit_to_level_count(&self, part: &mut Part, level_count: usize) {
        let excess_count = self.channels.len().saturating_sub(level_count);
        let channels = self.channels[excess_count..].iter().map(|&channels| channels as i64);
        part.settings.insert("channels".into(), channels.collect::<Vec<_>>().into());
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Fpn {
    /// `None` with [`Maps::Box`].
    attention: Option<AttentionMaps>,
    /// The first convolution, whose input channels are the image features, then the query's maps.
    input_weight: Tensor,
    input_bias: Tensor,
    input_norm: GroupNorm,
    /// Reduces the channel count to `channels[0]`.
    reduction: ConvBlock,
    stages: Vec<UpsamplingStage>,
    output_conv: Conv2d,
}

/// Upsamples to the next finer level of the backbone, adds that level, and applies a convolution.
struct UpsamplingStage {
    /// The lateral connection: a 1x1 convolution of the backbone's feature map.
    lateral: Linear,
    /// A 1x1 convolution of the box's geometry maps, with [`Maps::Box`].
    box_projection: Option<Linear>,
    block: ConvBlock,
}

impl MaskHead for Fpn {
    fn forward(&self, inputs: MaskInputs, queries: &[Query]) -> Result<Tensor> {
        // A convolution is linear, so the terms that depend only on the image are computed once per
        // image instead of once per query.
        let features = &ops::to_compute_dtype(&inputs.projected.values)?;
        let (width, input_channels) = (features.dim(3)?, self.input_weight.dim(3)?);
        let feature_weight = self.input_weight.narrow(3, 0, width)?;
        let map_weight =
            self.input_weight.narrow(3, width, input_channels - width)?.contiguous()?;
        let bias = Some(&self.input_bias);
        let image_term =
            ops::conv2d(features, &feature_weight, WINDOW, None, bias, Epilogue::default())?;
        let stages = self.stages.iter().zip(inputs.levels.iter().rev().skip(1));
        let laterals = (stages.clone())
            .map(|(stage, level)| stage.lateral.forward(&ops::to_compute_dtype(&level.values)?))
            .collect::<Result<Vec<_>>>()?;

        let forward_chunk = |queries: &[Query]| {
            let image_indices: Vec<_> = queries.iter().map(|query| query.image).collect();
            let (maps, box_maps) = match &self.attention {
                Some(attention) => (attention.forward(inputs, queries)?, None),
                None => {
                    let box_maps = BoxMaps::new(inputs, queries)?;
                    (box_maps.compute_input(inputs.memory)?, Some(box_maps))
                }
            };
            let query_term =
                ops::conv2d(&maps, &map_weight, WINDOW, None, None, Epilogue::default())?;
            let mut x = ops::add_upsampled(&query_term, &image_term, &image_indices)?;
            x = self.reduction.forward(&self.input_norm.forward_relu(&x)?)?;
            let mut finest_level = inputs.projected;
            for ((stage, level), lateral) in stages.clone().zip(&laterals) {
                x = ops::add_upsampled(&x, lateral, &image_indices)?;
                if let (Some(projection), Some(box_maps)) = (&stage.box_projection, &box_maps) {
                    x = projection.forward_fused(
                        &box_maps.compute_geometry(level)?,
                        Epilogue { skip: Some(&x), ..Epilogue::default() },
                    )?;
                }
                (x, finest_level) = (stage.block.forward(&x)?, level);
            }
            let prior = box_maps.map(|maps| maps.compute_prior(finest_level)).transpose()?;
            let logits = self
                .output_conv
                .forward_fused(&x, Epilogue { skip: prior.as_ref(), ..Epilogue::default() })?;
            ops::to_full_precision(&logits)?.squeeze(3)
        };
        let chunks = queries.chunks(QUERY_CHUNK_SIZE).map(forward_chunk);
        Tensor::cat(&chunks.collect::<Result<Vec<_>>>()?, 0)
    }
}

/// A 3x3 convolution, group normalisation and ReLU.
struct ConvBlock {
    conv: Conv2d,
    norm: GroupNorm,
}

impl ConvBlock {
    fn new(in_channels: usize, out_channels: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            conv: build_conv(in_channels, out_channels, vb.pp("conv"))?,
            norm: build_norm(out_channels, vb.pp("norm"))?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward_relu(&self.conv.forward(x)?)
    }
}

/// PyTorch's `kaiming_uniform_(a=1)`, the authors' initialisation of this head.
fn kaiming_uniform(fan_in: usize) -> candle_nn::Init {
    init::uniform((3.0 / fan_in as f64).sqrt())
}

fn build_conv(in_channels: usize, out_channels: usize, vb: VarBuilder) -> Result<Conv2d> {
    Conv2d::new(in_channels, out_channels, WINDOW, kaiming_uniform(9 * in_channels), vb.clone())?
        .with_bias(init::ZEROS, vb)
}

/// Builds a group norm with `gcd(channels, 8)` groups.
fn build_norm(channels: usize, vb: VarBuilder) -> Result<GroupNorm> {
    GroupNorm::new(channels, 1 << channels.trailing_zeros().min(3), vb)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fitting_to_fewer_levels_drops_leading_channels() {
        for (level_count, expected) in [(2, vec![32, 16]), (5, vec![128, 64, 32, 16])] {
            let mut part = Part::new("fpn");
            FpnConfig::default().fit_to_level_count(&mut part, level_count);
            assert_eq!(part, Part::new("fpn").with("channels", expected));
        }
    }
}

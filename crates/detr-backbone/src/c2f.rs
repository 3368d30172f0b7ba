use crate::neck::{Neck, NeckConfig};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Window};
use detr_nn::{Conv2d, FeatureMap, LayerNorm, Level, Pass, init};
use serde::{Deserialize, Serialize};

const MAX_BLOCK_COUNT: usize = 64;

/// The projector of LW-DETR and RF-DETR: YOLOv8's C2f block on the concatenation of the trailing
/// feature maps that share a stride, such as the layers of a vision transformer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[doc(alias = "projector")]
pub struct C2fConfig {
    /// The number of blocks, each of two 3x3 convolutions at half the transformer's width.
    pub blocks: usize,
}

impl Default for C2fConfig {
    fn default() -> Self {
        Self { blocks: 3 }
    }
}

impl NeckConfig for C2fConfig {
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>> {
        let Some(inputs) = levels.chunk_by(|a, b| a.stride == b.stride).next_back() else {
            bail!("the backbone must return at least one feature map")
        };
        if self.blocks > MAX_BLOCK_COUNT {
            bail!("`model.neck.blocks` must be at most {MAX_BLOCK_COUNT}, got {}", self.blocks);
        }
        let (channel_count, half) = (inputs.iter().map(|level| level.channels).sum(), width / 2);
        let build_block = |index: usize| {
            let [first, second] = [0, 1]
                .map(|layer| ConvLayer::new([half, half], 3, vb.pp("blocks").pp(index).pp(layer)));
            Ok([first?, second?])
        };
        Ok(Box::new(C2f {
            input: ConvLayer::new([channel_count, 2 * half], 1, vb.pp("input"))?,
            blocks: (0..self.blocks).map(build_block).collect::<Result<_>>()?,
            output: ConvLayer::new([(2 + self.blocks) * half, width], 1, vb.pp("output"))?,
            norm: LayerNorm::new(width, vb.pp("norm"))?.with_epsilon(1e-6),
            input_count: inputs.len(),
            stride: inputs[0].stride,
        }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

/// A convolution, a layer norm over the channels, and a SiLU.
struct ConvLayer(Conv2d, LayerNorm);

impl ConvLayer {
    fn new([inputs, outputs]: [usize; 2], kernel_size: usize, vb: VarBuilder) -> Result<Self> {
        let initialiser = init::by_fan_in(inputs * kernel_size.pow(2));
        let conv =
            Conv2d::new(inputs, outputs, Window::new(kernel_size, 1), initialiser, vb.pp("conv"))?;
        Ok(Self(conv, LayerNorm::new(outputs, vb.pp("norm"))?))
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::silu(&self.1.forward(&self.0.forward(&ops::to_compute_dtype(x)?)?)?)
    }
}

struct C2f {
    input: ConvLayer,
    blocks: Vec<[ConvLayer; 2]>,
    output: ConvLayer,
    norm: LayerNorm,
    input_count: usize,
    stride: usize,
}

impl Neck for C2f {
    fn list_strides(&self) -> Vec<usize> {
        vec![self.stride]
    }

    fn count_input_levels(&self) -> Option<usize> {
        Some(self.input_count)
    }

    fn forward(&self, feature_maps: &[FeatureMap], _: &mut Pass) -> Result<Vec<FeatureMap>> {
        let Some(start) = feature_maps.len().checked_sub(self.input_count) else {
            bail!("the backbone returned too few feature maps: {}", feature_maps.len())
        };
        let inputs: Vec<_> = feature_maps[start..].iter().map(|map| &map.values).collect();
        let projected = ops::to_full_precision(&self.input.forward(&Tensor::cat(&inputs, 3)?)?)?;
        let half = projected.dim(3)? / 2;
        let (mut x, mut branches) = (projected.narrow(3, half, half)?, vec![projected]);
        for [first, second] in &self.blocks {
            x = second.forward(&first.forward(&x)?)?;
            branches.push(ops::to_full_precision(&x)?);
        }
        let fused = self.output.forward(&Tensor::cat(&branches, 3)?)?;
        Ok(vec![feature_maps[start].derive(self.norm.forward(&fused)?)?])
    }
}

use crate::neck::{Neck, NeckConfig};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Window};
use detr_nn::{Conv2d, FeatureMap, GroupNorm, Level, Pass, init};
use serde::{Deserialize, Serialize};

const MAX_LEVEL_COUNT: usize = 8;

/// The neck of Deformable DETR (Zhu et al. 2021): a 1x1 convolution and a group norm on each of the
/// last feature maps, and a strided 3x3 convolution for each coarser level.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MultiScaleConfig {
    /// The number of trailing feature maps of the backbone that become levels.
    pub inputs: usize,
    /// The number of further levels, each at twice the stride of the previous one.
    pub extra_levels: usize,
    /// The number of groups of each group norm.
    pub groups: usize,
}

impl Default for MultiScaleConfig {
    fn default() -> Self {
        Self { inputs: 3, extra_levels: 1, groups: 32 }
    }
}

impl NeckConfig for MultiScaleConfig {
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>> {
        let Self { inputs, extra_levels, groups } = *self;
        if !(1..=levels.len()).contains(&inputs) {
            let count = levels.len();
            bail!(
                "`model.neck.inputs` must be from 1 to the backbone's {count} levels, got {inputs}"
            );
        } else if extra_levels > MAX_LEVEL_COUNT {
            bail!(
                "`model.neck.extra_levels` must be at most {MAX_LEVEL_COUNT}, got {extra_levels}"
            );
        } else if groups == 0 || !width.is_multiple_of(groups) {
            bail!("`model.neck.groups` must divide the transformer's width {width}, got {groups}");
        }
        let sources = &levels[levels.len() - inputs..];
        let (mut branches, mut previous) = (Vec::new(), sources[inputs - 1]);
        for index in 0..inputs + extra_levels {
            let (source, window) = match sources.get(index) {
                Some(&source) => (source, Window::new(1, 1)),
                None => (previous, Window::new(3, 2)),
            };
            let (vb, area) = (vb.pp("levels").pp(index), window.kernel_size.pow(2));
            let initialiser = init::xavier(area * source.channels, area * width);
            let stride = source.stride * window.stride;
            branches.push(Branch {
                conv: Conv2d::new(source.channels, width, window, initialiser, vb.pp("conv"))?
                    .with_bias(init::ZEROS, vb.pp("conv"))?,
                norm: GroupNorm::new(width, groups, vb.pp("norm"))?,
                stride,
            });
            if index >= inputs {
                previous = Level { channels: width, stride };
            }
        }
        Ok(Box::new(MultiScale { branches, input_count: inputs }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Branch {
    conv: Conv2d,
    norm: GroupNorm,
    stride: usize,
}

impl Branch {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::to_full_precision(&self.norm.forward(&self.conv.forward(x)?)?)
    }
}

struct MultiScale {
    branches: Vec<Branch>,
    input_count: usize,
}

impl Neck for MultiScale {
    fn list_strides(&self) -> Vec<usize> {
        self.branches.iter().map(|branch| branch.stride).collect()
    }

    fn count_input_levels(&self) -> Option<usize> {
        Some(self.input_count)
    }

    fn forward(&self, feature_maps: &[FeatureMap], _: &mut Pass) -> Result<Vec<FeatureMap>> {
        let Some(start) = feature_maps.len().checked_sub(self.input_count) else {
            bail!("the backbone returned too few feature maps: {}", feature_maps.len())
        };
        let mut levels = Vec::new();
        for (source, branch) in feature_maps[start..].iter().zip(&self.branches) {
            levels.push(source.derive(branch.forward(&source.values)?)?);
        }
        let mut x = feature_maps[feature_maps.len() - 1].values.clone();
        for branch in &self.branches[self.input_count..] {
            x = branch.forward(&x)?;
            // The finest input's padding mask is the closest to that of the images.
            levels.push(feature_maps[start].derive(x.clone())?);
        }
        Ok(levels)
    }

    fn forward_mixed_precision(
        &self,
        feature_maps: &[FeatureMap],
        pass: &mut Pass,
    ) -> Result<Vec<FeatureMap>> {
        self.forward(feature_maps, pass)
    }
}

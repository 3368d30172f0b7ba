use crate::neck::{Neck, NeckConfig};
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Level, Linear, Pass, init, ops};
use serde::{Deserialize, Serialize};

/// The paper's neck: a 1x1 convolution from the last feature map to the transformer's width.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[doc(alias = "input_proj")]
pub struct ProjectionConfig {
    /// Whether the result is upsampled and added to a projection of the previous feature map. That
    /// projection is initialised to zero, so fine-tuning can add it. A recipe sets this with
    /// `model.fused_maps`.
    #[serde(skip)]
    pub has_lateral: bool,
}

impl NeckConfig for ProjectionConfig {
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>> {
        let (lateral, last, stride) = match (levels, self.has_lateral) {
            ([], _) => bail!("the backbone must return at least one feature map"),
            ([.., last], false) => (None, last, last.stride),
            ([.., previous, last], true) if previous.stride < last.stride => {
                let (zeros, vb) = (init::ZEROS, vb.pp("finer"));
                let lateral = Linear::with_init(previous.channels, width, zeros, zeros, vb)?;
                (Some(lateral), last, previous.stride)
            }
            _ => bail!(
                "`model.fused_maps` needs a backbone whose last two feature maps have increasing strides, got {:?}",
                Vec::from_iter(levels.iter().map(|level| level.stride))
            ),
        };
        Ok(Box::new(Projection { linear: Linear::new(last.channels, width, vb)?, lateral, stride }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Projection {
    linear: Linear,
    lateral: Option<Linear>,
    stride: usize,
}

impl Neck for Projection {
    fn list_strides(&self) -> Vec<usize> {
        vec![self.stride]
    }

    fn count_input_levels(&self) -> Option<usize> {
        Some(1 + usize::from(self.lateral.is_some()))
    }

    fn forward(&self, feature_maps: &[FeatureMap], _: &mut Pass) -> Result<Vec<FeatureMap>> {
        let (source, values) = match (feature_maps, &self.lateral) {
            ([.., last], None) => (last, self.linear.forward(&last.values)?),
            ([.., previous, last], Some(lateral)) => {
                let coarse = self.linear.forward(&last.values)?;
                let image_indices: Vec<_> = (0..coarse.dim(0)?).collect();
                let fine = lateral.forward(&previous.values)?;
                (previous, ops::add_upsampled(&coarse, &fine, &image_indices)?)
            }
            _ => bail!("the backbone returned too few feature maps: {}", feature_maps.len()),
        };
        Ok(vec![source.derive(ops::to_full_precision(&values)?)?])
    }

    fn forward_mixed_precision(
        &self,
        feature_maps: &[FeatureMap],
        pass: &mut Pass,
    ) -> Result<Vec<FeatureMap>> {
        self.forward(feature_maps, pass)
    }
}

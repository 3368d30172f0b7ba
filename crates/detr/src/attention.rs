use crate::error::{Error, Result};
use crate::model::Output;
use crate::predictor::{Prediction, Predictor};
use crate::weights::TensorFile;
use candle_core::{DType, Device, Tensor};
use detr_core::Size;
use detr_data::RgbImage;
use detr_nn::{AttentionSite, Branch};
use ndarray::Array3;
use std::path::Path;

/// The version of the file that [`AttentionWeights::write_file`] writes.
const FORMAT: u32 = 1;

/// The attention weights for one image.
#[derive(Clone, Debug)]
pub struct AttentionWeights {
    /// The prediction of the same forward pass. A detection's `query` is its row in a
    /// cross-attention map.
    pub prediction: Prediction,
    /// The size of the first feature map of the transformer. Its tokens are in row-major order.
    pub grid: Size,
    /// The size of each feature map of the transformer. Their tokens are concatenated in this order.
    pub level_sizes: Vec<Size>,
    /// The requested sites.
    pub sites: Vec<AttentionSite>,
    /// For each of `sites`, `[heads, queries, keys]`. Each row sums to one.
    pub maps: Vec<Array3<f32>>,
}

impl AttentionWeights {
    /// Writes the maps to the safetensors file `path`, which it replaces, under names such as
    /// `decoder.5.cross_attention`. The metadata key `detr` has `level_sizes`, as JSON.
    pub fn write_file(&self, path: &Path) -> Result<()> {
        let to_entry = |(&site, map): (&AttentionSite, &Array3<f32>)| {
            let tensor =
                Tensor::from_iter(map.iter().copied(), &Device::Cpu)?.reshape(map.dim())?;
            Ok((Branch::Attention(site).to_string(), tensor))
        };
        let tensors = self.sites.iter().zip(&self.maps).map(to_entry).collect::<Result<_>>()?;
        TensorFile::write(
            path,
            FORMAT,
            &serde_json::json!({ "level_sizes": self.level_sizes }),
            &tensors,
        )
    }
}

impl Predictor {
    /// Predicts on `image`, and returns the attention weights at `sites`. No other method computes them.
    #[doc(alias = "output_attentions")]
    pub fn attention(&self, image: &RgbImage, sites: &[AttentionSite]) -> Result<AttentionWeights> {
        let mut pass = self.get_zero_ablation().create_pass().with_attention_recording(sites);
        let (prediction, Output { level_sizes, .. }) = self.predict_untiled(image, &mut pass)?;
        let read_map = |&site| {
            let weights = pass
                .get_attention_weights(site)
                .ok_or_else(|| Error::Invalid(format!("the model has no attention at {site:?}")))?;
            let (_, heads, queries, keys) = weights.dims4()?;
            let values = weights.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
            Array3::from_shape_vec((heads, queries, keys), values)
                .map_err(|error| Error::Invalid(error.to_string()))
        };
        let maps = sites.iter().map(read_map).collect::<Result<_>>()?;
        Ok(AttentionWeights {
            prediction,
            grid: level_sizes[0],
            level_sizes,
            sites: sites.into(),
            maps,
        })
    }
}

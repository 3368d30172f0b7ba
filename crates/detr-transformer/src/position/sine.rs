use super::traits::{PositionConfig, PositionEncoding};
use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::{Padding, ops};
use serde::{Deserialize, Serialize};

/// The paper's sine encoding of coordinates normalised by each image's unpadded size. The first half
/// of the channels encodes y, and the second half x.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SineConfig {
    /// The ratio of the longest wavelength to the shortest, which is the size of the image.
    pub temperature: f64,
    /// Whether a token's coordinate is that of its centre, as in Deformable DETR, and not of its far edge.
    pub centred: bool,
}

impl Default for SineConfig {
    fn default() -> Self {
        Self { temperature: 10_000.0, centred: false }
    }
}

impl PositionConfig for SineConfig {
    fn build(&self, width: usize, _: usize, vb: VarBuilder) -> Result<Box<dyn PositionEncoding>> {
        let frequencies = compute_frequencies(width, self.temperature)?;
        Ok(Box::new(Sine {
            frequencies,
            is_centred: self.centred,
            device: vb.device().clone(),
            dtype: vb.dtype(),
        }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

/// Returns the `width / 4` frequencies of one axis, in periods per image.
pub fn compute_frequencies(width: usize, temperature: f64) -> Result<Vec<f64>> {
    if !width.is_multiple_of(4) {
        bail!("`model.transformer.width` must be a multiple of 4 for a sine encoding, got {width}");
    } else if temperature <= 0.0 {
        bail!("the `temperature` of a sine encoding must be positive, got {temperature}");
    }
    let count = width / 4;
    Ok((0..count).map(|index| temperature.powf(-(index as f64) / count as f64)).collect())
}

struct Sine {
    frequencies: Vec<f64>,
    is_centred: bool,
    device: Device,
    dtype: DType,
}

impl PositionEncoding for Sine {
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>> {
        ops::encode_sine_positions(padding, &self.frequencies, self.is_centred, &self.device)?
            .to_dtype(self.dtype)
            .map(Some)
    }
}

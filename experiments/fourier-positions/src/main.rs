//! Learnable Fourier features (Li et al. 2021) as DETR's position encoding.
//!
//! `cargo run -p fourier-positions -- --ablation fourier-pos`

use candle_core::{Result, Tensor};
use candle_nn::{Init, Linear, Module, VarBuilder};
use detr_nn::Padding;
use detr_train::Lab;
use detr_transformer::{PositionConfig, PositionEncoding};
use serde::{Deserialize, Serialize};

/// The `[model.position]` table of a recipe.
#[derive(Serialize, Deserialize)]
struct FourierConfig {
    /// The standard deviation of the initial frequencies, in radians per image.
    bandwidth: f64,
}

impl PositionConfig for FourierConfig {
    fn build(
        &self,
        width: usize,
        _max_side: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn PositionEncoding>> {
        let initialiser = Init::Randn { mean: 0.0, stdev: self.bandwidth };
        Ok(Box::new(Fourier {
            frequencies: vb.get_with_hints((2, width / 2), "frequencies", initialiser)?,
            projection: candle_nn::linear(width / 2 * 2, width, vb.pp("mix"))?,
        }))
    }
}

/// Sinusoids in learned directions, followed by a linear layer. The paper's are axis-aligned.
struct Fourier {
    frequencies: Tensor,
    projection: Linear,
}

impl PositionEncoding for Fourier {
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>> {
        let (full, valid_sizes) = (padding.full, padding.distinct());
        let mut centres = Vec::new();
        for valid in valid_sizes {
            for token in 0..full.area() {
                centres.push(((token % full.width) as f32 + 0.5) / valid.width as f32);
                centres.push(((token / full.width) as f32 + 0.5) / valid.height as f32);
            }
        }
        let centres = Tensor::new(centres, self.frequencies.device())?.reshape(((), 2))?;
        let angles = centres.matmul(&self.frequencies)?;
        let features = Tensor::cat(&[angles.sin()?, angles.cos()?], 1)?;
        self.projection
            .forward(&features)?
            .reshape((valid_sizes.len(), full.height, full.width, ()))
            .map(Some)
    }
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut lab = Lab::default();
    lab.parts.positions.register::<FourierConfig>("fourier", |config| Box::new(config));
    let settings = ["model.position.kind=fourier", "model.position.bandwidth=4"];
    lab.add_ablation("fourier-pos", "Learnable Fourier features as positions", &settings)?;
    Ok(lab.run())
}

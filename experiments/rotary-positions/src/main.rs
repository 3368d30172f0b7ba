//! A two-dimensional rotary position encoding (Su et al. 2021), in plain candle ops.
//!
//! `cargo run -p rotary-positions -- --ablation rotary-pos`

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::Padding;
use detr_train::Lab;
use detr_transformer::{PositionConfig, PositionEncoding, QueryKeyTransform};
use serde::{Deserialize, Serialize};
use std::f32::consts::TAU;
use std::sync::Arc;

/// The `[model.position]` table of a recipe. The encoding has no parameters, so this is also the part.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Rotary {
    /// The frequencies are spaced geometrically from half a period per image towards this many.
    max_frequency: f32,
}

impl PositionConfig for Rotary {
    fn build(&self, _: usize, _: usize, _: VarBuilder) -> Result<Box<dyn PositionEncoding>> {
        if self.max_frequency <= 0.0 {
            bail!("`max_frequency` must be positive, got {}", self.max_frequency);
        }
        Ok(Box::new(*self))
    }

    /// It has no matrix products.
    fn is_fully_counted(&self) -> bool {
        true
    }
}

impl PositionEncoding for Rotary {
    /// Nothing is added to the tokens.
    fn encode(&self, _: &Padding) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn create_query_key_transform(&self, levels: &[Padding]) -> Result<Option<QueryKeyTransform>> {
        // The centre (x, y) of each token, normalised by the size of its unpadded image.
        let mut centres = Vec::new();
        for image in 0..levels[0].valid.len() {
            for Padding { full, valid } in levels {
                for token in 0..full.area() {
                    centres.push(((token % full.width) as f32 + 0.5) / valid[image].width as f32);
                    centres.push(((token / full.width) as f32 + 0.5) / valid[image].height as f32);
                }
            }
        }
        let encoding = *self;
        Ok(Some(Arc::new(move |x| encoding.rotate(x, &centres))))
    }
}

impl Rotary {
    /// Rotates channels `i` and `i + head_width / 2` of `x`, `[batch, tokens, heads, head_width]`,
    /// by an angle proportional to one coordinate of the token. `centres` is `[batch, tokens, 2]`.
    /// `candle_nn::rotary_emb::rope` does the same, but has no backward pass.
    fn rotate(&self, x: &Tensor, centres: &[f32]) -> Result<Tensor> {
        let (batch, token_count, _, head_width) = x.dims4()?;
        if !head_width.is_multiple_of(4) {
            bail!("rotary positions need `width / heads` to be a multiple of 4, got {head_width}");
        }
        let (pair_count, frequency_count) = (head_width / 2, head_width / 4);
        let frequencies = (0..frequency_count).map(|index| {
            0.5 * TAU * (2.0 * self.max_frequency).powf(index as f32 / frequency_count as f32)
        });
        let angles = Tensor::from_slice(centres, (batch, token_count, 2, 1), x.device())?
            .broadcast_mul(&Tensor::from_iter(frequencies, x.device())?)?
            .reshape((batch, token_count, 1, pair_count))?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let (real, imaginary) = (x.narrow(3, 0, pair_count)?, x.narrow(3, pair_count, pair_count)?);
        let rotated_real = (real.broadcast_mul(&cos)? - imaginary.broadcast_mul(&sin)?)?;
        let rotated_imaginary = (real.broadcast_mul(&sin)? + imaginary.broadcast_mul(&cos)?)?;
        Tensor::cat(&[rotated_real, rotated_imaginary], 3)
    }
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut lab = Lab::default();
    lab.parts.positions.register::<Rotary>("rotary", |config| Box::new(config));
    let settings = ["model.position.kind=rotary", "model.position.max_frequency=4"];
    lab.add_ablation("rotary-pos", "Rotary position encoding", &settings)?;
    Ok(lab.run())
}

#[cfg(test)]
mod tests;

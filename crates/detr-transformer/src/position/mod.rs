//! Spatial position encodings. Without one, the transformer is invariant to the order of its tokens.

mod learned;
mod sine;
mod traits;

pub use learned::LearnedConfig;
pub use sine::SineConfig;
pub(crate) use sine::compute_frequencies;
pub use traits::{PositionConfig, PositionEncoding, QueryKeyTransform};

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_core::Registry;
use detr_nn::Padding;
use serde::{Deserialize, Serialize};

/// Returns a registry of the built-in encodings: `sine`, `learned` and `none`.
pub fn create_position_registry() -> Registry<dyn PositionConfig> {
    let mut registry = Registry::<dyn PositionConfig>::new("position encoding");
    registry.register::<SineConfig>("sine", |config| Box::new(config));
    registry.register::<LearnedConfig>("learned", |config| Box::new(config));
    registry.register::<NoPositions>("none", |config| Box::new(config));
    registry
}

/// No spatial position encoding.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NoPositions {}

impl PositionConfig for NoPositions {
    fn build(&self, _: usize, _: usize, _: VarBuilder) -> Result<Box<dyn PositionEncoding>> {
        Ok(Box::new(*self))
    }

    fn encodes_positions(&self) -> bool {
        false
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

impl PositionEncoding for NoPositions {
    fn encode(&self, _: &Padding) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

//! Layers: ops with their parameters.

mod attention;
mod conv;
mod linear;
mod norm;

pub use attention::Attention;
pub use conv::Conv2d;
pub use linear::Linear;
pub use norm::{GroupNorm, LayerNorm};

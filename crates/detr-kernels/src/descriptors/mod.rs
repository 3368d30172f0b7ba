//! Plain values that describe a kernel call. The CPU kernels, the GPU kernels and the reference
//! implementations share them.

mod activation;
mod adamw;
mod attention;
mod deformable;
mod dropout;
mod input;
mod mask_loss;
mod muon;
mod padding;
mod resize;
mod window;

pub use activation::Activation;
pub use adamw::AdamWStep;
pub use attention::AttentionSizes;
pub use deformable::{DeformableSizes, TokenGrid};
pub use dropout::DropoutMask;
pub use input::{IMAGE_DEVIATIONS, IMAGE_MEANS, get_radians_per_token};
pub use mask_loss::MaskLoss;
pub use muon::MuonStep;
pub use padding::Padding;
pub use resize::{Interpolation, get_nearest_indices};
pub use window::Window;

/// The default `eps` of a norm: it is added to the variance under the square root.
pub const NORM_EPSILON: f64 = 1e-5;

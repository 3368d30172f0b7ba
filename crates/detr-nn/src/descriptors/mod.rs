//! The arguments that an op's entry passes to its CPU and GPU implementations. Those that hold no
//! tensor and need none are in [`detr_kernels::descriptors`].

mod attention;
mod dropout;
mod linear;
mod optimizer;

pub use attention::AttentionOptions;
pub use dropout::Dropout;
pub use linear::{Epilogue, LayerCache, LinearOp};
pub use optimizer::{MatrixUpdate, ParameterUpdate};

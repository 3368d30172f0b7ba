use super::Dropout;
use candle_core::Tensor;
use detr_kernels::cpu::linear::WeightCache;
use detr_kernels::descriptors::Window;
use detr_kernels::gpu;
use std::fmt;
use std::sync::Arc;

/// The elementwise ops that are fused into a linear layer or a convolution, after its bias:
/// `relu(dropout(y) + skip)`, each part optional.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// Applied first.
    pub dropout: Option<Dropout>,
    /// A skip (residual) connection, of the output's shape.
    pub skip: Option<&'a Tensor>,
    /// Applied last.
    pub relu: bool,
}

impl Epilogue<'_> {
    /// Only a ReLU.
    pub const RELU: Self = Self { dropout: None, skip: None, relu: true };
}

/// A layer's packed or converted weights, cached between calls. Clones of a layer share it.
#[derive(Clone, Default)]
pub struct LayerCache {
    pub cpu: WeightCache,
    pub gpu: Arc<gpu::LayerCache>,
}

impl fmt::Debug for LayerCache {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("LayerCache")
    }
}

/// One call of a linear layer or a convolution. A convolution is a linear layer over im2col
/// patches, so the two are one op.
pub struct LinearOp<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    /// `None` for a linear layer, and for a 1x1 convolution of stride 1.
    pub window: Option<Window>,
    pub scale: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub epilogue: Epilogue<'a>,
    pub output_shape: Vec<usize>,
    pub cache: Option<&'a LayerCache>,
    /// Whether only linear layers and convolutions read the output, which a CPU may then store in
    /// bf16.
    pub allows_bf16_output: bool,
}

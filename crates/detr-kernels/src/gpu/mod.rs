//! The GPU kernels: cuBLASLt for GEMMs, cuDNN for convolutions of a recurring shape, and the CUDA
//! code in `kernels/` for the rest. A buffer is a candle tensor, whose graph is never read.
//!
//! Each function of [`ops`] checks its operands, and returns an [`Op`] with its forward and backward
//! pass. Activations and their gradients are f32 or bf16. Parameters and their gradients are f32.
//!
//! The ops are written against a driver, which is CUDA itself or, for the tests, an emulation on the
//! host. Only the thin layer in `cuda/` needs a GPU to run.

mod conversion;
#[cfg(feature = "cuda")]
pub mod cuda;
mod driver;
#[cfg(feature = "emulated-gpu")]
mod emulation;
mod epilogue;
mod gradient;
mod launch;
mod op;
pub mod ops;
mod transfer;
mod usage;
mod weights;

#[cfg(feature = "emulated-gpu")]
pub use emulation::Emulation;
pub use epilogue::Epilogue;
pub use gradient::GradientBuffer;
pub use op::{Backward, Op};
pub use transfer::Download;
pub use usage::GpuUsage;
pub use weights::{LayerCache, MIN_REPEAT_COUNT};

use crate::runtime::{self, Precision, lock};
use candle_core::{DType, Device, Result, Shape, Storage, Tensor, bail};
use driver::{Driver, Math};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// The alignment in bytes that vector loads and the libraries need.
const ALIGNMENT: u64 = 16;
/// The number of values in one buffer that small zeroed tensors are sliced from.
const ZERO_POOL_LENGTH: usize = 1 << 18;

/// An op with GPU kernels. One that fails its check is disabled, and then runs as its reference
/// implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum GpuOp {
    // The checks run in this order, and a case uses no op after its own.
    Cast,
    Linear,
    Convolution,
    Attention,
    LayerNorm,
    GroupNorm,
    MaxPool,
    Add,
    Sigmoid,
    Activation,
    DeformableAttention,
    AddUpsampled,
    ResizeBilinear,
    MaskLoss,
    AttachGradients,
    NormaliseImages,
    SinePositions,
    AdamW,
    UpdateAverages,
}

impl GpuOp {
    /// Every op, in the order of its declaration.
    #[rustfmt::skip]
    pub const ALL: [Self; 19] = {
        use GpuOp::*;
        [
            Cast, Linear, Convolution, Attention, LayerNorm, GroupNorm, MaxPool, Add, Sigmoid, Activation,
            DeformableAttention, AddUpsampled, ResizeBilinear, MaskLoss, AttachGradients, NormaliseImages,
            SinePositions, AdamW, UpdateAverages,
        ]
    };
}

/// A GPU, and the precision that an op runs at in both its passes.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    context: Arc<Context>,
    precision: Precision,
}

/// The state that all ops on one GPU share.
#[derive(Default)]
struct Context {
    /// A bit for each [`GpuOp`].
    disabled_ops: AtomicU32,
    counters: usage::Counters,
    staging: transfer::StagingPool,
    weight_copies: weights::Registry,
    key_biases: ops::attention::KeyBiasCache,
    /// The unused rest of a zeroed buffer.
    zero_pool: Mutex<Option<Tensor>>,
}

impl Gpu {
    /// Returns the GPU behind `device`, if there is one.
    pub fn for_device(device: &Device) -> Result<Option<Self>> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::get_gpu(device).map(Some),
            #[cfg(feature = "emulated-gpu")]
            Device::Cpu => Ok(emulation::get_gpu(None)),
            _ => Ok(None),
        }
    }

    /// The same, unless `op` is disabled there.
    pub fn for_op(op: GpuOp, device: &Device) -> Result<Option<Self>> {
        let gpu = match device {
            #[cfg(feature = "emulated-gpu")]
            Device::Cpu => emulation::get_gpu(Some(op)),
            _ => Self::for_device(device)?,
        };
        Ok(gpu.filter(|gpu| gpu.context.disabled_ops.load(Relaxed) & (1 << op as u32) == 0))
    }

    fn new(driver: Arc<dyn Driver>, context: Arc<Context>) -> Self {
        let precision = if driver.supports_bf16_and_tf32() {
            runtime::get_precision()
        } else {
            Precision::Exact
        };
        Self { driver, context, precision }
    }

    /// Makes [`Gpu::for_op`] return `None` for `op` from now on.
    pub fn disable_op(&self, op: GpuOp) {
        self.context.disabled_ops.fetch_or(1 << op as u32, Relaxed);
    }

    /// Returns the device of this GPU's tensors.
    pub fn get_device(&self) -> &Device {
        self.driver.get_device()
    }

    /// Returns whether the GPU has compute capability 8.0 or later.
    pub fn supports_bf16_and_tf32(&self) -> bool {
        self.driver.supports_bf16_and_tf32()
    }

    /// The dtype of activations at this precision.
    pub fn get_compute_dtype(&self) -> DType {
        if self.precision == Precision::Bf16 { DType::BF16 } else { DType::F32 }
    }

    fn get_math(&self, dtype: DType) -> Math {
        match (dtype, self.precision) {
            (DType::BF16, _) => Math::Bf16,
            (_, Precision::Exact) => Math::F32,
            _ => Math::Tf32,
        }
    }

    /// Returns uninitialised device memory.
    pub fn allocate_storage(&self, shape: &Shape, dtype: DType) -> Result<Storage> {
        self.driver.allocate(shape, dtype)
    }

    /// Returns an uninitialised tensor.
    fn allocate(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let shape = shape.into();
        Ok(Tensor::from((self.allocate_storage(&shape, dtype)?, shape)))
    }

    fn allocate_like(&self, tensor: &Tensor) -> Result<Tensor> {
        self.allocate(tensor.shape(), tensor.dtype())
    }

    /// Returns f32 zeros. Small tensors share a buffer, which saves a launch for each.
    fn allocate_zeros(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let (shape, mut pool) = (shape.into(), lock(&self.context.zero_pool));
        let length = shape.elem_count().next_multiple_of(ALIGNMENT as usize);
        let buffer = match pool.take_if(|rest| rest.elem_count() >= length) {
            Some(rest) => rest,
            None => {
                self.context.counters.count_launch();
                Tensor::zeros(length.max(ZERO_POOL_LENGTH), DType::F32, self.get_device())?
            }
        };
        *pool = Some(buffer.narrow(0, length, buffer.elem_count() - length)?);
        buffer.narrow(0, 0, shape.elem_count())?.reshape(shape)
    }

    /// Returns whether `tensor` is contiguous, and aligned for the kernels' vector loads.
    pub fn is_aligned(&self, tensor: &Tensor) -> Result<bool> {
        Ok(tensor.is_contiguous() && self.driver.get_address(tensor)?.is_multiple_of(ALIGNMENT))
    }

    /// Checks that the operand `name` is on this GPU, aligned, and has `length` values of `dtype`.
    /// Kernels see only addresses, so every tensor that a caller passes goes through this.
    fn check_operand(
        &self,
        name: &str,
        tensor: &Tensor,
        length: usize,
        dtype: DType,
    ) -> Result<()> {
        if !matches!(dtype, DType::F32 | DType::BF16) {
            bail!("`{name}` must be f32 or bf16, got {dtype:?}");
        } else if dtype == DType::BF16 && !self.supports_bf16_and_tf32() {
            let device = self.get_device();
            bail!("`{name}` is bf16, which needs compute capability 8.0; {device:?} is older");
        } else if tensor.dtype() != dtype || tensor.elem_count() != length || length == 0 {
            bail!("`{name}` must be non-empty with {length} values of {dtype:?}, got {tensor:?}");
        } else if !self.is_aligned(tensor)? {
            bail!("`{name}` must be contiguous and aligned to {ALIGNMENT} bytes, got {tensor:?}");
        }
        Ok(())
    }

    /// Like [`Gpu::check_operand`], for the operand that decides an op's shape and dtype.
    fn check_input(&self, name: &str, tensor: &Tensor) -> Result<()> {
        self.check_operand(name, tensor, tensor.elem_count(), tensor.dtype())
    }
}

/// Whether this thread runs the GPU path on CPU tensors.
pub fn is_emulated() -> bool {
    #[cfg(feature = "emulated-gpu")]
    return emulation::is_active();
    #[cfg(not(feature = "emulated-gpu"))]
    false
}

//! The precision of matrix multiplications.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

/// The precision of the operands of matrix multiplications. Parameters, accumulators, and the
/// statistics of norms and softmaxes are always f32. A GPU before compute capability 8.0 always
/// uses [`Precision::Exact`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Full f32, without the tensor cores. The kernel checks use it.
    Exact,
    /// TF32: f32's range, with 10 bits of mantissa. It is the default, and means f32 on a CPU.
    Tf32,
    /// On a GPU, activations and their gradients in bf16. On a CPU where
    /// [`has_bf16`](super::has_bf16) holds, linear layers and convolutions in bf16.
    Bf16,
}

static IS_BF16_DEFAULT: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD_PRECISION: Cell<Option<Precision>> = const { Cell::new(None) };
}

/// Makes [`Precision::Bf16`] the default of the whole process.
pub fn use_bf16() {
    IS_BF16_DEFAULT.store(true, Ordering::Relaxed);
}

/// Runs `body` with this thread's ops at `precision`, like PyTorch's `autocast`.
pub fn with_precision<T>(precision: Precision, body: impl FnOnce() -> T) -> T {
    let previous = THREAD_PRECISION.replace(Some(precision));
    let result = body();
    THREAD_PRECISION.set(previous);
    result
}

/// Returns the precision of this thread's ops.
pub fn get_precision() -> Precision {
    let is_bf16_default = IS_BF16_DEFAULT.load(Ordering::Relaxed);
    THREAD_PRECISION.get().unwrap_or(if is_bf16_default {
        Precision::Bf16
    } else {
        Precision::Tf32
    })
}

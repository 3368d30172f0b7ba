//! Selects an op's implementation: the CPU kernel, the GPU kernel or the reference implementation.

use crate::gpu::{Gpu, GpuOp};
use crate::storage::uses_cpu_kernels;
use candle_core::{DType, Device, Result, Tensor};
use std::cell::Cell;

thread_local! {
    static USES_REFERENCE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with every op on this thread in its reference implementation.
pub fn with_reference_implementations<T>(body: impl FnOnce() -> T) -> T {
    let previous = USES_REFERENCE.replace(true);
    let result = body();
    USES_REFERENCE.set(previous);
    result
}

/// Returns whether [`with_reference_implementations`] is running on this thread.
pub fn uses_reference_implementations() -> bool {
    USES_REFERENCE.get()
}

/// Returns whether an op on `x` runs its CPU kernel.
pub fn can_use_cpu_kernel(x: &Tensor) -> bool {
    let is_supported = x.dtype() == DType::F32 && x.elem_count() > 0;
    is_supported && uses_cpu_kernels(x.device()) && !USES_REFERENCE.get()
}

/// Returns the GPU that runs `op` on `x` with its own kernels, if any.
pub fn select_gpu(op: GpuOp, x: &Tensor) -> Result<Option<Gpu>> {
    let is_supported = matches!(x.dtype(), DType::F32 | DType::BF16) && x.elem_count() > 0;
    if is_supported { select_gpu_for_device(op, x.device()) } else { Ok(None) }
}

pub fn select_gpu_for_device(op: GpuOp, device: &Device) -> Result<Option<Gpu>> {
    if USES_REFERENCE.get() { Ok(None) } else { Gpu::for_op(op, device) }
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::reference::unfold_patches;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor};
use detr_kernels::descriptors::Window;

/// ResNet's 3x3 max pooling, with stride 2 and padding 1. `x` is
/// `[batch, height, width, channels]`, and the result has half its height and width, rounded up.
pub fn max_pool(x: &Tensor) -> Result<Tensor> {
    let window = Window::new(3, 2);
    // The stem is frozen by default, so the CPU kernel has no backward pass.
    if can_use_cpu_kernel(x) && !x.track_op() {
        return cpu::pool::max_pool(x, window);
    } else if let Some(gpu) = select_gpu(GpuOp::MaxPool, x)? {
        return gpu::resize::max_pool(&gpu, x, window);
    }
    // `gather` passes the gradient to one input; `max` would pass it to each of several that tie.
    let patches = unfold_patches(&to_full_precision(x)?, window, f64::NEG_INFINITY)?;
    patches.gather(&patches.argmax_keepdim(3)?, 3)?.squeeze(3)
}

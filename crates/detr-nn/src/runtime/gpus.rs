//! Opening GPUs, and querying their capabilities and usage.

use candle_core::{Device, Result};
use detr_kernels::gpu::Gpu;
use detr_kernels::runtime::has_bf16;

#[cfg(feature = "emulated-gpu")]
pub use detr_kernels::gpu::Emulation;
#[cfg(feature = "nccl")]
pub use detr_kernels::gpu::cuda::Nccl;
pub use detr_kernels::gpu::{GpuOp, GpuUsage};

/// Returns the number of GPUs that this build and process can use.
pub fn count_gpus() -> usize {
    #[cfg(feature = "cuda")]
    return detr_kernels::gpu::cuda::count_devices();
    #[cfg(not(feature = "cuda"))]
    0
}

/// Opens a GPU for use from any thread, which [`Device::new_cuda`] does not, and pools its memory.
pub fn open_gpu(ordinal: usize) -> Result<Device> {
    #[cfg(feature = "cuda")]
    return detr_kernels::gpu::cuda::open_device(ordinal);
    #[cfg(not(feature = "cuda"))]
    Device::new_cuda(ordinal)
}

/// Returns the model name of `device`, if it is a GPU.
pub fn get_gpu_name(device: &Device) -> Option<String> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => detr_kernels::gpu::cuda::get_device_name(device).ok(),
        _ => None,
    }
}

/// Returns whether `device` computes in bf16 under that precision. Otherwise it stays in f32.
pub fn supports_bf16(device: &Device) -> Result<bool> {
    Ok(Gpu::for_device(device)?.map_or_else(has_bf16, |gpu| gpu.supports_bf16_and_tf32()))
}

/// Returns whether `error` is an out-of-memory error of CUDA, cuBLAS or cuDNN. It reads the
/// alternate format, in which an `anyhow::Error` lists its causes.
pub fn is_out_of_memory(error: &impl std::fmt::Display) -> bool {
    let message = format!("{error:#}");
    ["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|code| message.contains(code))
}

/// Makes `op` run as its reference implementation on this GPU from now on.
pub fn disable_gpu_op(device: &Device, op: GpuOp) -> Result<()> {
    Gpu::for_device(device).map(|gpu| gpu.iter().for_each(|gpu| gpu.disable_op(op)))
}

/// Runs `body`, and measures its usage of `device` if that is a GPU.
pub fn measure_gpu_usage<T>(
    device: &Device,
    body: impl FnOnce() -> T,
) -> Result<(T, Option<GpuUsage>)> {
    let Some(gpu) = Gpu::for_device(device)? else { return Ok((body(), None)) };
    gpu.measure_usage(body).map(|(result, usage)| (result, Some(usage)))
}

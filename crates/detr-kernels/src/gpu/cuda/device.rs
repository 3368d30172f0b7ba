//! Opening GPUs, and their memory pools.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, result as api, sys};
use candle_core::{Device, Result};
use sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_USED_MEM_HIGH};

/// Opens a GPU with one stream for all threads, and a memory pool that keeps what a step frees.
pub fn open_device(ordinal: usize) -> Result<Device> {
    // candle's usual stream is a different one on each thread, and they do not wait for each other.
    let device = Device::new_cuda_with_stream(ordinal)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: with one stream, its order is all the synchronisation that memory needs.
    unsafe { stream.context().disable_event_tracking() };
    replace_pool_attribute(stream.context(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
    // Freeing does not make the context current first, and any thread of the pool may free.
    rayon::broadcast(|_| stream.context().bind_to_thread().w())
        .into_iter()
        .collect::<Result<()>>()?;
    Ok(device)
}

/// Returns how many GPUs the process can see.
pub fn count_devices() -> usize {
    CudaContext::device_count().map_or(0, |count| count as usize)
}

/// Returns the GPU's model.
pub fn get_device_name(device: &Device) -> Result<String> {
    device.as_cuda_device()?.cuda_stream().context().name().w()
}

/// Returns the pool's highest use in bytes, and resets it.
pub fn take_peak_memory(context: &CudaContext) -> Result<usize> {
    replace_pool_attribute(context, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0).map(|bytes| bytes as usize)
}

/// Sets a 64-bit attribute of the default pool, and returns its old value, or 0 without a pool.
fn replace_pool_attribute(
    context: &CudaContext,
    attribute: sys::CUmemPool_attribute,
    mut value: u64,
) -> Result<u64> {
    let mut old_value = 0u64;
    if context.has_async_alloc() {
        // SAFETY: both pointers are to 64-bit integers, which are accessed only during the calls.
        unsafe {
            let pool = api::device::get_default_mem_pool(context.cu_device()).w()?;
            api::mem_pool::get_attribute(pool, attribute, (&raw mut old_value).cast()).w()?;
            api::mem_pool::set_attribute(pool, attribute, (&raw mut value).cast()).w()?;
        }
    }
    Ok(old_value)
}

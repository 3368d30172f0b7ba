//! The compiled kernels of `kernels.cu`.

use crate::gpu::launch::BLOCK_SIZE;
use crate::runtime::lock;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result as api, sys};
use candle_core::{Context, Error, Result};
use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Mutex;

/// The driver reads a fat binary's headers in place.
#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FAT_BINARY: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

pub struct Module {
    module: sys::CUmodule,
    functions: Mutex<HashMap<String, sys::CUfunction>>,
}

// SAFETY: the driver's module and function handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// Loads the kernels into the current context, for the life of the process.
    pub fn load() -> Result<Self> {
        // SAFETY: nvcc wrote the image.
        let module = unsafe { api::module::load_data(FAT_BINARY.0.as_ptr().cast()) }.w();
        let module = module
            .context("could not load the GPU kernels; build with this GPU's CUDA_COMPUTE_CAP")?;
        Ok(Self { module, functions: Mutex::default() })
    }

    fn get_function(&self, name: &str) -> Result<sys::CUfunction> {
        let mut functions = lock(&self.functions);
        if let Some(&function) = functions.get(name) {
            return Ok(function);
        }
        let symbol = CString::new(name).map_err(Error::wrap)?;
        // SAFETY: the module is never unloaded.
        let function = unsafe { api::module::get_function(self.module, symbol) }.w()?;
        functions.insert(name.into(), function);
        Ok(function)
    }

    /// # Safety
    /// `parameters` is the kernel's parameter struct, and describes living memory.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        name: &str,
        block_count: usize,
        parameters: &[u64],
    ) -> Result<()> {
        let (grid, block) = ((block_count as u32, 1, 1), (BLOCK_SIZE as u32, 1, 1));
        let (function, arguments) =
            (self.get_function(name)?, &mut [parameters.as_ptr().cast_mut().cast()]);
        // SAFETY: the caller's contract. The driver copies the struct during the call.
        unsafe { api::launch_kernel(function, grid, block, 0, stream.cu_stream(), arguments) }.w()
    }
}

//! The real driver, through candle's own cudarc.
#![allow(unsafe_code)]

/// Implements `Drop` for newtypes that own a library's descriptor.
macro_rules! destroy_on_drop {
    ($($owner:ident => $destroy:path,)*) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                // SAFETY: the descriptor is destroyed once, and queued work does not refer to it.
                let _ = unsafe { $destroy(self.0) };
            }
        }
    )*};
}

mod cublaslt;
mod cudnn;
mod device;
mod kernels;
#[cfg(feature = "nccl")]
mod nccl;

pub use device::{count_devices, get_device_name, open_device};
#[cfg(feature = "nccl")]
pub use nccl::Nccl;

use super::driver::{Convolution, ConvolutionOperands, Driver, Matmul, MatmulOperands};
use super::{Context, Gpu};
use crate::runtime::lock;
use candle_core::backend::BackendDevice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, result as api};
use candle_core::cuda::{CudaStorageSlice, DeviceId, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Device, Result, Shape, Storage, Tensor, bail};
use std::sync::{Arc, Mutex};

struct Cuda {
    device: Device,
    /// candle's stream, on which all work is queued.
    stream: Arc<CudaStream>,
    upload_stream: Arc<CudaStream>,
    supports_bf16_and_tf32: bool,
    kernels: kernels::Module,
    cublaslt: Mutex<cublaslt::CublasLt>,
    /// Created on first use, since random image sizes never need it.
    cudnn: Mutex<Option<cudnn::Cudnn>>,
}

/// Each device's driver is created when it is first needed, and kept.
pub(super) fn get_gpu(device: &CudaDevice) -> Result<Gpu> {
    type Entry = (DeviceId, Arc<Cuda>, Arc<Context>);
    static GPUS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    let mut gpus = lock(&GPUS);
    let (_, driver, context) = match gpus.iter().position(|(id, ..)| *id == device.id()) {
        Some(index) => &gpus[index],
        None => gpus.push_mut((device.id(), Arc::new(Cuda::new(device)?), Arc::default())),
    };
    Ok(Gpu::new(driver.clone(), context.clone()))
}

impl Cuda {
    fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let context = stream.context();
        context.bind_to_thread().w()?;
        Ok(Self {
            device: Device::Cuda(device.clone()),
            upload_stream: context.new_stream().w()?,
            supports_bf16_and_tf32: context.compute_capability().w()?.0 >= 8,
            kernels: kernels::Module::load()?,
            cublaslt: cublaslt::CublasLt::new(stream.clone())?.into(),
            cudnn: Mutex::default(),
            stream,
        })
    }

    /// The driver and the libraries use whichever context is current on the calling thread.
    fn bind_context(&self) -> Result<()> {
        self.stream.context().bind_to_thread().w()
    }

    fn get_optional_address(&self, tensor: Option<&Tensor>) -> Result<Option<u64>> {
        tensor.map(|tensor| self.get_address(tensor)).transpose()
    }
}

impl Driver for Cuda {
    fn get_device(&self) -> &Device {
        &self.device
    }

    fn supports_bf16_and_tf32(&self) -> bool {
        self.supports_bf16_and_tf32
    }

    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<Storage> {
        // SAFETY: a kernel, a library call or a copy fills it before anything reads it.
        unsafe { self.device.as_cuda_device()?.alloc_uninit(shape, dtype) }.map(Storage::Cuda)
    }

    fn take_peak_memory(&self) -> Result<usize> {
        device::take_peak_memory(self.stream.context())
    }

    fn get_address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let start = match &*storage {
            Storage::Cuda(storage)
                if layout.is_contiguous() && self.device.same_device(tensor.device()) =>
            {
                match &storage.slice {
                    CudaStorageSlice::F32(values) => values.device_ptr(&self.stream).0,
                    CudaStorageSlice::F64(values) => values.device_ptr(&self.stream).0,
                    CudaStorageSlice::BF16(values) => values.device_ptr(&self.stream).0,
                    CudaStorageSlice::U8(values) => values.device_ptr(&self.stream).0,
                    CudaStorageSlice::U32(values) => values.device_ptr(&self.stream).0,
                    CudaStorageSlice::I64(values) => values.device_ptr(&self.stream).0,
                    _ => bail!("no kernel takes the dtype {:?}", tensor.dtype()),
                }
            }
            _ => bail!("expected a contiguous tensor on {:?}, got {tensor:?}", self.device),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    fn launch_kernel(&self, name: &str, block_count: usize, parameters: &[u64]) -> Result<()> {
        self.bind_context()?;
        // SAFETY: the tests run the same parameters against the kernel's source. Memory is freed in
        // the stream's order, and so after the kernel.
        unsafe { self.kernels.launch(&self.stream, name, block_count, parameters) }
    }

    fn run_matmul(
        &self,
        call: &Matmul,
        MatmulOperands { a, b, c, bias, d }: MatmulOperands,
    ) -> Result<()> {
        self.bind_context()?;
        let addresses = cublaslt::Addresses {
            a: self.get_address(a)?,
            b: self.get_address(b)?,
            c: self.get_optional_address(c)?,
            bias: self.get_optional_address(bias)?,
            d: self.get_address(d)?,
        };
        // SAFETY: the contract of `Driver`, which the emulation checks.
        unsafe { lock(&self.cublaslt).run_matmul(call, d.dtype(), &addresses) }
    }

    fn try_convolution(&self, call: &Convolution, operands: ConvolutionOperands) -> Result<bool> {
        self.bind_context()?;
        let (bias, skip) = operands.bias_and_skip.unzip();
        let addresses = cudnn::Addresses {
            x: self.get_address(operands.x)?,
            w: self.get_address(operands.w)?,
            y: self.get_address(operands.y)?,
            bias: self.get_optional_address(bias)?,
            skip: self.get_optional_address(skip.flatten())?,
        };
        let mut cudnn = lock(&self.cudnn);
        let cudnn = match &mut *cudnn {
            Some(cudnn) => cudnn,
            empty => empty.insert(cudnn::Cudnn::new(self.stream.clone())?),
        };
        // SAFETY: the contract of `Driver`, which the emulation checks.
        Ok(unsafe { cudnn.try_convolution(call, &addresses) })
    }

    fn allocate_pinned(&self, byte_count: usize) -> Result<&'static mut [u8]> {
        self.bind_context()?;
        // SAFETY: the allocation has this length, is initialised here, and is never freed.
        unsafe {
            let start = api::malloc_host(byte_count, 0).w()?.cast::<u8>();
            start.write_bytes(0, byte_count);
            Ok(std::slice::from_raw_parts_mut(start, byte_count))
        }
    }

    fn queue_upload(&self, source: &[u8], destination: &Tensor) -> Result<()> {
        self.bind_context()?;
        // SAFETY: the contract of `Driver`.
        unsafe {
            api::memcpy_htod_async(self.get_address(destination)?, source, self.stream.cu_stream())
        }
        .w()
    }

    fn queue_download(&self, source: &Tensor, destination: &mut [u8]) -> Result<()> {
        self.bind_context()?;
        // SAFETY: the contract of `Driver`.
        unsafe {
            api::memcpy_dtoh_async(destination, self.get_address(source)?, self.stream.cu_stream())
        }
        .w()
    }

    fn upload_concurrently(&self, source: &[u8]) -> Result<Tensor> {
        let uploaded = self.upload_stream.clone_htod(source).w()?;
        self.upload_stream.synchronize().w()?;
        // SAFETY: the allocation and the copy have finished, so any stream may use and free the memory.
        let bytes = unsafe { self.stream.upgrade_device_ptr::<u8>(uploaded.leak(), source.len()) };
        let storage = CudaStorage::wrap_cuda_slice(bytes, self.device.as_cuda_device()?.clone());
        Ok(Tensor::from((Storage::Cuda(storage), source.len())))
    }

    fn synchronise(&self) -> Result<()> {
        self.stream.synchronize().w()
    }
}

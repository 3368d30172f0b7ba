//! A GPU for tests. The kernels run from their own source, compiled for the host, and
//! [`libraries`] stands in for cuBLASLt and cuDNN.
#![allow(unsafe_code)]

mod libraries;

use super::driver::{Convolution, ConvolutionOperands, Driver, Matmul, MatmulOperands};
use super::{Context, Gpu, GpuOp};
use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Device, Error, Result, Shape, Storage, Tensor, bail};
use half::bf16;
use half::vec::HalfBitsVecExt;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// So few blocks make each kernel loop over its grid.
const MAX_BLOCK_COUNT: usize = 2;

thread_local! {
    static ACTIVE: RefCell<Option<(Host, Arc<Context>)>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    fn detr_launch_kernel(
        name: *const c_char,
        block_count: u32,
        words: *const u64,
        word_count: usize,
    ) -> *const c_char;
}

/// The properties of an emulated GPU. The default is a working one with compute capability 8.0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Emulation {
    /// Whether kernels are only counted, and all results are zero. A model of any size then runs.
    pub is_dry_run: bool,
    /// Whether it has compute capability 7.5, without bf16 and TF32.
    pub is_turing: bool,
    /// Whether every algorithm of cuDNN fails.
    pub has_faulty_cudnn: bool,
    /// An op whose kernels write nothing.
    pub faulty_op: Option<GpuOp>,
}

impl Emulation {
    /// Runs `work` with this thread's ops on CPU tensors taking the GPU path.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let host = Host {
            options: self,
            skips_kernels: self.is_dry_run,
            baseline_bytes: get_heap_bytes(),
            peak_bytes: Arc::default(),
        };
        let outer = ACTIVE.replace(Some((host, Arc::default())));
        let result = work();
        ACTIVE.set(outer);
        result
    }
}

pub fn is_active() -> bool {
    ACTIVE.with_borrow(Option::is_some)
}

/// Returns this thread's emulated GPU, as `op` sees it.
pub fn get_gpu(op: Option<GpuOp>) -> Option<Gpu> {
    let (mut host, context) = ACTIVE.with_borrow(Clone::clone)?;
    host.skips_kernels |= op.is_some() && op == host.options.faulty_op;
    Some(Gpu::new(Arc::new(host), context))
}

/// Device memory is the heap, so this counts the tensors of candle's own ops too.
fn get_heap_bytes() -> usize {
    // SAFETY: `mallinfo2` takes no arguments, and locks the allocator while it reads.
    let statistics = unsafe { libc::mallinfo2() };
    statistics.uordblks + statistics.hblkhd
}

#[derive(Clone)]
struct Host {
    options: Emulation,
    skips_kernels: bool,
    baseline_bytes: usize,
    peak_bytes: Arc<AtomicUsize>,
}

impl Host {
    fn copy_bytes(&self, source: u64, destination: u64, byte_count: usize) {
        let source = std::ptr::with_exposed_provenance::<u8>(source as usize);
        let destination = std::ptr::with_exposed_provenance_mut(destination as usize);
        // SAFETY: one is a staging buffer and the other a tensor, and both have this length.
        unsafe { std::ptr::copy_nonoverlapping(source, destination, byte_count) }
    }
}

impl Driver for Host {
    fn get_device(&self) -> &Device {
        &Device::Cpu
    }

    fn supports_bf16_and_tf32(&self) -> bool {
        !self.options.is_turing
    }

    /// Whatever a kernel fails to write shows as NaN.
    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<Storage> {
        let storage = match (dtype, self.options.is_dry_run) {
            (DType::F32, false) => CpuStorage::F32(vec![f32::NAN; shape.elem_count()]),
            (DType::BF16, false) => CpuStorage::BF16(vec![bf16::NAN; shape.elem_count()]),
            // Integer zeros come from `calloc`, whereas `bf16` zeros would be written one by one.
            (DType::BF16, true) => {
                CpuStorage::BF16(vec![0u16; shape.elem_count()].reinterpret_into())
            }
            _ => CpuDevice.zeros_impl(shape, dtype)?,
        };
        // Reading the heap's size takes longer than a small kernel.
        if self.options.is_dry_run {
            self.peak_bytes
                .fetch_max(get_heap_bytes().saturating_sub(self.baseline_bytes), Relaxed);
        }
        Ok(Storage::Cpu(storage))
    }

    fn take_peak_memory(&self) -> Result<usize> {
        Ok(self.peak_bytes.swap(0, Relaxed))
    }

    fn get_address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let start = match &*storage {
            _ if !layout.is_contiguous() => bail!("expected a contiguous tensor, got {tensor:?}"),
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr().expose_provenance(),
            Storage::Cpu(CpuStorage::F64(values)) => values.as_ptr().expose_provenance(),
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr().expose_provenance(),
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr().expose_provenance(),
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr().expose_provenance(),
            Storage::Cpu(CpuStorage::I64(values)) => values.as_ptr().expose_provenance(),
            _ => bail!("no kernel takes the dtype {:?}", tensor.dtype()),
        };
        Ok((start + layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    fn launch_kernel(&self, name: &str, block_count: usize, parameters: &[u64]) -> Result<()> {
        if self.options.is_turing && ["_bf16_", "_tf32_"].iter().any(|math| name.contains(math)) {
            bail!("kernel {name} needs compute capability 8.0");
        }
        let symbol = CString::new(name).map_err(Error::wrap)?;
        let block_count = if self.skips_kernels { 0 } else { block_count.min(MAX_BLOCK_COUNT) };
        // SAFETY: the addresses are of living tensors, which the caller has sized for the kernel.
        // The result is null or a static string.
        unsafe {
            let (words, word_count) = (parameters.as_ptr(), parameters.len());
            let message =
                detr_launch_kernel(symbol.as_ptr(), block_count as u32, words, word_count);
            if !message.is_null() {
                bail!("kernel {name} failed: {}", CStr::from_ptr(message).to_string_lossy());
            }
        }
        Ok(())
    }

    fn run_matmul(&self, call: &Matmul, operands: MatmulOperands) -> Result<()> {
        if self.skips_kernels { Ok(()) } else { libraries::run_matmul(call, operands) }
    }

    fn try_convolution(&self, call: &Convolution, operands: ConvolutionOperands) -> Result<bool> {
        if !self.skips_kernels && !self.options.has_faulty_cudnn {
            libraries::run_convolution(call, operands)?;
        }
        Ok(!self.options.has_faulty_cudnn)
    }

    fn allocate_pinned(&self, byte_count: usize) -> Result<&'static mut [u8]> {
        Ok(bytemuck::cast_slice_mut(vec![0u64; byte_count.div_ceil(8)].leak()))
    }

    fn queue_upload(&self, source: &[u8], destination: &Tensor) -> Result<()> {
        let address = source.as_ptr().expose_provenance() as u64;
        self.get_address(destination)
            .map(|destination| self.copy_bytes(address, destination, source.len()))
    }

    fn queue_download(&self, source: &Tensor, destination: &mut [u8]) -> Result<()> {
        let address = destination.as_mut_ptr().expose_provenance() as u64;
        self.get_address(source).map(|source| self.copy_bytes(source, address, destination.len()))
    }

    fn upload_concurrently(&self, source: &[u8]) -> Result<Tensor> {
        Tensor::new(source, &Device::Cpu)
    }

    fn synchronise(&self) -> Result<()> {
        Ok(())
    }
}

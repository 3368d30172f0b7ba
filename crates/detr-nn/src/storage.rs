//! The memory of CPU tensors, as the slices that the kernels take.

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use detr_kernels::cpu::bf16::{Buffer, Slice};
use std::cell::Cell;
use std::ops::{Deref, Range};

/// Returns whether optimised ops on `device` run the CPU kernels. Their gradients are then owned
/// vectors, which the kernels change in place.
pub fn uses_cpu_kernels(device: &Device) -> bool {
    device.is_cpu() && !detr_kernels::gpu::is_emulated()
}

/// A read lock on a contiguous f32 or bf16 tensor on the CPU.
pub struct ActivationsGuard<'a> {
    storage: Box<dyn Deref<Target = Storage> + Sync + 'a>,
    range: Range<usize>,
}

/// A read lock on a contiguous f32 tensor on the CPU.
pub struct ValuesGuard<'a>(ActivationsGuard<'a>);

pub fn read_activations(tensor: &Tensor) -> Result<ActivationsGuard<'_>> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(_) | CpuStorage::BF16(_)), Some((start, end))) => {
            Ok(ActivationsGuard { storage: Box::new(storage), range: start..end })
        }
        _ => bail!("expected a contiguous f32 or bf16 tensor on the CPU, got {tensor:?}"),
    }
}

pub fn read_values(tensor: &Tensor) -> Result<ValuesGuard<'_>> {
    if tensor.dtype() != DType::F32 {
        bail!("expected an f32 tensor, got {tensor:?}");
    }
    read_activations(tensor).map(ValuesGuard)
}

impl ActivationsGuard<'_> {
    pub fn as_slice(&self) -> Slice<'_> {
        match &**self.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Slice::F32(&values[self.range.clone()]),
            Storage::Cpu(CpuStorage::BF16(values)) => Slice::Bf16(&values[self.range.clone()]),
            _ => unreachable!("`read_activations` has checked the device and the dtype"),
        }
    }
}

impl Deref for ValuesGuard<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self.0.as_slice() {
            Slice::F32(values) => values,
            Slice::Bf16(_) => unreachable!("`read_values` has checked the dtype"),
        }
    }
}

/// Calls `modify` on the values of a contiguous f32 tensor on the CPU.
pub fn modify_values(tensor: &Tensor, modify: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct ModifyOp<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for ModifyOp<F> {
        fn name(&self) -> &'static str {
            "modify_values"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, layout.contiguous_offsets(), self.0.take()) {
                (CpuStorage::F32(values), Some((start, end)), Some(modify)) => {
                    modify(&mut values[start..end])
                }
                _ => bail!("an in-place update needs a contiguous f32 tensor, got {layout:?}"),
            }
        }
    }

    tensor.inplace_op1(&ModifyOp(Cell::new(Some(modify))))
}

/// Wraps a kernel's output, without a copy.
pub fn into_storage(buffer: Buffer) -> CpuStorage {
    match buffer {
        Buffer::F32(values) => CpuStorage::F32(values),
        Buffer::Bf16(values) => CpuStorage::BF16(values),
    }
}

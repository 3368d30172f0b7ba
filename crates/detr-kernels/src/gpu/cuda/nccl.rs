//! Sums over the GPUs of several processes.

use candle_core::cuda::cudarc::nccl::result::NcclError;
use candle_core::cuda::cudarc::nccl::{Comm, Id, ReduceOp};
use candle_core::{
    CpuStorage, CudaStorage, Device, Error, InplaceOp1, Layout, Result, Tensor, bail,
};
use std::sync::Mutex;

/// One rank's communicator in a group of GPUs.
pub struct Nccl(Mutex<Comm>);

// SAFETY: NCCL lets any thread use a communicator, one at a time, which the mutex ensures.
unsafe impl Send for Nccl {}
// SAFETY: as above.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// Joins the group. `broadcast` must copy rank 0's bytes to every other rank.
    pub fn join(
        device: &Device,
        rank: usize,
        world_size: usize,
        broadcast: impl FnOnce(&mut [u8]),
    ) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        stream.context().bind_to_thread()?;
        let mut id = if rank == 0 {
            Id::new().map_err(convert_error)?.internal().map(|byte| byte as u8)
        } else {
            [0; 128]
        };
        broadcast(&mut id);
        Ok(Self(
            Comm::from_rank(stream, rank, world_size, Id::uninit(id.map(|byte| byte as _)))
                .map_err(convert_error)?
                .into(),
        ))
    }

    /// Queues the sum of a contiguous f32 tensor over all ranks, in place.
    pub fn sum(&self, tensor: &Tensor) -> Result<()> {
        tensor.inplace_op1(self)
    }
}

impl InplaceOp1 for Nccl {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("NCCL sums only tensors on a GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        let Some((start, end)) = layout.contiguous_offsets() else {
            bail!("NCCL sums only contiguous tensors")
        };
        storage.device.cuda_stream().context().bind_to_thread()?;
        let mut values = storage.as_cuda_slice_mut::<f32>()?.slice_mut(start..end);
        crate::runtime::lock(&self.0)
            .all_reduce_in_place(&mut values, &ReduceOp::Sum)
            .map(drop)
            .map_err(convert_error)
    }
}

fn convert_error(error: NcclError) -> Error {
    Error::msg(format!("NCCL failed with {:?}; set NCCL_DEBUG=WARN for details", error.0))
}

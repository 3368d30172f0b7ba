//! Data parallelism: each rank runs some of a step's micro-batches, and an all-reduce sums their gradients.

mod launch;
#[cfg_attr(not(feature = "mpi"), path = "without_mpi.rs")]
mod transport;

pub use launch::Launch;
pub use transport::abort;

use anyhow::Result;
use candle_core::{Device, Tensor};
use detr_nn::runtime;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ops::Range;

/// The number of values in one all-reduce: enough to saturate a link, and small relative to a GPU's memory.
const BUCKET_LENGTH: usize = 16 << 20;

/// The ranks of a run. Every rank must make the same calls in the same order.
#[derive(Clone)]
pub struct ProcessGroup {
    pub rank: usize,
    pub world_size: usize,
    #[cfg(feature = "nccl")]
    nccl: Option<std::sync::Arc<runtime::Nccl>>,
}

impl ProcessGroup {
    /// The group of a run without MPI.
    pub const SINGLE_PROCESS: Self = Self {
        rank: 0,
        world_size: 1,
        #[cfg(feature = "nccl")]
        nccl: None,
    };

    /// Initialises MPI, and runs `work` as one of its ranks.
    pub fn run_distributed(device: &Device, work: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        transport::run_in_world(|rank, world_size| {
            launch::check_rank_count(world_size)?;
            let mut process_group = Self::SINGLE_PROCESS;
            (process_group.rank, process_group.world_size) = (rank, world_size);
            if device.is_cuda() {
                #[cfg(feature = "nccl")]
                {
                    let broadcast = |id: &mut [u8]| {
                        transport::all_gather(id.into())
                            .into_iter()
                            .for_each(|ids| id.copy_from_slice(&ids[0]))
                    };
                    process_group.nccl =
                        Some(runtime::Nccl::join(device, rank, world_size, broadcast)?.into());
                }
            }
            work(process_group)
        })
    }

    /// Returns whether this is rank 0, the only one that prints and writes files.
    pub fn is_main_rank(&self) -> bool {
        self.rank == 0
    }

    /// Returns the sum of `count` over all ranks. It is exact up to 2^24.
    pub fn all_reduce_count(&self, count: usize) -> usize {
        if self.world_size == 1 {
            count
        } else {
            transport::all_reduce_sum(&[count as f32])[0] as usize
        }
    }

    /// Blocks until every rank has called it: a barrier.
    pub fn wait_for_all_ranks(&self) {
        self.all_reduce_count(0);
    }

    /// Returns this rank's contiguous shard of `0..count`.
    pub fn get_shard(&self, count: usize) -> Range<usize> {
        self.rank * count / self.world_size..(self.rank + 1) * count / self.world_size
    }

    /// Returns the sum of each of the f32 `tensors` over all ranks.
    pub fn all_reduce_sum(&self, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if self.world_size == 1 {
            return Ok(tensors);
        }
        let (mut sums, mut remaining) = (Vec::new(), tensors.into_iter().peekable());
        while remaining.peek().is_some() {
            let mut value_count = 0;
            let bucket: Vec<_> = std::iter::from_fn(|| {
                remaining
                    .next_if(|_| value_count < BUCKET_LENGTH)
                    .inspect(|tensor| value_count += tensor.elem_count())
            })
            .collect();
            let (flat, mut offset) = (self.all_reduce_bucket(&bucket)?, 0);
            for tensor in bucket {
                sums.push(flat.narrow(0, offset, tensor.elem_count())?.reshape(tensor.shape())?);
                offset += tensor.elem_count();
            }
        }
        Ok(sums)
    }

    fn all_reduce_bucket(&self, bucket: &[Tensor]) -> Result<Tensor> {
        #[cfg(feature = "nccl")]
        if let Some(nccl) = &self.nccl {
            let parts = bucket.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>, _>>()?;
            // The sum is in place, and a single tensor may share its memory with another gradient.
            let flat = if let [only] = &parts[..] { only.copy()? } else { Tensor::cat(&parts, 0)? };
            return Ok(nccl.sum(&flat).map(|()| flat)?);
        }
        let values = runtime::download(&bucket.iter().collect::<Vec<_>>())?;
        Ok(runtime::upload(transport::all_reduce_sum(&values), values.len(), bucket[0].device())?)
    }

    /// Runs `work` on each rank's shard of `0..count`, and returns all results, in order, on every rank.
    pub fn map_shards<T: Serialize + DeserializeOwned>(
        &self,
        count: usize,
        work: impl FnOnce(Range<usize>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let local_results = work(self.get_shard(count))?;
        if self.world_size == 1 {
            return Ok(local_results);
        }
        let mut results = Vec::new();
        for bytes in transport::all_gather(serde_json::to_vec(&local_results)?)? {
            results.extend(serde_json::from_slice::<Vec<T>>(&bytes)?);
        }
        Ok(results)
    }
}

//! The few collective operations that training needs, over MPI's world.

use anyhow::{Context, Result};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use std::mem::ManuallyDrop;

/// Runs `work` with this process's rank and the number of ranks.
pub fn run_in_world(work: impl FnOnce(usize, usize) -> Result<()>) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Serialized)
        .context("MPI is already initialised")?;
    // Finalising waits for every rank, so it is done only on success.
    let (universe, world) = (ManuallyDrop::new(universe), SimpleCommunicator::world());
    work(world.rank() as usize, world.size() as usize)
        .map(|()| drop(ManuallyDrop::into_inner(universe)))
}

/// Aborts every rank if MPI is running, since the others would block on this one indefinitely.
pub fn abort() {
    if mpi::environment::is_initialized() && !mpi::environment::is_finalized() {
        SimpleCommunicator::world().abort(1);
    }
}

/// Returns the element-wise sum of `values` over all ranks.
pub fn all_reduce_sum(values: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; values.len()];
    SimpleCommunicator::world().all_reduce_into(values, &mut sums[..], SystemOperation::sum());
    sums
}

/// Returns every rank's `bytes`, in rank order.
pub fn all_gather(bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
    let (world, overflow_message) =
        (SimpleCommunicator::world(), "the ranks' results exceed MPI's limit of 2 GB");
    let mut counts = vec![0; world.size() as usize];
    world.all_gather_into(&i32::try_from(bytes.len()).context(overflow_message)?, &mut counts[..]);
    let total = counts
        .iter()
        .try_fold(0i32, |total, &count| total.checked_add(count))
        .context(overflow_message)?;
    let offsets: Vec<i32> = (0..counts.len()).map(|rank| counts[..rank].iter().sum()).collect();
    let mut gathered = vec![0u8; total as usize];
    world.all_gather_varcount_into(
        &bytes[..],
        &mut PartitionMut::new(&mut gathered[..], &counts[..], &offsets[..]),
    );
    Ok(offsets
        .iter()
        .zip(&counts)
        .map(|(&offset, &count)| gathered[offset as usize..][..count as usize].to_vec())
        .collect())
}

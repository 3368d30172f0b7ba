//! The transport of a build without MPI, whose world is one process.

use anyhow::{Result, bail};

pub fn run_in_world(_: impl FnOnce(usize, usize) -> Result<()>) -> Result<()> {
    bail!(
        "this build has no MPI, so each rank would train by itself; build with `--features mpi`, or `nccl` for GPUs"
    )
}

pub fn abort() {}

pub fn all_reduce_sum(values: &[f32]) -> Vec<f32> {
    values.into()
}

pub fn all_gather(bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
    Ok(vec![bytes])
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::reference::copy_in_place;
use super::update::update_in_place;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor, bail};

/// Updates exponential moving averages in place: `average += fraction * (latest - average)`, for
/// `pairs` of contiguous `[average, latest]`.
pub fn update_averages(pairs: &[[&Tensor; 2]], fraction: f64) -> Result<()> {
    for [average, latest] in pairs.iter().map(|pair| pair.map(Tensor::shape)) {
        if average != latest {
            bail!("shape mismatch: `average` is {average:?}, `latest` is {latest:?}");
        }
    }
    let Some([first_average, _]) = pairs.first() else { return Ok(()) };
    update_in_place(&pairs.iter().map(|&[average, _]| average).collect::<Vec<_>>(), || {
        if let Some(gpu) = select_gpu(GpuOp::UpdateAverages, first_average)? {
            return gpu::optimizer::update_averages(&gpu, pairs, fraction);
        }
        pairs
            .iter()
            .try_for_each(|[average, latest]| update_average(average, &latest.detach(), fraction))
    })
}

fn update_average(average: &Tensor, latest: &Tensor, fraction: f64) -> Result<()> {
    if can_use_cpu_kernel(average) {
        return cpu::optimizer::update_average(average, latest, fraction);
    }
    copy_in_place(average, &(average + ((latest - average)? * fraction)?)?)
}

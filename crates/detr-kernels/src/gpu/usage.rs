//! Counts of the work that the host gives a GPU.

use super::Gpu;
use candle_core::Result;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// What some work needed from a GPU.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuUsage {
    /// Launches of this crate's kernels, and calls to cuBLASLt and cuDNN.
    pub launch_count: usize,
    /// Those of the launches that cuDNN ran. Any other convolution is a GEMM over im2col patches.
    pub cudnn_call_count: usize,
    /// Differentiated ops that are candle's own. Their launches are not in `launch_count`.
    pub candle_op_count: usize,
    /// How often the host waited for the queued work.
    pub synchronisation_count: usize,
    /// Bytes copied from the host.
    pub uploaded_bytes: usize,
    /// The most device memory that tensors and workspaces took at one time.
    pub peak_bytes: usize,
}

impl GpuUsage {
    /// Divides the counts of `repeat_count` repeats, rounding up. The peak stays that of all.
    pub fn average_over(self, repeat_count: usize) -> Self {
        Self {
            launch_count: self.launch_count.div_ceil(repeat_count),
            cudnn_call_count: self.cudnn_call_count.div_ceil(repeat_count),
            candle_op_count: self.candle_op_count.div_ceil(repeat_count),
            synchronisation_count: self.synchronisation_count.div_ceil(repeat_count),
            uploaded_bytes: self.uploaded_bytes.div_ceil(repeat_count),
            peak_bytes: self.peak_bytes,
        }
    }
}

#[derive(Default)]
pub struct Counters {
    launches: AtomicUsize,
    cudnn_calls: AtomicUsize,
    candle_ops: AtomicUsize,
    pub synchronisations: AtomicUsize,
    pub uploaded_bytes: AtomicUsize,
    is_measuring: AtomicBool,
}

impl Counters {
    pub fn count_launch(&self) {
        self.launches.fetch_add(1, Relaxed);
    }

    pub fn count_cudnn_call(&self) {
        self.cudnn_calls.fetch_add(1, Relaxed);
        self.count_launch();
    }

    fn take_counts(&self) -> [usize; 5] {
        [
            &self.launches,
            &self.cudnn_calls,
            &self.candle_ops,
            &self.synchronisations,
            &self.uploaded_bytes,
        ]
        .map(|counter| counter.swap(0, Relaxed))
    }
}

impl Gpu {
    /// Runs `work`, and counts what all threads give this GPU meanwhile.
    pub fn measure_usage<T>(&self, work: impl FnOnce() -> T) -> Result<(T, GpuUsage)> {
        let counters = &self.context.counters;
        self.driver.take_peak_memory()?;
        counters.take_counts();
        counters.is_measuring.store(true, Relaxed);
        let result = work();
        counters.is_measuring.store(false, Relaxed);
        let [
            launch_count,
            cudnn_call_count,
            candle_op_count,
            synchronisation_count,
            uploaded_bytes,
        ] = counters.take_counts();
        let peak_bytes = self.driver.take_peak_memory()?;
        let usage = GpuUsage {
            launch_count,
            cudnn_call_count,
            candle_op_count,
            synchronisation_count,
            uploaded_bytes,
            peak_bytes,
        };
        Ok((result, usage))
    }

    /// Calls `count_ops`, which walks a graph, only during [`Gpu::measure_usage`].
    pub fn count_candle_ops(&self, count_ops: impl FnOnce() -> usize) {
        if self.context.counters.is_measuring.load(Relaxed) {
            self.context.counters.candle_ops.fetch_add(count_ops(), Relaxed);
        }
    }
}

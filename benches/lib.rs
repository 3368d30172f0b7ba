//! Shared setup of the criterion benchmarks.

use candle_core::Device;
use criterion::Criterion;
use detr_nn::runtime;
use detr_train::workloads::{WORKLOADS, WorkloadOptions};

#[global_allocator]
static ALLOCATOR: runtime::Aligned = runtime::Aligned;

/// Benchmarks the workloads of the `bench` command for whose name `is_selected` returns true.
pub fn bench_workloads(criterion: &mut Criterion, is_selected: fn(&str) -> bool) {
    for (name, _) in WORKLOADS.into_iter().filter(|&(name, _)| is_selected(name)) {
        // Built lazily, so a workload that criterion's filter excludes costs nothing.
        let mut workload = None;
        criterion.bench_function(name, |bencher| {
            let workload = workload.get_or_insert_with(|| {
                WorkloadOptions::default()
                    .prepare(name, &Device::Cpu)
                    .expect("`name` is in `WORKLOADS`")
            });
            runtime::run_on_thread_pool(|| {
                bencher.iter(|| workload().expect("the workload succeeds"))
            });
        });
    }
}

//! Complete training steps and forward passes.

fn main() {
    let mut criterion = criterion::Criterion::default().sample_size(10).configure_from_args();
    detr_benches::bench_workloads(&mut criterion, |name| {
        !name.starts_with("matcher") && name != "augment"
    });
    criterion.final_summary();
}

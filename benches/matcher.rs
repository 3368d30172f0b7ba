//! Matching costs and assignment, for 100 queries and 92 logits.

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    detr_benches::bench_workloads(&mut criterion, |name| name.starts_with("matcher"));
    criterion.final_summary();
}

//! The most expensive ops at DETR-R50's shapes, forward alone and with backward.
//!
//! Criterion reports the throughput in elements; one element is one FLOP.

use candle_core::{Result, Tensor, Var};
use criterion::{Criterion, Throughput};
use detr_benches as _;
use detr_core::Seed;
use detr_nn::check::sample_normal;
use detr_nn::ops::{self, AttentionOptions, Epilogue, Window};
use detr_nn::runtime::run_on_thread_pool;

/// Benchmarks `op` on random inputs of the given `shapes`.
fn bench_op(
    criterion: &mut Criterion,
    name: &str,
    shapes: &[&[usize]],
    op: impl Fn(&[Tensor]) -> Result<Tensor> + Sync,
) -> Result<()> {
    let constants =
        shapes.iter().map(|shape| sample_normal(shape, Seed(0))).collect::<Result<Vec<_>>>()?;
    let variables = constants
        .iter()
        .map(|x| Ok(Var::from_tensor(x)?.into_inner()))
        .collect::<Result<Vec<_>>>()?;
    let (_, multiply_adds) = ops::count_multiply_adds(|| op(&constants));
    let mut group = criterion.benchmark_group(name);
    for (pass, inputs, gemm_count) in [("forward", &constants, 1), ("both", &variables, 3)] {
        if multiply_adds > 0 {
            group.throughput(Throughput::Elements(2 * gemm_count * multiply_adds));
        }
        let run_pass = || {
            op(inputs).and_then(|output| {
                output.track_op().then(|| detr_nn::backward(&output)).transpose()
            })
        };
        group.bench_function(pass, |bencher| {
            run_on_thread_pool(|| bencher.iter(|| run_pass().expect("the input shapes are valid")))
        });
    }
    group.finish();
    Ok(())
}

fn main() -> Result<()> {
    let criterion = &mut Criterion::default().sample_size(20).configure_from_args();
    for (name, input_shape, out_channels, window) in [
        ("conv 3x3 layer2", [2, 80, 100, 128], 128, Window::new(3, 1)),
        ("conv 3x3 layer4", [2, 20, 25, 512], 512, Window::new(3, 1)),
        ("conv 3x3 stride 2", [2, 80, 100, 256], 256, Window::new(3, 2)),
        ("conv 1x1 layer3", [2, 40, 50, 256], 1024, Window::new(1, 1)),
    ] {
        let weight_shape = [out_channels, window.kernel_size, window.kernel_size, input_shape[3]];
        bench_op(criterion, name, &[&input_shape, &weight_shape], |x| {
            ops::conv2d(&x[0], &x[1], window, None, None, Epilogue::RELU)
        })?;
    }
    bench_op(criterion, "linear ffn", &[&[1000, 256], &[2048, 256], &[2048]], |x| {
        ops::linear(&x[0], &x[1], Some(&x[2]), Epilogue::RELU)
    })?;
    bench_op(criterion, "attention", &[&[2, 500, 256][..]; 3], |x| {
        ops::attention(&x[0], &x[1], &x[2], 8, AttentionOptions::default())
    })?;
    bench_op(criterion, "layer norm", &[&[1000, 256], &[256], &[256]], |x| {
        ops::layer_norm(&x[0], &x[1], &x[2])
    })?;
    criterion.final_summary();
    Ok(())
}

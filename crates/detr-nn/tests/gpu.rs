//! The GPU path, with its kernels compiled for the host, against the reference implementations.

use candle_core::{DType, Device, Result, Tensor};
use detr_core::Seed;
use detr_nn::check::{self, Comparison, compute_relative_error, sample_normal};
use detr_nn::ops::{self, Window};
use detr_nn::runtime::{self, Download, Emulation, GpuOp, Precision, with_precision};
use detr_nn::{Conv2d, Linear, Params, init};

/// Asserts that the selected ops pass, and returns the largest forward error.
fn assert_ops_pass(
    emulation: Emulation,
    precision: Precision,
    is_selected: fn(GpuOp) -> bool,
) -> f64 {
    let comparisons = emulation.run(|| check::compare_ops(&Device::Cpu, precision, is_selected));
    let failures: Vec<_> = comparisons.iter().filter(|comparison| !comparison.is_ok).collect();
    assert!(!comparisons.is_empty() && failures.is_empty(), "{precision:?}: {failures:#?}");
    let errors = comparisons.into_iter().flat_map(|Comparison { errors, .. }| errors);
    errors.map(|errors| errors.forward).fold(0.0, f64::max)
}

#[test]
fn exact_kernels_match_reference() {
    assert!(assert_ops_pass(Emulation::default(), Precision::Exact, |_| true) < 1e-5);
}

#[test]
fn tf32_kernels_round_within_tolerance() {
    assert!(assert_ops_pass(Emulation::default(), Precision::Tf32, |_| true) > 1e-4);
}

#[test]
fn bf16_kernels_round_within_tolerance() {
    assert!(assert_ops_pass(Emulation::default(), Precision::Bf16, |_| true) > 2e-3);
}

#[test]
fn turing_computes_in_f32_when_asked_for_bf16() -> Result<()> {
    let turing = Emulation { is_turing: true, ..Emulation::default() };
    assert!(!turing.run(|| runtime::supports_bf16(&Device::Cpu))?);
    assert!(assert_ops_pass(turing, Precision::Bf16, |op| op <= GpuOp::Attention) < 1e-5);
    Ok(())
}

#[test]
fn convolution_runs_without_cudnn() {
    let emulation = Emulation { has_faulty_cudnn: true, ..Emulation::default() };
    assert!(assert_ops_pass(emulation, Precision::Exact, |op| op == GpuOp::Convolution) < 1e-5);
}

#[test]
fn each_faulty_op_fails_its_check_and_passes_once_disabled() -> Result<()> {
    assert_eq!(
        GpuOp::ALL.map(|op| op as usize).to_vec(),
        Vec::from_iter(0..=GpuOp::UpdateAverages as usize)
    );
    for op in GpuOp::ALL {
        Emulation { faulty_op: Some(op), ..Emulation::default() }.run(|| -> Result<()> {
            let passes = || {
                let comparisons =
                    check::compare_ops(&Device::Cpu, Precision::Bf16, |other| other == op);
                comparisons.iter().all(|comparison| comparison.is_ok)
            };
            assert!(!passes(), "{op:?} is faulty, but passes");
            runtime::disable_gpu_op(&Device::Cpu, op)?;
            assert!(passes(), "{op:?} is disabled, but fails");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn first_use_check_disables_only_the_faulty_op() -> Result<()> {
    let emulation = Emulation { faulty_op: Some(GpuOp::Linear), ..Emulation::default() };
    let disabled = emulation.run(|| check::disable_faulty_ops(&Device::Cpu, &[Precision::Bf16]))?;
    assert_eq!(disabled, [GpuOp::Linear]);
    Ok(())
}

fn count_launches<T>(work: impl FnOnce() -> Result<T>) -> Result<usize> {
    let (result, usage) = runtime::measure_gpu_usage(&Device::Cpu, work)?;
    result.map(|_| usage.unwrap().launch_count)
}

#[test]
fn only_a_recurring_shape_goes_to_cudnn() -> Result<()> {
    Emulation::default().run(|| {
        let params = Params::new(Seed(0), &Device::Cpu);
        let conv = Conv2d::new(8, 8, Window::new(3, 1), init::NORMAL, params.builder())?;
        let count =
            |side| count_launches(|| conv.forward(&sample_normal(&[1, side, 4, 8], Seed(1))?));
        let counts = [4, 5, 5, 5, 5, 4].into_iter().map(count).collect::<Result<Vec<_>>>()?;
        // im2col and a GEMM, or one call to cuDNN.
        assert_eq!(counts, [2, 2, 2, 1, 1, 2]);
        Ok(())
    })
}

#[test]
fn layer_follows_candles_own_optimiser() -> Result<()> {
    let run = || -> Result<Tensor> {
        let params = Params::new(Seed(0), &Device::Cpu);
        let (layer, x) = (Linear::new(8, 8, params.builder())?, sample_normal(&[3, 8], Seed(1))?);
        let forward = || ops::to_full_precision(&layer.forward(&ops::to_compute_dtype(&x)?)?);
        forward()?;
        for (_, weight) in params.trainable() {
            candle_core::Var::from_tensor(&weight)?.set(&weight.ones_like()?)?;
        }
        forward()
    };
    let actual = Emulation::default().run(|| with_precision(Precision::Bf16, run))?;
    assert!(compute_relative_error(&actual, &run()?)? < 1e-2);
    Ok(())
}

#[test]
fn earlier_download_shares_the_synchronisation_of_a_later_one() -> Result<()> {
    let (values, usage) = Emulation::default().run(|| {
        runtime::measure_gpu_usage(&Device::Cpu, || -> Result<_> {
            let [first, second] =
                [1f32, 2.0].map(|value| runtime::upload(vec![value], 1, &Device::Cpu));
            let earlier = Download::start(&[&first?.to_dtype(DType::BF16)?])?;
            Ok([runtime::download(&[&second?])?, earlier.read_values()?])
        })
    })?;
    assert_eq!(values?, [[2.0], [1.0]]);
    assert_eq!(
        usage.map(|usage| (usage.synchronisation_count, usage.uploaded_bytes)),
        Some((1, 8))
    );
    Ok(())
}

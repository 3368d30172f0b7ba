//! Training on the emulated GPU, against the reference implementations on the CPU.

#[path = "suite/learner.rs"]
mod learner;
#[expect(dead_code, reason = "shared with the target `suite`")]
#[path = "suite/sandbox.rs"]
mod sandbox;

use candle_core::Device;
use detr_nn::Pass;
use detr_nn::runtime::{Emulation, GpuOp, GpuUsage, Precision, disable_gpu_op, with_precision};
use detr_train::Lab;
use learner::create_learner;
use sandbox::Sandbox;

/// Runs `work` under `emulation` in a pool of its own, because the emulation is thread-local.
fn emulate<T: Send>(emulation: Emulation, work: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).stack_size(64 << 20);
    pool.build().unwrap().install(|| emulation.run(work))
}

fn assert_training_matches_reference(precision: Precision) {
    let checks = emulate(Emulation::default(), || {
        detr_train::check::compare_training(&Lab::default(), &Device::Cpu, precision)
    });
    assert_eq!(checks.len(), 38);
    let failures: Vec<_> = checks.iter().filter(|check| !check.ok).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn every_ablation_matches_reference_in_f32() {
    assert_training_matches_reference(Precision::Exact);
}

#[test]
fn every_ablation_matches_reference_in_bf16() {
    assert_training_matches_reference(Precision::Bf16);
}

#[test]
fn training_continues_with_any_one_op_disabled() {
    let settings = [
        "model.backbone.kind=resnet",
        "model.backbone.depth=18",
        "model.backbone.frozen_stages=0",
        "pictures.short_side=32",
        "train.average=0.9",
        "optimizer.rate=1e-5",
        "train.bf16=true",
    ];
    let recipe = Lab::default().recipe("shapes-panoptic", &[], &settings).unwrap();
    let compute_losses = || {
        let (mut learner, batches) = create_learner(&recipe);
        [(); 2].map(|()| learner.step(&batches, 1.0).unwrap().loss)
    };
    let expected = compute_losses();
    for op in GpuOp::ALL {
        let actual = emulate(Emulation { faulty_op: Some(op), ..Emulation::default() }, || {
            disable_gpu_op(&Device::Cpu, op).unwrap();
            compute_losses()
        });
        let is_close = actual
            .iter()
            .zip(expected)
            .all(|(actual, expected)| (actual / expected - 1.0).abs() < 0.05);
        assert!(is_close, "{op:?}: {actual:?}, expected {expected:?}");
    }
}

#[test]
fn parts_receive_f32_although_activations_are_bf16() {
    use candle_core::DType::{BF16, F32};
    let recipe = Lab::default().recipe("shapes-panoptic", &[], &[]).unwrap();
    let (learner, [batch]) = create_learner(&recipe);
    let forward = || learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
    let output = emulate(Emulation::default(), || with_precision(Precision::Bf16, forward));
    let set = output.get_final_predictions();
    let at_seams =
        [&output.projected.values, &output.memory.values, &set.embeddings, &set.logits, &set.boxes];
    assert_eq!(at_seams.map(|tensor| tensor.dtype()), [F32; 5]);
    assert!(output.feature_maps.iter().all(|level| level.values.dtype() == BF16));
}

fn measure_step(options: &str) -> GpuUsage {
    let result = Sandbox::new()
        .run_for_json(&format!("bench train-step --emulate-gpu --threads 1 --repeats 1 {options}"));
    serde_json::from_value(result["workloads"][0]["gpu"].clone()).unwrap()
}

#[test]
fn bf16_step_stays_within_its_launch_and_memory_budgets() {
    let [bf16, f32] = ["bf16", "f32"]
        .map(|precision| measure_step(&format!("--batch-size 16 --precision {precision}")));
    assert!(bf16.launch_count < 1200, "{bf16:?}");
    assert_eq!((bf16.synchronisation_count, bf16.candle_op_count), (1, 0));
    assert!(bf16.peak_bytes as f64 <= 0.6 * f32.peak_bytes as f64, "{bf16:?}, {f32:?}");
}

#[test]
fn dc5_at_batch_4_fits_in_16_gb_and_checkpointing_lowers_it() {
    // 1333x1000, which is larger than the paper's 1333x800.
    let options =
        "--set model.backbone.dilated=true --batch-size 4 --image-size 1000 --precision bf16";
    let [stored, recomputed] = [false, true].map(|is_on| {
        measure_step(&format!("{options} --set train.gradient_checkpointing={is_on}")).peak_bytes
    });
    assert!(stored < 16_000_000_000 && recomputed < stored, "{stored}, {recomputed}");
}

#[cfg(feature = "cuda")]
#[test]
fn missing_gpu_is_reported_with_its_ordinal() {
    Sandbox::new().assert_fails_with("--device cuda:99", "GPU 99");
}

//! Muon against PyTorch and against its definition, and in training.

use crate::sandbox::Sandbox;
use candle_core::{Device, Result, Tensor};
use detr_core::Seed;
use detr_nn::check::{compute_relative_error, sample_normal};
use detr_nn::ops::with_reference_implementations;
use detr_train::optim::{Muon, Optimizer, Parameter, StepOptions};
use serde::Deserialize;

const OPTIONS: StepOptions = StepOptions {
    step_number: 1,
    schedule_factor: 1.0,
    weight_decay: 0.0,
    gradient_scale: 1.0,
    max_gradient_norm: 0.0,
};

fn create_state(name: &str, weight: &Tensor) -> Result<(Vec<&'static str>, Vec<Tensor>)> {
    Ok(Muon::default().create_state(name, weight)?.into_iter().unzip())
}

/// Returns `initial` after one step for each of `gradients`.
fn run_steps(
    initial: &Tensor,
    gradients: &[Tensor],
    learning_rate: f64,
    weight_decay: f64,
) -> Result<Tensor> {
    let (muon, weight) = (Muon { matrix_rate_factor: 1.0, ..Muon::default() }, &initial.copy()?);
    let (name, (_, state)) = ("weight", &create_state("weight", weight)?);
    for gradient in gradients {
        let parameter = Parameter { name, weight, gradient, state, learning_rate };
        muon.step(&[parameter], &StepOptions { weight_decay, ..OPTIONS })?;
    }
    Ok(weight.clone())
}

/// `benches/peers/muon.py` wrote the fixture. PyTorch iterates in bf16, which sets the tolerance.
#[test]
fn three_steps_match_pytorch() -> Result<()> {
    type Matrix = Vec<Vec<f32>>;
    #[derive(Deserialize)]
    struct Case {
        learning_rate: f64,
        weight_decay: f64,
        initial: Matrix,
        gradients: Vec<Matrix>,
        expected: Matrix,
    }
    let cases: [Case; 3] = serde_json::from_str(include_str!("../fixtures/muon.json")).unwrap();
    let to_tensor = |matrix: Matrix| Tensor::new(matrix, &Device::Cpu);
    for Case { learning_rate, weight_decay, initial, gradients, expected } in cases {
        let gradients = gradients.into_iter().map(to_tensor).collect::<Result<Vec<_>>>()?;
        let (initial, expected) = (to_tensor(initial)?, to_tensor(expected)?);
        let actual = run_steps(&initial, &gradients, learning_rate, weight_decay)?;
        let decayed = (initial * (1.0 - learning_rate * weight_decay).powi(3))?;
        let error = compute_relative_error(&(actual - &decayed)?, &(expected - decayed)?)?;
        println!("{error}");
        assert!(error < 0.05, "{error}");
    }
    Ok(())
}

#[test]
fn update_applies_the_polynomial_to_each_singular_value() -> Result<()> {
    // The rows are orthogonal, with the norms 5 and 12.
    let gradient = Tensor::new(&[[3f32, 0.0, 4.0], [0.0, 12.0, 0.0]], &Device::Cpu)?;
    let iterate = |s: f32, _| 3.4445 * s - 4.775 * s.powi(3) + 2.0315 * s.powi(5);
    let [first, second] = [5.0 / 13.0, 12.0 / 13.0].map(|s| (0..5).fold(s, iterate));
    let direction =
        Tensor::new(&[[0.6 * first, 0.0, 0.8 * first], [0.0, second, 0.0]], &Device::Cpu)?;
    let actual = run_steps(&gradient.zeros_like()?, &[gradient], 1.0, 0.0)?;
    assert!(compute_relative_error(&actual, &(direction * (-0.2 * 3f64.sqrt()))?)? < 1e-4);
    Ok(())
}

#[test]
fn cpu_kernel_matches_reference() -> Result<()> {
    for shape in [&[64, 64][..], &[33, 130], &[130, 33], &[16, 3, 3, 8], &[2, 1100]] {
        let initial = sample_normal(shape, Seed(0))?;
        let gradients =
            [sample_normal(shape, Seed(1))?, initial.zeros_like()?, sample_normal(shape, Seed(2))?];
        let run = || run_steps(&initial, &gradients, 0.1, 0.1)? - &initial;
        let error = compute_relative_error(&run()?, &with_reference_implementations(run)?)?;
        assert!(error < 1e-4, "{shape:?}: {error}");
    }
    Ok(())
}

#[test]
fn only_hidden_matrices_are_orthogonalised() -> Result<()> {
    for (name, shape, is_hidden) in [
        ("encoder.layers.0.ffn.fc1.weight", &[128, 64][..], true),
        ("backbone.layer1.0.conv2.weight", &[64, 3, 3, 64], true),
        ("backbone.stock.1.weight", &[64, 64, 3, 3], true),
        ("backbone.conv1.weight", &[64, 7, 7, 3], false),
        ("backbone.stock.0.weight", &[64, 3, 7, 7], false),
        ("decoder.queries.table", &[100, 64], false),
        ("decoder.class_head.weight", &[92, 64], false),
        ("decoder.norm.weight", &[64], false),
    ] {
        let (keys, _) = create_state(name, &sample_normal(shape, Seed(0))?)?;
        assert_eq!(keys == ["momentum"], is_hidden, "{name}");
    }
    Ok(())
}

#[test]
fn infinite_gradient_changes_no_parameter() -> Result<()> {
    let run = |infinite_index: usize, max_gradient_norm| -> Result<()> {
        let initial = [sample_normal(&[4, 5], Seed(0))?, sample_normal(&[4], Seed(1))?];
        let (weights, mut gradients) = ([initial[0].copy()?, initial[1].copy()?], initial.clone());
        gradients[infinite_index] = (&gradients[infinite_index] * f64::INFINITY)?;
        let states = [create_state("weight", &weights[0])?.1, create_state("bias", &weights[1])?.1];
        let parameters = [0, 1].map(|index| Parameter {
            name: ["weight", "bias"][index],
            weight: &weights[index],
            gradient: &gradients[index],
            state: &states[index],
            learning_rate: 0.1,
        });
        let options = StepOptions { max_gradient_norm, weight_decay: 0.1, ..OPTIONS };
        assert!(!Muon::default().step(&parameters, &options)?.to_scalar::<f32>()?.is_finite());
        for (actual, expected) in weights.iter().zip(&initial) {
            assert_eq!(compute_relative_error(actual, expected)?, 0.0);
        }
        for state in states.iter().flatten() {
            assert_eq!(state.abs()?.sum_all()?.to_scalar::<f32>()?, 0.0);
        }
        Ok(())
    };
    for (index, max_norm) in [(0, 0.0), (0, 0.1), (1, 0.0), (1, 0.1)] {
        run(index, max_norm)?;
        with_reference_implementations(|| run(index, max_norm))?;
    }
    Ok(())
}

#[test]
fn resumed_run_equals_uninterrupted_run() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let options = "--recipe shapes --data data --epochs 2 --set optimizer.kind=muon";
    sandbox.run_for_json(&format!("{options} --out whole"));
    sandbox.fail_first_evaluation(&format!("{options} --out resumed"));
    sandbox.run_for_json("train --resume resumed");
    assert_eq!(sandbox.read("resumed/last.safetensors"), sandbox.read("whole/last.safetensors"));
}

#[test]
fn invalid_settings_are_named() {
    for setting in
        ["momentum=1", "iterations=0", "matrix_rate_factor=0", "betas=[0.9,1]", "iteration=5"]
    {
        let key = setting.split('=').next().unwrap();
        let arguments = format!("inspect --set optimizer.kind=muon --set optimizer.{setting}");
        Sandbox::new().assert_fails_with(&arguments, key);
    }
}

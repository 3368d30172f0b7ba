//! Checks of the ops that are not differentiable functions of their inputs.

use super::{RelativeErrors, compute_relative_error, sample_normal};
use crate::gpu::GpuOp;
use crate::graph::backward;
use crate::layers::Linear;
use crate::ops::{self, AdamWStep, ParameterUpdate, with_reference_implementations};
use candle_core::{DType, Device, Result, Tensor, Var};
use detr_core::{Seed, Size};
use detr_kernels::descriptors::Padding;

/// Computes a result on a device, from inputs of a dtype.
type Scenario = fn(&Device, DType) -> Result<Tensor>;

pub const SCENARIOS: [(GpuOp, &str, Scenario); 6] = [
    (GpuOp::Linear, "weight copies after an update", run_updated_layer),
    (GpuOp::AttachGradients, "attached gradients", run_attached_gradients),
    (GpuOp::NormaliseImages, "image normalisation", run_image_normalisation),
    (GpuOp::SinePositions, "sine positions", run_sine_positions),
    (GpuOp::AdamW, "AdamW", run_adamw),
    (GpuOp::UpdateAverages, "weight average", run_weight_average),
];

/// Compares `run` on `device` with the reference implementations in f64.
pub fn compare_scenario(run: Scenario, device: &Device) -> Result<RelativeErrors> {
    let expected = with_reference_implementations(|| run(&Device::Cpu, DType::F64))?;
    Ok(RelativeErrors {
        forward: compute_relative_error(&run(device, DType::F32)?, &expected)?,
        backward: 0.0,
    })
}

fn draw_tensor(shape: &[usize], seed: u64, device: &Device, dtype: DType) -> Result<Tensor> {
    sample_normal(shape, Seed(seed))?.to_dtype(dtype)?.to_device(device)
}

/// Returns two tensors, of which the first spans several chunks.
fn draw_pair(seed: u64, device: &Device, dtype: DType) -> Result<[Tensor; 2]> {
    Ok([draw_tensor(&[70_001], seed, device, dtype)?, draw_tensor(&[9_000], !seed, device, dtype)?])
}

/// Returns a layer's output after its weight has changed in place.
fn run_updated_layer(device: &Device, dtype: DType) -> Result<Tensor> {
    let draw = |shape: &[usize], seed| draw_tensor(shape, seed, device, dtype);
    let (x, weight, latest) = (draw(&[5, 304], 0)?, draw(&[120, 304], 1)?, draw(&[120, 304], 2)?);
    let layer = Linear::from_tensors(weight.clone(), draw(&[120], 3)?);
    let forward = || ops::to_full_precision(&layer.forward(&ops::to_compute_dtype(&x)?)?);
    forward()?;
    with_reference_implementations(|| ops::update_averages(&[[&weight, &latest]], 0.75))?;
    forward()
}

/// Returns the value, followed by the inputs' gradients.
fn run_attached_gradients(device: &Device, dtype: DType) -> Result<Tensor> {
    let create_input = |length| -> Result<_> {
        let gradient = sample_normal(&[length], Seed(length as u64))?.to_vec1::<f32>()?;
        Ok((Var::zeros(length, dtype, device)?, gradient))
    };
    let inputs = [create_input(7)?, create_input(90)?];
    let pairs = inputs.iter().map(|(input, gradient)| (input.as_tensor(), gradient.clone()));
    let value = (ops::attach_gradients(2.5, pairs.collect())? * 3.0)?;
    let store = backward(&value)?;
    let gradients = inputs.iter().filter_map(|(input, _)| store.get(input).cloned());
    Tensor::cat(&[value.reshape(1)?].into_iter().chain(gradients).collect::<Vec<_>>(), 0)
}

fn run_image_normalisation(device: &Device, _: DType) -> Result<Tensor> {
    let bytes: Vec<_> = (0..1500usize).map(|index| (index * 37 % 256) as u8).collect();
    let images = [Size::new(21, 9), Size::new(13, 30)]
        .map(|size| (&bytes[size.width..][..3 * size.area()], size));
    ops::normalise_images(&images, device)
}

fn run_sine_positions(device: &Device, _: DType) -> Result<Tensor> {
    let padding = Padding { full: Size::new(9, 7), valid: vec![Size::new(9, 4), Size::new(5, 7)] };
    let encode =
        |is_centred| ops::encode_sine_positions(&padding, &[1.0, 0.3, 0.01], is_centred, device);
    Tensor::cat(&[encode(false)?, encode(true)?], 0)
}

/// Returns the change of two weights over three clipped steps, and a fourth with a NaN gradient.
fn run_adamw(device: &Device, dtype: DType) -> Result<Tensor> {
    let weights = draw_pair(0, device, dtype)?;
    let create_moments =
        |weight: &Tensor| -> Result<_> { Ok([weight.zeros_like()?, weight.zeros_like()?]) };
    let moments = [create_moments(&weights[0])?, create_moments(&weights[1])?];
    for step_number in 1..=4 {
        let [first, second] = draw_pair(step_number as u64, device, dtype)?;
        let gradients = [first, (second * if step_number == 4 { f64::NAN } else { 1.0 })?];
        let updates = [0, 1].map(|index| ParameterUpdate {
            weight: &weights[index],
            moments: &moments[index],
            gradient: &gradients[index],
            learning_rate: [0.1, 0.3][index],
        });
        let step = AdamWStep {
            step_number,
            betas: [0.9, 0.999],
            epsilon: 1e-3,
            weight_decay: 0.1,
            gradient_scale: 0.5,
            max_gradient_norm: 1.0,
        };
        ops::adamw_step(&updates, step)?;
    }
    Tensor::cat(&weights, 0)? - Tensor::cat(&draw_pair(0, device, dtype)?, 0)?
}

fn run_weight_average(device: &Device, dtype: DType) -> Result<Tensor> {
    let (averages, latest) = (draw_pair(0, device, dtype)?, draw_pair(1, device, dtype)?);
    ops::update_averages(&[0, 1].map(|index| [&averages[index], &latest[index]]), 0.3)?;
    Tensor::cat(&averages, 0)
}

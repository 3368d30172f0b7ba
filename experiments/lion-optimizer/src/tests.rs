//! The update rule against a scalar implementation.

use super::*;
use candle_core::Device;

#[test]
fn steps_equal_scalar_reference() -> Result<()> {
    let (learning_rate, weight_decay, max_gradient_norm) = (0.1, 0.5, 1.0);
    let (mut expected_weights, mut expected_momenta) = ([1.0, -2.0, 0.5], [0.0; 3]);
    let to_tensor = |values: [f64; 3]| Tensor::new(&values.map(|value| value as f32), &Device::Cpu);
    let (weight, state) = (to_tensor(expected_weights)?, [to_tensor(expected_momenta)?]);
    // The first gradient is clipped. In the second step, the momentum outweighs the first element's.
    let gradients = [[6.0, -8.0, 0.0], [-0.04, 0.5, 0.0], [-0.9, 0.1, 0.3]];
    for (step_number, gradient) in (1..).zip(gradients) {
        let parameter = Parameter {
            name: "weight",
            weight: &weight,
            gradient: &to_tensor(gradient)?,
            state: &state,
            learning_rate,
        };
        let options = StepOptions {
            step_number,
            schedule_factor: 1.0,
            weight_decay,
            gradient_scale: 0.5,
            max_gradient_norm,
        };
        let actual_norm = Lion::default().step(&[parameter], &options)?.to_scalar::<f32>()?;

        let norm = 0.5 * gradient.iter().map(|value| value * value).sum::<f64>().sqrt();
        assert!((f64::from(actual_norm) - norm).abs() < 1e-6, "{actual_norm}, expected {norm}");
        for index in 0..3 {
            let gradient = 0.5 * gradient[index] * (max_gradient_norm / norm).min(1.0);
            let (weight, momentum) = (&mut expected_weights[index], &mut expected_momenta[index]);
            let interpolated = 0.9 * *momentum + 0.1 * gradient;
            let sign = f64::from(interpolated > 0.0) - f64::from(interpolated < 0.0);
            *weight -= learning_rate * (sign + weight_decay * *weight);
            *momentum = 0.99 * *momentum + 0.01 * gradient;
        }
        for (actual, expected) in [(&weight, expected_weights), (&state[0], expected_momenta)] {
            let error = (actual - to_tensor(expected)?)?.abs()?.max(0)?.to_scalar::<f32>()?;
            assert!(error < 1e-6, "step {step_number}: {actual}, expected {expected:?}");
        }
    }
    Ok(())
}

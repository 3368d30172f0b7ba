//! Muon's update of one weight matrix.

use super::gemm::{DataType, Dense, Gemm, NO_EPILOGUE, Operand};
use super::optimizer::sum_squares;
use crate::descriptors::MuonStep;
use crate::error::{Result, check_length};

/// Updates `weight` and the moving average `momentum` of its `gradient` in place. All three are
/// row-major matrices of `shape`.
pub fn apply_muon(
    [weight, momentum]: [&mut [f32]; 2],
    gradient: &[f32],
    shape: [usize; 2],
    learning_rate: f64,
    step: MuonStep,
) -> Result<()> {
    check_length("weight", weight.len(), &shape)?;
    check_length("momentum", momentum.len(), &shape)?;
    check_length("gradient", gradient.len(), &shape)?;
    let (decay, complement) = (step.momentum as f32, (1.0 - step.momentum) as f32);
    let look_ahead = |(momentum, &gradient): (&mut f32, &f32)| {
        *momentum = decay * *momentum + complement * gradient;
        decay * *momentum + complement * gradient
    };
    let direction = momentum.iter_mut().zip(gradient).map(look_ahead).collect();
    let direction = orthogonalise(direction, shape, step.iteration_count);
    let [weight_factor, direction_factor] =
        step.get_update_factors(learning_rate, shape).map(|factor| factor as f32);
    for (weight, direction) in weight.iter_mut().zip(direction) {
        *weight = weight_factor * *weight + direction_factor * direction;
    }
    Ok(())
}

/// Moves the singular values of `x` towards 1 by Newton-Schulz iteration, on its smaller Gram matrix.
fn orthogonalise(mut x: Vec<f32>, [rows, columns]: [usize; 2], iteration_count: usize) -> Vec<f32> {
    let inverse_norm = sum_squares(&x).sqrt().max(MuonStep::MIN_NORM).recip() as f32;
    x.iter_mut().for_each(|value| *value *= inverse_norm);
    let [a, b, c] = MuonStep::COEFFICIENTS.map(|coefficient| coefficient as f32);
    let (side, is_wide) = (rows.min(columns), rows <= columns);
    for _ in 0..iteration_count {
        let matrix = Dense { values: &x, column_count: columns };
        let (x_rows, x_columns) = (Operand::from_rows(&matrix), Operand::from_columns(&matrix));
        let gram = if is_wide { multiply(x_rows, x_rows) } else { multiply(x_columns, x_columns) };

        // a I + b G + c G² is symmetric, so it is read in whichever layout needs no transposition.
        let gram_matrix = Dense { values: &gram, column_count: side };
        let mut polynomial =
            multiply(Operand::from_rows(&gram_matrix), Operand::from_columns(&gram_matrix));
        polynomial
            .iter_mut()
            .zip(&gram)
            .for_each(|(square, gram)| *square = c * *square + b * gram);
        polynomial.iter_mut().step_by(side + 1).for_each(|diagonal| *diagonal += a);
        let polynomial = Dense { values: &polynomial, column_count: side };
        x = match is_wide {
            true => multiply(Operand::from_rows(&polynomial), x_columns),
            false => multiply(x_rows, Operand::from_columns(&polynomial)),
        };
    }
    x
}

fn multiply(a: Operand, b: Operand) -> Vec<f32> {
    Gemm::new(a, b, DataType::F32).compute(None, NO_EPILOGUE)
}

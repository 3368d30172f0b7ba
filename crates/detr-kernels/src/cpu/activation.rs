//! GELU and SiLU.

use super::buffer::allocate_uninit;
use super::chunks::CHUNK_LENGTH;
use super::simd::{exp, load, splat, store, vector_offsets, vectorise};
use crate::descriptors::Activation;
use crate::error::{Result, check_length};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// Returns `activation(x)`, elementwise.
pub fn activate(x: &[f32], activation: Activation) -> Vec<f32> {
    let mut y = allocate_uninit(x.len());
    y.par_chunks_mut(CHUNK_LENGTH).zip(x.par_chunks(CHUNK_LENGTH)).for_each(|(y, x)| {
        vectorise!(simd => for offset in vector_offsets(x.len()) {
            let x = load(simd, x, offset);
            store(x * compute_gate(x, activation).0, y, offset);
        })
    });
    y
}

/// Turns `gradient` from `dy` into `dx` in place.
pub fn activate_backward(gradient: &mut [f32], x: &[f32], activation: Activation) -> Result<()> {
    check_length("gradient", gradient.len(), &[x.len()])?;
    let chunks = gradient.par_chunks_mut(CHUNK_LENGTH).zip(x.par_chunks(CHUNK_LENGTH));
    chunks.for_each(|(gradient, x)| {
        vectorise!(simd => for offset in vector_offsets(x.len()) {
            let x = load(simd, x, offset);
            let (gate, derivative) = compute_gate(x, activation);
            store(load(simd, gradient, offset) * x.mul_add(derivative, gate), gradient, offset);
        })
    });
    Ok(())
}

/// Returns the gate at `x`, and its derivative.
#[inline(always)]
fn compute_gate<S: Simd>(x: f32x16<S>, activation: Activation) -> (f32x16<S>, f32x16<S>) {
    let (magnitude, one) = (x.abs(), splat(x.simd, 1.0));
    // Both gates satisfy `gate(x) = 1 - gate(-x)`, so only the lower tail is computed.
    let (tail, derivative) = match activation {
        Activation::Gelu => {
            // Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 1.5e-7.
            let gaussian = exp(x * x * -0.5);
            let t = one / (magnitude * (0.327_591_1 * FRAC_1_SQRT_2) + one);
            let mut polynomial = splat(x.simd, 1.061_405_4);
            for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                polynomial = polynomial.mul_add(t, splat(x.simd, coefficient));
            }
            (polynomial * t * gaussian * 0.5, gaussian * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI))
        }
        Activation::Silu => {
            let exponential = exp(-magnitude);
            let tail = exponential / (one + exponential);
            (tail, tail * (one - tail))
        }
    };
    (x.simd_lt(0.0).select(tail, one - tail), derivative)
}

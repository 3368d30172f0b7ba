//! The matrices of F(4, 3), written out as sums. Each is applied along both axes of a tile.

use crate::cpu::simd::{splat, unroll};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

/// A linear map from `INPUTS` values to `OUTPUTS`.
pub trait Transform<const INPUTS: usize, const OUTPUTS: usize> {
    fn apply_1d<S: Simd>(values: [f32x16<S>; INPUTS]) -> [f32x16<S>; OUTPUTS];

    /// Transforms a square along both axes, for sixteen channels. `read` and `write` take row-major
    /// indices.
    #[inline(always)]
    #[rustfmt::skip]
    fn apply_2d<S: Simd>(
        simd: S,
        read: impl Fn(usize) -> f32x16<S>,
        mut write: impl FnMut(usize, f32x16<S>),
    ) {
        let zero = splat(simd, 0.0);
        let mut intermediate = [[zero; INPUTS]; OUTPUTS];
        unroll::<INPUTS>(#[inline(always)] |column| {
            let mut values = [zero; INPUTS];
            unroll::<INPUTS>(#[inline(always)] |row| values[row] = read(row * INPUTS + column));
            let values = Self::apply_1d(values);
            unroll::<OUTPUTS>(#[inline(always)] |row| intermediate[row][column] = values[row]);
        });
        unroll::<OUTPUTS>(#[inline(always)] |row| {
            let values = Self::apply_1d(intermediate[row]);
            unroll::<OUTPUTS>(#[inline(always)] |column| {
                write(row * OUTPUTS + column, values[column])
            });
        });
    }
}

/// `Bᵀ`: from a tile's inputs to its points.
pub struct Inputs;
/// `G`: from a kernel's weights to its points.
pub struct Weights;
/// `Aᵀ`: from the GEMMs' results at the points to a tile's outputs.
pub struct Outputs;
/// `A`: from the outputs' gradient to that of the GEMMs' results.
pub struct OutputGradients;
/// `Gᵀ`: from the gradient of the weights' points to that of the weights.
pub struct WeightGradients;

/// The polynomials are evaluated at 0, infinity, and these two points with either sign. Their
/// rounding error is several times smaller than that of the usual 1 and 2.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const NEAR_SQUARED: f32 = NEAR * NEAR;
const FAR_SQUARED: f32 = FAR * FAR;
/// The factors of the weights at 0, at `±NEAR` and at `±FAR`.
const WEIGHT_SCALES: [f32; 3] = [
    1.0 / (NEAR_SQUARED * FAR_SQUARED),
    0.5 / (NEAR_SQUARED * (NEAR_SQUARED - FAR_SQUARED)),
    0.5 / (FAR_SQUARED * (FAR_SQUARED - NEAR_SQUARED)),
];

/// Returns `even ± point * odd`.
#[inline(always)]
fn evaluate_signed_pair<S: Simd>(even: f32x16<S>, odd: f32x16<S>, point: f32) -> [f32x16<S>; 2] {
    [odd.mul_add(point, even), odd.mul_add(-point, even)]
}

impl Transform<6, 6> for Inputs {
    #[inline(always)]
    fn apply_1d<S: Simd>([a, b, c, d, e, f]: [f32x16<S>; 6]) -> [f32x16<S>; 6] {
        let near =
            evaluate_signed_pair(c.mul_add(-FAR_SQUARED, e), b.mul_add(-FAR_SQUARED, d), NEAR);
        let far =
            evaluate_signed_pair(c.mul_add(-NEAR_SQUARED, e), b.mul_add(-NEAR_SQUARED, d), FAR);
        let first =
            a.mul_add(NEAR_SQUARED * FAR_SQUARED, c.mul_add(-NEAR_SQUARED - FAR_SQUARED, e));
        let last = b.mul_add(NEAR_SQUARED * FAR_SQUARED, d.mul_add(-NEAR_SQUARED - FAR_SQUARED, f));
        [first, near[0], near[1], far[0], far[1], last]
    }
}

impl Transform<3, 6> for Weights {
    #[inline(always)]
    fn apply_1d<S: Simd>([a, b, c]: [f32x16<S>; 3]) -> [f32x16<S>; 6] {
        let near = evaluate_signed_pair(
            c.mul_add(NEAR_SQUARED, a) * WEIGHT_SCALES[1],
            b,
            NEAR * WEIGHT_SCALES[1],
        );
        let far = evaluate_signed_pair(
            c.mul_add(FAR_SQUARED, a) * WEIGHT_SCALES[2],
            b,
            FAR * WEIGHT_SCALES[2],
        );
        [a * WEIGHT_SCALES[0], near[0], near[1], far[0], far[1], c]
    }
}

impl Transform<6, 4> for Outputs {
    #[inline(always)]
    fn apply_1d<S: Simd>([a, b, c, d, e, f]: [f32x16<S>; 6]) -> [f32x16<S>; 4] {
        let (near_even, near_odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
        [
            a + near_even + far_even,
            near_odd.mul_add(NEAR, far_odd * FAR),
            near_even.mul_add(NEAR_SQUARED, far_even * FAR_SQUARED),
            near_odd.mul_add(NEAR * NEAR_SQUARED, far_odd.mul_add(FAR * FAR_SQUARED, f)),
        ]
    }
}

impl Transform<4, 6> for OutputGradients {
    #[inline(always)]
    fn apply_1d<S: Simd>([a, b, c, d]: [f32x16<S>; 4]) -> [f32x16<S>; 6] {
        let near =
            evaluate_signed_pair(c.mul_add(NEAR_SQUARED, a), d.mul_add(NEAR_SQUARED, b), NEAR);
        let far = evaluate_signed_pair(c.mul_add(FAR_SQUARED, a), d.mul_add(FAR_SQUARED, b), FAR);
        [a, near[0], near[1], far[0], far[1], d]
    }
}

impl Transform<6, 3> for WeightGradients {
    #[inline(always)]
    fn apply_1d<S: Simd>([a, b, c, d, e, f]: [f32x16<S>; 6]) -> [f32x16<S>; 3] {
        let (near, far) = ((b + c) * WEIGHT_SCALES[1], (d + e) * WEIGHT_SCALES[2]);
        [
            a.mul_add(WEIGHT_SCALES[0], near + far),
            (b - c).mul_add(NEAR * WEIGHT_SCALES[1], (d - e) * (FAR * WEIGHT_SCALES[2])),
            near.mul_add(NEAR_SQUARED, far.mul_add(FAR_SQUARED, f)),
        ]
    }
}

//! A vectorised softmax denominator, which dominates the matching time when there are few objects.

use detr_core::approximate_exp;

const LANE_COUNT: usize = 8;

/// Returns the maximum of `logits`, and the sum of `exp(logit - maximum)`.
pub fn compute_max_and_denominator(logits: &[f32]) -> (f32, f32) {
    let max = |a: f32, b: f32| if a > b { a } else { b };
    let max_logit = map_reduce(logits, f32::NEG_INFINITY, |logit| logit, max);
    (max_logit, map_reduce(logits, 0.0, |logit| exp(logit - max_logit), |a, b| a + b))
}

/// Reduces the mapped `values` in independent lanes, which lets the compiler use SIMD instructions.
#[inline(always)]
fn map_reduce(
    values: &[f32],
    identity: f32,
    map: impl Fn(f32) -> f32,
    reduce: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [identity; LANE_COUNT];
    let (chunks, remainder) = values.as_chunks::<LANE_COUNT>();
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| reduce(lanes[lane], map(chunk[lane])));
    }
    lanes.into_iter().chain(remainder.iter().map(|&value| map(value))).fold(identity, &reduce)
}

/// Returns `eˣ` for `x <= 0`, in arithmetic that the compiler vectorises with the enclosing loop.
///
/// It uses no fused multiply-add, so the result does not depend on the instruction set.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    approximate_exp(
        if x < -64.0 { -64.0 } else { x },
        [std::f32::consts::LN_2],
        |constant| constant,
        |a, b, c| a * b + c,
        |value, shift| f32::from_bits(value.to_bits() << shift),
    )
}

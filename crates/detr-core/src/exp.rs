//! An exponential that vectorises, shared by the matcher and the CPU kernels.

use std::ops::{Mul, Sub};

/// Returns `eˣ` for `x` in `-64..=88`, to a few parts in ten million. Unlike [`f32::exp`], it is plain
/// arithmetic, so `T` may be a SIMD vector, and a loop over scalars is vectorised.
///
/// `ln_2_terms` sum to `ln 2`; two terms reduce the range more exactly than one. `splat` converts a
/// constant, `mul_add` computes `a * b + c`, fused or not, and `shift_left` shifts a value's bits.
#[inline(always)]
pub fn approximate_exp<T: Copy + Mul<Output = T> + Sub<Output = T>, const N: usize>(
    x: T,
    ln_2_terms: [f32; N],
    splat: impl Fn(f32) -> T,
    mul_add: impl Fn(T, T, T) -> T,
    shift_left: impl Fn(T, u32) -> T,
) -> T {
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    const ROUNDING_OFFSET: f32 = 12_582_912.0 + 127.0;
    let biased_exponent = mul_add(x, splat(std::f32::consts::LOG2_E), splat(ROUNDING_OFFSET));
    let exponent = biased_exponent - splat(ROUNDING_OFFSET);
    let mut remainder = x;
    for term in ln_2_terms {
        remainder = mul_add(exponent, splat(-term), remainder);
    }
    let mut series = splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = mul_add(series, remainder, splat(coefficient));
    }
    series * shift_left(biased_exponent, f32::MANTISSA_DIGITS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_error_is_below_1e_6() {
        for x in (-6400..=8800).map(|index| index as f32 / 100.0) {
            let actual = approximate_exp(
                x,
                [355.0 / 512.0, -2.121_944_4e-4],
                |constant| constant,
                f32::mul_add,
                |value, shift| f32::from_bits(value.to_bits() << shift),
            );
            assert!((f64::from(actual) / f64::from(x).exp() - 1.0).abs() < 1e-6, "{x}: {actual}");
        }
    }
}

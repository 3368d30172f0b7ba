//! Dropout masks, hashed from each element's index.

use super::simd::{splat, store, vector_offsets, vectorise};
use crate::descriptors::DropoutMask;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

/// Returns the factor of each of `length` elements: zero if it is dropped, else `mask.scale`.
pub fn generate_factors(mask: DropoutMask, length: usize) -> Vec<f32> {
    let mut factors = vec![0.0; length];
    let destination = &mut factors[..];
    vectorise!(simd => for offset in vector_offsets(length) {
        store(compute_factors(simd, mask, offset, 1), destination, offset);
    });
    factors
}

/// Returns the factors of the sixteen elements at `first_index + lane * stride`.
#[inline(always)]
pub(super) fn compute_factors<S: Simd>(
    simd: S,
    mask: DropoutMask,
    first_index: usize,
    stride: usize,
) -> f32x16<S> {
    let indices = u32x16::from_fn(simd, |lane| lane as u32) * stride as u32 + first_index as u32;
    let mut hash = (indices + mask.seed.0 as u32) * 0x9e37_79b1;
    hash = (hash ^ (hash >> 16) ^ (mask.seed.0 >> 32) as u32) * 0x21f0_aaad;
    hash = (hash ^ (hash >> 15)) * 0x735a_2d97;
    hash.simd_lt(mask.threshold).select(splat(simd, 0.0), splat(simd, mask.scale))
}

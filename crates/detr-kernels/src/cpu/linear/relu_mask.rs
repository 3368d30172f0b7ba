//! What a ReLU saves for the backward pass.

use crate::cpu::simd::{LANES, splat};
use crate::error::{Result, count_elements, ensure};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// Which outputs of a ReLU were positive, one bit for each. Threads write disjoint entries.
pub struct ReluMask {
    /// One entry for each vector.
    bits: Vec<AtomicU16>,
    row_stride: usize,
    shape: [usize; 2],
}

impl ReluMask {
    /// Returns a cleared mask for an output of shape `[row_count, column_count]`.
    pub fn new(shape @ [row_count, column_count]: [usize; 2]) -> Result<Self> {
        count_elements("relu_mask", &shape)?;
        let row_stride = column_count.div_ceil(LANES);
        let bits =
            std::iter::repeat_with(AtomicU16::default).take(row_count * row_stride).collect();
        Ok(Self { bits, row_stride, shape })
    }

    pub(super) fn check_shape(&self, expected: [usize; 2]) -> Result<()> {
        let actual = self.shape;
        ensure!(actual == expected, "`relu_mask` has shape {actual:?}, expected {expected:?}");
        Ok(())
    }

    /// Returns the entries of `row`, from `column` on.
    #[inline(always)]
    pub(super) fn get_row(&self, row: usize, column: usize) -> &[AtomicU16] {
        &self.bits[row * self.row_stride + column / LANES..]
    }

    /// Records which lanes of `y`, the vector at `offset` of `row`, are positive.
    #[inline(always)]
    pub(super) fn record_signs<S: Simd>(y: f32x16<S>, row: &[AtomicU16], offset: usize) {
        row[offset / LANES].store(y.simd_gt(0.0).to_bitmask() as u16, Relaxed);
    }

    /// Returns `dy`, the vector at `offset` of `row`, with zeros where the output was not positive.
    #[inline(always)]
    pub(super) fn mask_gradient<S: Simd>(
        dy: f32x16<S>,
        row: &[AtomicU16],
        offset: usize,
    ) -> f32x16<S> {
        let is_positive =
            mask32x16::from_bitmask(dy.simd, row[offset / LANES].load(Relaxed).into());
        is_positive.select(dy, splat(dy.simd, 0.0))
    }
}

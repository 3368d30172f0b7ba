//! The matrices that a GEMM can read.

use crate::cpu::simd::pad_stride;
use std::ops::Range;

/// A matrix that can produce any of its blocks. It need not be materialised in memory.
pub trait Matrix: Sync {
    /// Returns `[row_count, column_count]`.
    fn get_shape(&self) -> [usize; 2];

    /// Returns a block and its row stride. The block is copied to `scratch` unless it is in memory.
    fn view_block<'a>(
        &'a self,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &'a mut [f32],
    ) -> (&'a [f32], usize) {
        let stride = pad_stride(columns.len());
        self.copy_block(rows, columns, scratch, stride);
        (scratch, stride)
    }

    /// Writes a block to `destination`, whose rows are `stride` apart.
    fn copy_block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        destination: &mut [f32],
        stride: usize,
    );

    /// Returns all values in row-major order, if the matrix is stored so.
    fn as_slice(&self) -> Option<&[f32]> {
        None
    }
}

/// A row-major matrix in memory.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub values: &'a [f32],
    pub column_count: usize,
}

impl Matrix for Dense<'_> {
    fn get_shape(&self) -> [usize; 2] {
        [self.values.len() / self.column_count, self.column_count]
    }

    fn view_block<'a>(
        &'a self,
        rows: Range<usize>,
        columns: Range<usize>,
        _: &'a mut [f32],
    ) -> (&'a [f32], usize) {
        (&self.values[rows.start * self.column_count + columns.start..], self.column_count)
    }

    fn copy_block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        destination: &mut [f32],
        stride: usize,
    ) {
        for (row, destination) in rows.zip(destination.chunks_mut(stride)) {
            destination[..columns.len()]
                .copy_from_slice(&self.values[row * self.column_count..][columns.clone()]);
        }
    }

    fn as_slice(&self) -> Option<&[f32]> {
        Some(self.values)
    }
}

//! Disjoint blocks of one matrix, which different threads write.
#![expect(unsafe_code, reason = "the rows of neighbouring blocks interleave, which slices cannot")]

use std::marker::PhantomData;
use std::ops::Range;

/// Exclusive access to a rectangular block of a row-major matrix.
pub struct Block<'a> {
    start: *mut f32,
    row_count: usize,
    column_count: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a block has exclusive access to its values, like the `&mut [f32]` that it borrows.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    pub fn new(
        values: &'a mut [f32],
        row_count: usize,
        column_count: usize,
        stride: usize,
    ) -> Self {
        assert!(column_count <= stride);
        assert!(row_count == 0 || (row_count - 1) * stride + column_count <= values.len());
        Self { start: values.as_mut_ptr(), row_count, column_count, stride, borrow: PhantomData }
    }

    /// Splits the block into a grid, and returns each part after its first row and column.
    pub fn split(self, height: usize, width: usize) -> Vec<(usize, usize, Self)> {
        let mut parts = Vec::new();
        for top in (0..self.row_count).step_by(height) {
            for left in (0..self.column_count).step_by(width) {
                let start = self.start.wrapping_add(top * self.stride + left);
                let row_count = height.min(self.row_count - top);
                let column_count = width.min(self.column_count - left);
                parts.push((top, left, Self { start, row_count, column_count, ..self }));
            }
        }
        parts
    }

    /// Removes the first `row_count` rows, and returns them.
    pub fn split_off_rows(&mut self, row_count: usize) -> Self {
        assert!(row_count <= self.row_count);
        let first_rows = Self { row_count, ..*self };
        self.start = self.start.wrapping_add(row_count * self.stride);
        self.row_count -= row_count;
        first_rows
    }

    pub fn slice_rows(&mut self, rows: Range<usize>) -> Block<'_> {
        assert!(rows.end <= self.row_count);
        let start = self.start.wrapping_add(rows.start * self.stride);
        Block { start, row_count: rows.len(), ..*self }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.row_count);
        // SAFETY: the row is inside the block, to which `self` has exclusive access.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.column_count)
        }
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns the address of the first value, and the row stride.
    pub(super) fn as_raw_parts(&mut self) -> (*mut f32, usize) {
        (self.start, self.stride)
    }
}

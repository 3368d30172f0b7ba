//! How loops are split into chunks.

use std::ops::Range;

/// The elements in one chunk of elementwise work: enough to amortise a task on another thread.
pub const CHUNK_LENGTH: usize = 1 << 15;

/// Splits `range` into consecutive ranges of `length`, of which the last may be shorter.
pub fn split_range(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

/// Returns how many rows of `row_length` elements make one chunk.
pub fn count_rows_per_chunk(row_length: usize) -> usize {
    (CHUNK_LENGTH / row_length).max(1)
}

//! The count of multiply-adds.

use std::cell::Cell;

thread_local! {
    static MULTIPLY_ADDS: Cell<u64> = const { Cell::new(0) };
}

/// Runs `body`, and counts the multiply-adds of this crate's linear layers, convolutions and
/// attention in it. candle's own ops, such as `matmul`, are not counted. Calls may be nested.
pub fn count_multiply_adds<T>(body: impl FnOnce() -> T) -> (T, u64) {
    let start_count = MULTIPLY_ADDS.get();
    (body(), MULTIPLY_ADDS.get() - start_count)
}

pub fn record_multiply_adds(count: usize) {
    MULTIPLY_ADDS.set(MULTIPLY_ADDS.get() + count as u64);
}

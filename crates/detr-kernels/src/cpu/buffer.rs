//! Allocating, copying and adding buffers.

use super::chunks::CHUNK_LENGTH;
use super::simd::{LANES, accumulate, load, vector_offsets, vectorise};
use crate::runtime::retain_freed_memory;
use rayon::prelude::*;
use std::cell::RefCell;

/// Returns an uninitialised buffer. The caller must write every element before it reads or returns
/// it, so this stays private to the crate.
#[expect(unsafe_code, reason = "zeroing would add a pass over memory to each op")]
#[allow(clippy::uninit_vec)]
pub(super) fn allocate_uninit<T: bytemuck::Pod>(length: usize) -> Vec<T> {
    retain_freed_memory();
    let mut values = Vec::<T>::with_capacity(length);
    // SAFETY: the capacity is `length`, and every kernel writes an element before it reads it.
    unsafe { values.set_len(length) };
    #[cfg(target_os = "linux")]
    if length >= 1 << 19 {
        let page_start = values.as_mut_ptr().map_addr(|address| address & !4095);
        // SAFETY: requesting huge pages changes no contents, and a failure is harmless.
        unsafe { libc::madvise(page_start.cast(), size_of::<T>() * length, libc::MADV_HUGEPAGE) };
    }
    values
}

/// Returns `length` zeros, written in parallel.
pub fn allocate_zeros(length: usize) -> Vec<f32> {
    let mut values = allocate_uninit(length);
    values.par_chunks_mut(4 * CHUNK_LENGTH).for_each(|chunk| chunk.fill(0.0));
    values
}

/// Returns a copy of `values`, written in parallel.
pub fn copy_buffer(values: &[f32]) -> Vec<f32> {
    let mut copy = allocate_uninit(values.len());
    let chunks = copy.par_chunks_mut(2 * CHUNK_LENGTH).zip(values.par_chunks(2 * CHUNK_LENGTH));
    chunks.for_each(|(destination, source)| destination.copy_from_slice(source));
    copy
}

/// Computes `sums += values` on this thread, over the length of the shorter slice.
pub fn add_assign(sums: &mut [f32], values: &[f32]) {
    vectorise!(simd => for offset in vector_offsets(sums.len()) {
        accumulate(load(simd, values, offset), sums, offset);
    })
}

/// Returns the elementwise sum of equally long `buffers`, added in order.
pub(super) fn sum_buffers(buffers: Vec<Vec<f32>>) -> Vec<f32> {
    let add = |mut sums: Vec<f32>, buffer: Vec<f32>| {
        add_assign(&mut sums, &buffer);
        sums
    };
    buffers.into_iter().reduce(add).unwrap_or_default()
}

/// Calls `body` with slices of this thread's scratch memory, each aligned to a cache line and of at
/// least its entry of `lengths`. `body` must not wait on the thread pool, which could then start
/// another task on this thread.
pub(super) fn with_scratch<const N: usize, T>(
    lengths: [usize; N],
    body: impl FnOnce([&mut [f32]; N]) -> T,
) -> T {
    thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
    let lengths = lengths.map(|length| length.next_multiple_of(LANES));
    SCRATCH.with_borrow_mut(|scratch| {
        let total_length = lengths.iter().sum::<usize>() + LANES;
        if scratch.len() < total_length {
            *scratch = vec![0.0; total_length];
        }
        let offset = scratch.as_ptr().align_offset(size_of::<f32>() * LANES);
        let mut remaining = &mut scratch[offset..];
        body(lengths.map(|length| {
            remaining.split_off_mut(..length).expect("the scratch memory holds all `lengths`")
        }))
    })
}

//! Addition, with an operand that is broadcast over the leading axis.

use super::buffer::{add_assign, allocate_uninit, copy_buffer, sum_buffers};
use super::chunks::{CHUNK_LENGTH, count_rows_per_chunk};
use super::simd::{accumulate, load, store, vector_offsets, vectorise};
use crate::error::{Result, check_length, count_rows};
use fearless_simd::prelude::*;
use rayon::prelude::*;

/// Returns `x + row`, where `x` is `[rows, row.len()]`.
pub fn add_broadcast(x: &[f32], row: &[f32]) -> Result<Vec<f32>> {
    count_rows("x", x.len(), row.len())?;
    let mut y = allocate_uninit(x.len());
    let rows = y.par_chunks_mut(row.len()).zip(x.par_chunks(row.len()));
    rows.with_min_len(CHUNK_LENGTH.div_ceil(row.len())).for_each(|(y, x)| {
        y.par_chunks_mut(CHUNK_LENGTH).enumerate().for_each(|(chunk, y)| {
            let (x, row) = (&x[chunk * CHUNK_LENGTH..], &row[chunk * CHUNK_LENGTH..]);
            vectorise!(simd => for offset in vector_offsets(y.len()) {
                store(load(simd, x, offset) + load(simd, row, offset), y, offset);
            })
        })
    });
    Ok(y)
}

/// Returns the sum of the rows of `dy`, `[rows, row_length]`: the broadcast operand's gradient.
pub fn sum_rows(dy: &[f32], row_length: usize) -> Result<Vec<f32>> {
    count_rows("dy", dy.len(), row_length)?;
    let mut sums = copy_buffer(&dy[..row_length]);
    dy.chunks(row_length).skip(1).for_each(|row| add_assign(&mut sums, row));
    Ok(sums)
}

/// Returns `skip + x * scale`, where `skip` and `x` are `[rows, scale.len()]`.
pub fn add_scaled(skip: &[f32], x: &[f32], scale: &[f32]) -> Result<Vec<f32>> {
    let width = scale.len();
    check_length("skip", skip.len(), &[count_rows("x", x.len(), width)?, width])?;
    let (chunk_length, mut y) = (count_rows_per_chunk(width) * width, allocate_uninit(x.len()));
    y.par_chunks_mut(chunk_length).enumerate().for_each(|(chunk, y)| {
        let starts = (chunk * chunk_length..).step_by(width);
        vectorise!(simd => for (y, start) in y.chunks_mut(width).zip(starts) {
            for offset in vector_offsets(width) {
                let (x, skip) = (load(simd, x, start + offset), load(simd, skip, start + offset));
                store(x.mul_add(load(simd, scale, offset), skip), y, offset);
            }
        })
    });
    Ok(y)
}

/// Returns `[dx, d_scale]` for [`add_scaled`].
pub fn add_scaled_backward(dy: &[f32], x: &[f32], scale: &[f32]) -> Result<[Vec<f32>; 2]> {
    let width = scale.len();
    check_length("dy", dy.len(), &[count_rows("x", x.len(), width)?, width])?;
    let (chunk_length, mut dx) = (count_rows_per_chunk(width) * width, allocate_uninit(x.len()));
    let partial_sums = dx.par_chunks_mut(chunk_length).enumerate().map(|(chunk, dx)| {
        let (starts, mut sums) = ((chunk * chunk_length..).step_by(width), vec![0.0; width]);
        let d_scale = &mut sums[..];
        vectorise!(simd => for (dx, start) in dx.chunks_mut(width).zip(starts) {
            for offset in vector_offsets(width) {
                let dy = load(simd, dy, start + offset);
                store(dy * load(simd, scale, offset), dx, offset);
                accumulate(dy * load(simd, x, start + offset), d_scale, offset);
            }
        });
        sums
    });
    let d_scale = sum_buffers(partial_sums.collect());
    Ok([dx, d_scale])
}

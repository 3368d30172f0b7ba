//! The kernels of conditional cross-attention: concatenation by head, and sinusoidal encoding.

use super::buffer::{allocate_uninit, allocate_zeros};
use super::simd::{accumulate, load, store, vector_offsets, vectorise};
use crate::error::{Result, check_length, count_elements, count_rows};

/// Concatenates `a`, `[batch, rows, width]`, and `b`, `[rows, width]`, which is broadcast over the
/// batch, to `[batch, rows, 2 * width]`. A row is one head of one token.
pub fn concat_rows(a: &[f32], b: &[f32], width: usize) -> Result<Vec<f32>> {
    count_rows("b", b.len(), width)?;
    count_rows("a", a.len(), b.len())?;
    let mut y = allocate_uninit(2 * a.len());
    let rows = y.chunks_mut(2 * width).zip(a.chunks(width).zip(b.chunks(width).cycle()));
    vectorise!(simd => for (y, (a, b)) in rows {
        for offset in vector_offsets(width) {
            store(load(simd, a, offset), &mut y[..width], offset);
            store(load(simd, b, offset), y, width + offset);
        }
    });
    Ok(y)
}

/// Returns `[da, db]` for [`concat_rows`], where `b` has `b_length` elements.
pub fn concat_rows_backward(dy: &[f32], b_length: usize, width: usize) -> Result<[Vec<f32>; 2]> {
    count_rows("b", b_length, width)?;
    count_rows("dy", dy.len(), count_elements("b", &[2, b_length])?)?;
    let (mut da, mut db) = (allocate_uninit(dy.len() / 2), allocate_zeros(b_length));
    for (dy, da) in dy.chunks(2 * b_length).zip(da.chunks_mut(b_length)) {
        let rows = dy.chunks(2 * width).zip(da.chunks_mut(width).zip(db.chunks_mut(width)));
        vectorise!(simd => for (dy, (da, db)) in rows {
            for offset in vector_offsets(width) {
                store(load(simd, dy, offset), da, offset);
                accumulate(load(simd, dy, width + offset), db, offset);
            }
        });
    }
    Ok([da, db])
}

/// Returns `[x.len(), frequencies.len(), 2]`: the sine and the cosine of `x * frequency`.
pub fn compute_sinusoids(x: &[f32], frequencies: &[f32]) -> Vec<f32> {
    let mut y = Vec::with_capacity(2 * frequencies.len() * x.len());
    for &value in x {
        let get_pair = |frequency: &f32| <[f32; 2]>::from((value * frequency).sin_cos());
        y.extend(frequencies.iter().flat_map(get_pair));
    }
    y
}

/// Returns `dx` for [`compute_sinusoids`], given its output `y`.
pub fn compute_sinusoids_backward(dy: &[f32], y: &[f32], frequencies: &[f32]) -> Result<Vec<f32>> {
    let width = 2 * frequencies.len();
    check_length("dy", dy.len(), &[count_rows("y", y.len(), width)?, width])?;
    let compute_gradient = |(dy, y): (&[f32], &[f32])| {
        let pairs = dy.as_chunks().0.iter().zip(y.as_chunks().0).zip(frequencies);
        pairs
            .map(|(([d_sin, d_cos], [sin, cos]), frequency)| {
                frequency * (d_sin * cos - d_cos * sin)
            })
            .sum::<f32>()
    };
    Ok(dy.chunks(width).zip(y.chunks(width)).map(compute_gradient).collect())
}

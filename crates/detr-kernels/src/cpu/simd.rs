//! SIMD vectors of sixteen lanes, compiled once for each instruction set and dispatched at run
//! time.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

/// The f32 values in a vector, and also in a cache line.
pub const LANES: usize = 16;

/// Compiles the body for each instruction set, with `$simd` bound to its token. Whatever the body
/// calls must be `#[inline(always)]` to be compiled along with it. It captures by `move`, which
/// lets the compiler keep slices and sizes in registers.
macro_rules! vectorise {
    ($simd:pat => $body:expr) => {
        fearless_simd::dispatch!(
            $crate::runtime::get_simd_level(),
            token => $crate::cpu::simd::call_with_token(token, #[inline(always)] move |$simd| $body)
        )
    };
}
pub(crate) use vectorise;

#[inline(always)]
pub fn call_with_token<S: Simd, T>(simd: S, body: impl FnOnce(S) -> T) -> T {
    body(simd)
}

/// Returns the offset of each vector in a slice of `length` values.
#[inline(always)]
pub fn vector_offsets(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(LANES)).map(|index| index * LANES)
}

/// Rounds `length` up to an odd number of cache lines. Rows or planes with such a stride do not
/// conflict in the same cache sets.
pub fn pad_stride(length: usize) -> usize {
    (length.div_ceil(LANES) | 1) * LANES
}

/// Returns the bit mask of the first `count` lanes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn get_lane_mask(count: usize) -> u16 {
    ((1u32 << count.min(LANES)) - 1) as u16
}

#[inline(always)]
pub fn splat<S: Simd>(simd: S, value: f32) -> f32x16<S> {
    f32x16::splat(simd, value)
}

/// Returns the vector at `offset`, with zeros past the slice's end.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32], offset: usize) -> f32x16<S> {
    if let Some(lanes) = values.get(offset..offset.wrapping_add(LANES)) {
        return f32x16::from_slice(simd, lanes);
    }
    // A masked access through an empty slice's dangling pointer is correct, but very slow.
    let Some(tail @ [_, ..]) = values.get(offset..) else { return splat(simd, 0.0) };
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return f32x16::load_array(simd, masked::load(avx512, tail).to_array());
    }
    f32x16::load_array(simd, std::array::from_fn(|lane| tail.get(lane).copied().unwrap_or(0.0)))
}

/// Writes `vector` at `offset`, without the lanes past the slice's end.
#[inline(always)]
pub fn store<S: Simd>(vector: f32x16<S>, values: &mut [f32], offset: usize) {
    if let Some(lanes) = values.get_mut(offset..offset.wrapping_add(LANES)) {
        return vector.store_slice(lanes);
    }
    let Some(tail @ [_, ..]) = values.get_mut(offset..) else { return };
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = vector.simd.level().as_avx512() {
        return masked::store(f32x16::load_array(avx512, vector.to_array()), tail);
    }
    tail.iter_mut().zip(vector.to_array()).for_each(|(value, lane)| *value = lane);
}

/// AVX-512 handles the tail of a slice in one instruction. A call or a loop instead, though rarely
/// taken, makes the compiler spill every vector to memory.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "`fearless_simd` has no masked loads and stores")]
mod masked {
    use super::get_lane_mask;
    use fearless_simd::{Avx512, SimdInto, f32x16};
    use std::arch::x86_64::{_mm512_mask_storeu_ps, _mm512_maskz_loadu_ps};

    #[inline(always)]
    pub fn load(simd: Avx512, tail: &[f32]) -> f32x16<Avx512> {
        // SAFETY: the token proves AVX-512 support, and only lanes inside the slice are read.
        unsafe { _mm512_maskz_loadu_ps(get_lane_mask(tail.len()), tail.as_ptr()) }.simd_into(simd)
    }

    #[inline(always)]
    pub fn store(vector: f32x16<Avx512>, tail: &mut [f32]) {
        // SAFETY: the vector's token proves AVX-512 support, and only lanes inside the slice are
        // written.
        unsafe {
            _mm512_mask_storeu_ps(tail.as_mut_ptr(), get_lane_mask(tail.len()), vector.into())
        }
    }
}

/// `sums[offset..] += vector`.
#[inline(always)]
pub fn accumulate<S: Simd>(vector: f32x16<S>, sums: &mut [f32], offset: usize) {
    store(load(vector.simd, sums, offset) + vector, sums, offset);
}

/// A ReLU that propagates NaN, so that divergence is detected.
#[inline(always)]
pub fn relu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let zero = splat(x.simd, 0.0);
    x.simd_lt(zero).select(zero, x)
}

/// Returns `dy` where the ReLU's input `x` is positive, and zero elsewhere.
#[inline(always)]
pub fn relu_backward<S: Simd>(dy: f32x16<S>, x: f32x16<S>) -> f32x16<S> {
    let zero = splat(dy.simd, 0.0);
    x.simd_gt(zero).select(dy, zero)
}

/// Returns `eˣ` for `x` up to 88, with a relative error below 2e-7. Below -64 it is zero, so that
/// later multiplications do not produce subnormal numbers, which are slow.
#[inline(always)]
#[rustfmt::skip]
pub fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let y = detr_core::approximate_exp(
        x,
        [355.0 / 512.0, -2.121_944_4e-4],
        #[inline(always)] |constant| splat(x.simd, constant),
        #[inline(always)] |a, b, c| a.mul_add(b, c),
        #[inline(always)] |value, shift| (value.bitcast::<u32x16<S>>() << shift).bitcast(),
    );
    x.simd_lt(-64.0).select(splat(x.simd, 0.0), y)
}

/// Writes the transpose of `source`, which is `[row_count, column_count]`. Each slice is paired
/// with its row stride.
pub fn transpose(
    (source, source_stride): (&[f32], usize),
    (destination, destination_stride): (&mut [f32], usize),
    row_count: usize,
    column_count: usize,
) {
    vectorise!(simd => for top in vector_offsets(row_count) {
        let height = LANES.min(row_count - top);
        for left in vector_offsets(column_count) {
            // Lanes past the last column may be anything: they become rows that are not stored.
            let mut tile = [splat(simd, 0.0); LANES];
            unroll::<LANES>(#[inline(always)] |row| {
                tile[row] = load(simd, source, (top + row.min(height - 1)) * source_stride + left);
            });
            tile = shuffle_tile(shuffle_tile(shuffle_tile(shuffle_tile(tile))));
            unroll::<LANES>(#[inline(always)] |column| if left + column < column_count {
                let start = (left + column) * destination_stride + top;
                store(tile[column], &mut destination[start..][..height], 0);
            });
        }
    })
}

/// Calls `body` for `0..COUNT`, at most 16, always unrolled, so that a tile stays in registers.
#[inline(always)]
pub fn unroll<const COUNT: usize>(mut body: impl FnMut(usize)) {
    macro_rules! call_for_indices {
        ($($index:literal)*) => { $(if const { $index < COUNT } { body($index); })* };
    }
    call_for_indices!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
}

/// Applies one perfect shuffle to a square tile; four transpose it.
#[inline(always)]
fn shuffle_tile<S: Simd>(tile: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    let mut shuffled = tile;
    for row in 0..LANES / 2 {
        (shuffled[2 * row], shuffled[2 * row + 1]) = tile[row].interleave(tile[row + LANES / 2]);
    }
    shuffled
}

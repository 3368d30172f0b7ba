//! The AVX512-BF16 microkernel and its packing. The instructions take values in pairs, so a pair is
//! handled as one `f32` word, and operands of words have the same layout as operands of f32 values.
#![expect(unsafe_code, reason = "no portable SIMD library has the bf16 intrinsics")]

use super::data_type::DataType;
use crate::runtime::has_bf16;

/// The operands of one register tile, each with its strides in words: `a` has `[row, depth]`
/// strides, and `b` and `c` a row stride.
pub struct Tile {
    pub a: (*const f32, [usize; 2]),
    pub b: (*const f32, usize),
    pub c: (*mut f32, usize),
    pub width: usize,
    pub depth: usize,
    pub accumulates: bool,
}

/// Converts `[row_count, width]` f32 values to words of two neighbours in a row. Each slice is
/// paired with its row stride.
pub fn convert_rows_to_bf16(
    source: (&[f32], usize),
    destination: (&mut [f32], usize),
    row_count: usize,
    width: usize,
) {
    assert!(has_bf16());
    // SAFETY: the processor has the instructions.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::convert_rows_to_bf16(source, destination, row_count, width);
    }
}

/// Interleaves each two rows of `source`, whose `shape` counts values, into one row of bf16 words.
/// `panels` is the destination, paired with `[panel_width, panel_stride]`.
pub fn interleave_rows(
    source: (&[f32], usize),
    source_type: DataType,
    shape: [usize; 2],
    panels: (&mut [f32], [usize; 2]),
) {
    assert!(has_bf16());
    // SAFETY: the processor has the instructions.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::interleave_rows(source, source_type, shape, panels);
    }
}

/// Computes a tile of up to 6 rows and 64 columns.
///
/// # Safety
///
/// [`has_bf16`] holds, `c` is valid for writes, and `a` and whole vectors of `b` for reads.
pub unsafe fn multiply_tile(height: usize, tile: &Tile) {
    // SAFETY: the microkernel has the same preconditions as this function.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::MICROKERNELS[tile.width.div_ceil(16) - 1][height - 1](tile);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{DataType, Tile};
    use crate::cpu::simd::{get_lane_mask, vector_offsets};
    use std::arch::x86_64::*;
    use std::mem::transmute;

    type Microkernel = unsafe fn(&Tile);

    /// `MICROKERNELS[v - 1][r - 1]` computes a tile of `r` rows of `v` vectors.
    pub static MICROKERNELS: [[Microkernel; 6]; 4] =
        [list_heights::<1>(), list_heights::<2>(), list_heights::<3>(), list_heights::<4>()];

    const fn list_heights<const VECTORS: usize>() -> [Microkernel; 6] {
        [
            multiply_tile::<1, VECTORS>,
            multiply_tile::<2, VECTORS>,
            multiply_tile::<3, VECTORS>,
            multiply_tile::<4, VECTORS>,
            multiply_tile::<5, VECTORS>,
            multiply_tile::<6, VECTORS>,
        ]
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn multiply_tile<const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
        let Tile { width, depth, accumulates, .. } = *tile;
        let (a, [a_row_stride, a_depth_stride]) = tile.a;
        let ((b, b_stride), (c, c_stride)) = (tile.b, tile.c);
        let mut sums = [[_mm512_setzero_ps(); VECTORS]; ROWS];
        // SAFETY: see `super::multiply_tile`. Lanes past the tile's width are masked out.
        unsafe {
            for word in 0..depth {
                let mut b_vectors = [_mm512_setzero_ps(); VECTORS];
                for (index, vector) in b_vectors.iter_mut().enumerate() {
                    *vector = _mm512_loadu_ps(b.add(word * b_stride + 16 * index));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let a_word = *a.add(row * a_row_stride + word * a_depth_stride);
                    let a_vector = transmute::<__m512, __m512bh>(_mm512_set1_ps(a_word));
                    for (sum, b_vector) in sums.iter_mut().zip(b_vectors) {
                        let b_vector = transmute::<__m512, __m512bh>(b_vector);
                        *sum = _mm512_dpbf16_ps(*sum, a_vector, b_vector);
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (index, &sum) in sums.iter().enumerate() {
                    let destination = c.add(row * c_stride + 16 * index);
                    let is_last = index + 1 == VECTORS;
                    let mask = if is_last { get_lane_mask(width - 16 * index) } else { u16::MAX };
                    let sum = if accumulates {
                        _mm512_add_ps(sum, _mm512_maskz_loadu_ps(mask, destination))
                    } else {
                        sum
                    };
                    _mm512_mask_storeu_ps(destination, mask, sum);
                }
            }
        }
    }

    /// Returns the vector at `offset`, with zeros past the slice's end.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn load(values: &[f32], offset: usize) -> __m512 {
        // SAFETY: only lanes inside the slice are read.
        unsafe {
            match values.get(offset..) {
                Some(tail) if tail.len() >= 16 => _mm512_loadu_ps(tail.as_ptr()),
                Some(tail @ [_, ..]) => {
                    _mm512_maskz_loadu_ps(get_lane_mask(tail.len()), tail.as_ptr())
                }
                _ => _mm512_setzero_ps(),
            }
        }
    }

    /// Returns the sixteen values of `low` and then those of `high`, in bf16.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    fn convert_pair(low: __m512, high: __m512) -> __m512i {
        // SAFETY: both types are 64 plain bytes.
        unsafe { transmute(_mm512_cvtne2ps_pbh(high, low)) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn store(words: __m512i, destination: &mut [f32]) {
        let mask = get_lane_mask(destination.len());
        // SAFETY: only lanes inside the slice are written.
        unsafe { _mm512_mask_storeu_ps(destination.as_mut_ptr(), mask, _mm512_castsi512_ps(words)) }
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    pub fn convert_rows_to_bf16(
        (source, source_stride): (&[f32], usize),
        (destination, destination_stride): (&mut [f32], usize),
        row_count: usize,
        width: usize,
    ) {
        for row in 0..row_count {
            let values = &source[row * source_stride..][..width];
            let words = &mut destination[row * destination_stride..][..width.div_ceil(2)];
            for (index, words) in words.chunks_mut(16).enumerate() {
                store(convert_pair(load(values, 32 * index), load(values, 32 * index + 16)), words);
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn interleave_rows(
        (source, stride): (&[f32], usize),
        source_type: DataType,
        [row_count, width]: [usize; 2],
        (panels, [panel_width, panel_stride]): (&mut [f32], [usize; 2]),
    ) {
        let build_permutation = |lower_start: usize| {
            let indices: [u16; 32] =
                std::array::from_fn(|lane| (lane / 2 + lane % 2 * lower_start) as u16);
            // SAFETY: both types are 64 plain bytes.
            unsafe { transmute::<[u16; 32], __m512i>(indices) }
        };
        // Converted f32 rows share one register; bf16 rows have one each.
        let (f32_permutation, bf16_permutation) = (build_permutation(16), build_permutation(32));
        let row_words = source_type.count_words(width);
        for row in (0..row_count).step_by(2) {
            let [upper, lower] = [row, row + 1].map(|row| {
                if row < row_count { &source[row * stride..][..row_words] } else { &[] }
            });
            let (mut row_start, mut column) = (row / 2 * panel_width, 0);
            for offset in vector_offsets(width) {
                let words = if source_type == DataType::Bf16 {
                    let upper = _mm512_castps_si512(load(upper, offset / 2));
                    let lower = _mm512_castps_si512(load(lower, offset / 2));
                    _mm512_permutex2var_epi16(upper, bf16_permutation, lower)
                } else {
                    let converted = convert_pair(load(upper, offset), load(lower, offset));
                    _mm512_permutexvar_epi16(f32_permutation, converted)
                };
                store(words, &mut panels[row_start + column..][..16]);
                column += 16;
                if column == panel_width {
                    (row_start, column) = (row_start + panel_stride, 0);
                }
            }
        }
    }
}

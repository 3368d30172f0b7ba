//! Single-threaded multiplication of operands that are already in the cache.
#![expect(unsafe_code, reason = "the microkernels and the prefetch take raw pointers")]

use super::bf16;
use super::block::Block;
use super::data_type::DataType;
use crate::cpu::simd::LANES;
use crate::runtime::{InstructionSet, get_instruction_set, has_bf16};
use gemm_common::microkernel::MicroKernelFn;
use gemm_f32::microkernel as library;
use std::sync::LazyLock;

/// The library's microkernels for this processor.
struct Microkernels {
    /// The f32 values in one of the processor's registers.
    lane_count: usize,
    /// A multiple of both the widest tile and [`LANES`].
    max_panel_width: usize,
    /// `table[v - 1][r - 1]` computes a tile of `r` rows of `v` registers.
    table: Vec<Vec<MicroKernelFn<f32>>>,
}

impl Microkernels {
    fn new<const ROWS: usize>(lane_count: usize, table: &[[MicroKernelFn<f32>; ROWS]]) -> Self {
        let tile_width = lane_count * table.len();
        let max_panel_width = tile_width * (LANES >> tile_width.trailing_zeros()).max(1);
        Self { lane_count, max_panel_width, table: table.iter().map(Vec::from).collect() }
    }
}

static MICROKERNELS: LazyLock<Microkernels> = LazyLock::new(|| match get_instruction_set() {
    #[cfg(target_arch = "x86_64")]
    InstructionSet::Avx512 => Microkernels::new(16, &library::avx512f::f32::UKR),
    #[cfg(target_arch = "x86_64")]
    InstructionSet::Avx2 => Microkernels::new(8, &library::fma::f32::UKR),
    #[cfg(target_arch = "aarch64")]
    InstructionSet::Neon => Microkernels::new(4, &library::neon::f32::UKR),
    _ => Microkernels::new(1, &library::scalar::f32::UKR),
});

/// Returns the width of the panels of an [`Rhs`] with `column_count` columns.
pub fn get_panel_width(column_count: usize) -> usize {
    MICROKERNELS.max_panel_width.min(column_count).next_multiple_of(LANES)
}

/// The left operand, `[rows, depth]`. It is read one value at a time, so any strides are valid.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    values: &'a [f32],
    row_stride: usize,
    depth_stride: usize,
}

impl<'a> Lhs<'a> {
    pub fn row_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: stride, depth_stride: 1 }
    }

    pub fn column_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, row_stride: 1, depth_stride: stride }
    }
}

/// The right operand, `[depth, columns]`, in panels of [`get_panel_width`] columns. Rows are padded
/// to whole vectors.
#[derive(Clone, Copy)]
pub struct Rhs<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub panel_stride: usize,
}

impl<'a> Rhs<'a> {
    /// `stride` must be a multiple of [`LANES`].
    pub fn row_major(values: &'a [f32], stride: usize) -> Self {
        Self { values, stride, panel_stride: get_panel_width(stride) }
    }
}

/// Computes `c = a b`, or `c += a b` if `accumulates`, in f32.
pub fn multiply(a: Lhs, b: Rhs, depth: usize, c: &mut Block, accumulates: bool) {
    multiply_words(DataType::F32, a, b, depth, c, accumulates);
}

/// Like [`multiply`], for operands of `data_type`. `depth` counts words.
pub fn multiply_words(
    data_type: DataType,
    a: Lhs,
    b: Rhs,
    depth: usize,
    c: &mut Block,
    accumulates: bool,
) {
    assert!(data_type == DataType::F32 || has_bf16());
    let Microkernels { lane_count, table, .. } = &*MICROKERNELS;
    let (row_count, column_count) = (c.row_count(), c.column_count());
    let panel_width = get_panel_width(column_count);
    let (tile_height, tile_width) = (table[0].len(), panel_width.min(lane_count * table.len()));
    let get_b_offset = |column: usize| column / panel_width * b.panel_stride + column % panel_width;
    let last_column = column_count.next_multiple_of(*lane_count).saturating_sub(1);
    assert!(row_count * column_count * depth > 0);
    assert!((row_count - 1) * a.row_stride + (depth - 1) * a.depth_stride < a.values.len());
    assert!(get_b_offset(last_column) + (depth - 1) * b.stride < b.values.len());
    assert!(column_count <= panel_width || b.panel_stride >= panel_width);

    let (c, c_stride) = c.as_raw_parts();
    for row in (0..row_count).step_by(tile_height) {
        let height = tile_height.min(row_count - row);
        for column in (0..column_count).step_by(tile_width) {
            let width = tile_width.min(column_count - column);
            let microkernel = table[width.div_ceil(*lane_count) - 1][height - 1];
            let c = c.wrapping_add(row * c_stride + column);
            for row in 0..height {
                for offset in (0..width).step_by(LANES) {
                    prefetch(c.wrapping_add(row * c_stride + offset));
                }
            }
            // SAFETY: the processor has the microkernel's instructions, the tile is inside `c`, and
            // the assertions above cover every read. The library is column-major, so it computes
            // the transpose, `cᵀ = bᵀ aᵀ`.
            unsafe {
                let a_start = a.values.as_ptr().add(row * a.row_stride);
                let b_start = b.values.as_ptr().add(get_b_offset(column));
                if data_type == DataType::Bf16 {
                    let (a, b) = ((a_start, [a.row_stride, a.depth_stride]), (b_start, b.stride));
                    let tile = bf16::Tile { a, b, c: (c, c_stride), width, depth, accumulates };
                    bf16::multiply_tile(height, &tile);
                    continue;
                }
                let [c_stride, b_stride, a_depth_stride, a_row_stride] =
                    [c_stride, b.stride, a.depth_stride, a.row_stride].map(usize::cast_signed);
                #[rustfmt::skip]
                microkernel(
                    width, height, depth, c, b_start, a_start,
                    c_stride, 1, b_stride, a_depth_stride, a_row_stride,
                    1.0, 1.0, u8::from(accumulates), false, false, false, b_start,
                );
            }
        }
    }
}

/// Starts to load the cache line at `_address`.
#[inline(always)]
fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

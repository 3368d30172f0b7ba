//! Matrix multiplication, `C = A B`: the `gemm` crate's microkernels, under our own cache blocking.
//!
//! The blocking lets a convolution read its patches without an im2col buffer, and lets an op run
//! its epilogue on each strip of the output while that is still in the cache.
//!
//! *Depth* is the axis that is summed over, `k` in BLAS. A *word* is 32 bits: one f32 value, or two
//! bf16 values that are neighbours along the depth. Both are stored as `f32`.

mod bf16;
mod block;
mod data_type;
mod matrix;
mod microkernel;
mod operand;

pub use bf16::convert_rows_to_bf16;
pub use block::Block;
pub use data_type::DataType;
pub use matrix::{Dense, Matrix};
pub use microkernel::{Lhs, Rhs, get_panel_width, multiply};
pub use operand::Operand;

use super::buffer::{allocate_uninit, sum_buffers, with_scratch};
use super::chunks::split_range;
use super::simd::{LANES, pad_stride};
use rayon::prelude::*;
use std::ops::Range;

/// The words of `B` that are packed at a time, to stay in the L2 cache.
const PACKED_WORDS: usize = 112 << 10;
/// The rows of `C` that are computed and passed to the epilogue at a time.
const STRIP_HEIGHT: usize = 48;
/// The rows of a transposed `A` that are packed at a time. Fewer would read memory in short runs.
const BAND_HEIGHT: usize = 6 * STRIP_HEIGHT;
/// More rows in one task would pack less often, but balance the threads worse.
const MAX_TASK_HEIGHT: usize = 1200;
/// Below this many multiply-adds, another thread costs more than it saves.
const MIN_TASK_MULTIPLY_ADDS: usize = 1 << 19;
/// The maximum depth of [`Gemm::compute_bf16`], which cannot store partial sums in its output.
pub const MAX_BF16_OUTPUT_DEPTH: usize = 1024;

/// Called on each completed block of the output, with the indices of its first row and column.
pub type EpilogueFn<'a> = &'a (dyn Fn(usize, usize, &mut Block) + Sync);

/// The epilogue that changes nothing.
pub const NO_EPILOGUE: EpilogueFn = &|_, _, _| {};

/// One matrix multiplication. `C` has a row for each vector of `a`, and a column for each of `b`.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub a: Operand<'a>,
    pub b: Operand<'a>,
    /// The result of [`Operand::pack_all`] for `b`, if that is cached.
    pub packed_b: Option<&'a [f32]>,
    /// The type that both operands are converted to. Accumulators are always f32.
    pub compute_type: DataType,
}

/// How sums are written to `C`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OutputMode {
    Store,
    Accumulate,
    StoreBf16,
}

impl<'a> Gemm<'a> {
    pub fn new(a: Operand<'a>, b: Operand<'a>, compute_type: DataType) -> Self {
        Self { a, b, packed_b: None, compute_type }
    }

    /// Returns `epilogue(partial_sum + A B)`, row-major, in the memory of `partial_sum` if given.
    pub fn compute(self, partial_sum: Option<Vec<f32>>, epilogue: EpilogueFn) -> Vec<f32> {
        let ([row_count, depth], [column_count, _]) = (self.a.get_shape(), self.b.get_shape());
        let length = row_count * column_count;
        let mode = if partial_sum.is_some() { OutputMode::Accumulate } else { OutputMode::Store };
        let mut c = partial_sum.unwrap_or_else(|| allocate_uninit(length));

        // Split-K: a weight's gradient is small and deep, so it is parallelised along the depth.
        let split_count = (depth / 256).min((256 << 10) / length).clamp(1, 16);
        if split_count > 1 && mode == OutputMode::Store && depth > 4 * row_count.max(column_count) {
            let split_depth = depth.div_ceil(1 << split_count.ilog2()).next_multiple_of(2);
            let compute_split = |start: usize| {
                let mut sums = allocate_uninit(length);
                self.run_tasks(start..depth.min(start + split_depth), &mut sums, mode, NO_EPILOGUE);
                sums
            };
            let splits = (0..depth).into_par_iter().step_by(split_depth).map(compute_split);
            c = sum_buffers(splits.collect());
            epilogue(0, 0, &mut Block::new(&mut c, row_count, column_count, column_count));
        } else {
            self.run_tasks(0..depth, &mut c, mode, epilogue);
        }
        c
    }

    /// Writes `epilogue(A B)`, which has an even number of columns, to `words` in bf16.
    pub fn compute_bf16(self, words: &mut [f32], epilogue: EpilogueFn) {
        self.run_tasks(0..self.a.get_shape()[1], words, OutputMode::StoreBf16, epilogue);
    }

    /// Sums over `depth`, with `c` partitioned among the threads.
    fn run_tasks(self, depth: Range<usize>, c: &mut [f32], mode: OutputMode, epilogue: EpilogueFn) {
        let ([row_count, _], [column_count, _]) = (self.a.get_shape(), self.b.get_shape());
        let (max_block_words, values_per_word) = match mode {
            OutputMode::StoreBf16 => (MAX_BF16_OUTPUT_DEPTH, 2),
            _ if column_count > 256 => (256, 1),
            _ => (448, 1),
        };
        let block_count = self.compute_type.count_words(depth.len()).div_ceil(max_block_words);
        let block_depth = depth.len().div_ceil(block_count).next_multiple_of(LANES);
        let max_task_count = row_count * column_count * depth.len() / MIN_TASK_MULTIPLY_ADDS;
        let thread_count = rayon::current_num_threads().min(max_task_count).max(1);
        let max_width = PACKED_WORDS / self.compute_type.count_words(block_depth);
        let [height, width] = select_task_size(row_count, column_count, max_width, thread_count);

        let row_words = column_count / values_per_word;
        let tasks =
            Block::new(c, row_count, row_words, row_words).split(height, width / values_per_word);
        let run_task = |(top, left, mut c): (usize, usize, Block)| {
            let columns = left * values_per_word..(left + c.column_count()) * values_per_word;
            for block in split_range(depth.clone(), block_depth) {
                let mode = if block.start > depth.start { OutputMode::Accumulate } else { mode };
                let epilogue = (block.end == depth.end).then_some(epilogue);
                self.multiply_block(top, [columns.clone(), block], &mut c, mode, epilogue);
            }
        };
        if thread_count == 1 {
            tasks.into_iter().for_each(run_task);
        } else {
            tasks.into_par_iter().with_max_len(1).for_each(run_task);
        }
    }

    /// Sums over `depth` for `c`, the block of the output with these `columns` from row `top` on.
    fn multiply_block(
        self,
        top: usize,
        [columns, depth]: [Range<usize>; 2],
        c: &mut Block,
        mode: OutputMode,
        epilogue: Option<EpilogueFn>,
    ) {
        let Self { a, b, compute_type, .. } = self;
        let [total_columns, total_depth] = b.get_shape();
        let word_count = compute_type.count_words(depth.len());
        let (panel_width, f32_stride) = (get_panel_width(total_columns), pad_stride(columns.len()));
        let lengths = [
            word_count * columns.len().next_multiple_of(panel_width),
            Operand::get_scratch_length(LANES, columns.len().max(depth.len())),
            if a.is_depth_contiguous { 0 } else { word_count * BAND_HEIGHT },
            Operand::get_scratch_length(STRIP_HEIGHT, depth.len().max(BAND_HEIGHT)),
            if mode == OutputMode::StoreBf16 { STRIP_HEIGHT * f32_stride } else { 0 },
        ];
        with_scratch(lengths, |[packed_b, b_scratch, packed_a, a_scratch, f32_strip]| {
            let rhs = match self.packed_b {
                Some(panels) => {
                    let [first_word, total_words] =
                        [depth.start, total_depth].map(|count| compute_type.count_words(count));
                    Rhs {
                        values: &panels[columns.start * total_words + first_word * panel_width..],
                        stride: panel_width,
                        panel_stride: panel_width * total_words,
                    }
                }
                None => {
                    let ranges = [columns.clone(), depth.clone()];
                    b.read_panels(ranges, panel_width, compute_type, [packed_b, b_scratch])
                }
            };
            let height = c.row_count();
            let mut multiply_strip = |lhs: Lhs, rows: Range<usize>| {
                let (row_count, mut strip) = (rows.len(), c.slice_rows(rows.clone()));
                let compute = |c: &mut Block| {
                    let accumulates = mode == OutputMode::Accumulate;
                    microkernel::multiply_words(compute_type, lhs, rhs, word_count, c, accumulates);
                    epilogue.inspect(|epilogue| epilogue(top + rows.start, columns.start, c));
                };
                if mode != OutputMode::StoreBf16 {
                    return compute(&mut strip);
                }
                compute(&mut Block::new(f32_strip, row_count, columns.len(), f32_stride));
                for (row, values) in f32_strip.chunks(f32_stride).take(row_count).enumerate() {
                    convert_rows_to_bf16((values, 0), (strip.row_mut(row), 0), 1, columns.len());
                }
            };
            let get_ranges =
                |rows: &Range<usize>| [top + rows.start..top + rows.end, depth.clone()];
            if a.is_depth_contiguous {
                return split_range(0..height, STRIP_HEIGHT).for_each(|rows| {
                    let (values, stride) = a.read_rows(get_ranges(&rows), compute_type, a_scratch);
                    multiply_strip(Lhs::row_major(values, stride), rows);
                });
            }
            for band in split_range(0..height, BAND_HEIGHT) {
                let Rhs { values, stride, panel_stride } = a.read_panels(
                    get_ranges(&band),
                    STRIP_HEIGHT,
                    compute_type,
                    [packed_a, a_scratch],
                );
                for (index, rows) in split_range(band, STRIP_HEIGHT).enumerate() {
                    multiply_strip(
                        Lhs::column_major(&values[index * panel_stride..], stride),
                        rows,
                    );
                }
            }
        });
    }
}

/// Returns the `[height, width]` of a task with the lowest estimated total time. Each task reads
/// its rows of `A` and packs its columns of `B`, so square tasks repeat the least work.
fn select_task_size(
    row_count: usize,
    column_count: usize,
    max_width: usize,
    thread_count: usize,
) -> [usize; 2] {
    let panel_width = get_panel_width(column_count);
    let panel_count = column_count.div_ceil(panel_width);
    let min_grid_width = panel_count.div_ceil((max_width / panel_width).max(1));
    let get_task_size = |grid_width: usize| {
        let min_task_count = grid_width * row_count.div_ceil(MAX_TASK_HEIGHT);
        let grid_height = min_task_count.next_multiple_of(thread_count).div_ceil(grid_width);
        let height = row_count.div_ceil(grid_height).next_multiple_of(6);
        [height, panel_count.div_ceil(grid_width) * panel_width]
    };
    let estimate_time = |&[height, width]: &[usize; 2]| {
        let task_count = row_count.div_ceil(height) * column_count.div_ceil(width);
        task_count.div_ceil(thread_count) * (height * width + 16 * (height + width))
    };
    let grid_widths = min_grid_width..=panel_count.min(min_grid_width + thread_count);
    grid_widths.map(get_task_size).min_by_key(estimate_time).unwrap_or([row_count, column_count])
}

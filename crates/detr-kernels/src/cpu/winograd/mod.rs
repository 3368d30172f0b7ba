//! 3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), with a quarter of the
//! multiplications.
//!
//! A tile's inputs and a kernel's weights are each transformed to 36 points. At each point, the
//! convolution is one GEMM over the channels, and the results transform back to 4x4 outputs.

mod tiles;
mod transforms;

pub use tiles::Tiling;

use super::buffer::{allocate_uninit, with_scratch};
use super::chunks::split_range;
use super::gemm::{Block, DataType, EpilogueFn, Lhs, Operand, Rhs, get_panel_width, multiply};
use super::simd::{LANES, accumulate, load, pad_stride, splat, store, vector_offsets, vectorise};
use crate::descriptors::Window;
use rayon::prelude::*;
use std::ops::Range;
use tiles::Tile;
use transforms::{Inputs, OutputGradients, Outputs, Transform, WeightGradients, Weights};

const POINT_COUNT: usize = 36;
/// The tiles that pass through the input transform, the GEMMs and the output transform together, to
/// stay in the cache.
const TILES_PER_CHUNK: usize = 36;
/// The channels or tiles that one GEMM sums over.
const MAX_DEPTH: usize = 64;

/// Returns whether the saved multiplications outweigh the transforms, for images with `area`
/// locations. The result does not depend on the batch size.
pub fn is_winograd_faster(window: Window, area: usize, channel_counts: [usize; 2]) -> bool {
    let min_channels = channel_counts[0].min(channel_counts[1]);
    window.kernel_size == 3
        && window.stride == 1
        && min_channels >= 16
        && area >= (min_channels / 4).max(64) * window.dilation
}

/// Transforms `[out_channels, 9 * in_channels]` weights to
/// `[panels of out_channels, points, in_channels, panel_width]`.
pub fn transform_weights(weights: Operand) -> Vec<f32> {
    let [out_channels, depth] = weights.get_shape();
    let (in_channels, panel_width) = (depth / 9, get_panel_width(out_channels));
    let point_stride = pad_stride(in_channels * panel_width);
    let panel_stride = POINT_COUNT * point_stride;
    let mut points = allocate_uninit(out_channels.div_ceil(panel_width) * panel_stride);
    points.par_chunks_mut(panel_stride).enumerate().for_each(|(panel, points)| {
        let columns = panel * panel_width..out_channels.min((panel + 1) * panel_width);
        let position_stride = MAX_DEPTH * panel_width + LANES;
        let scratch_length = Operand::get_scratch_length(LANES, panel_width.max(MAX_DEPTH));
        with_scratch([9 * position_stride, scratch_length], |[packed, scratch]| {
            for channels in split_range(0..in_channels, MAX_DEPTH) {
                let (row_count, width) = (channels.len(), columns.len());
                for (position, packed) in packed.chunks_mut(position_stride).take(9).enumerate() {
                    let top = position * in_channels + channels.start;
                    let ranges = [columns.clone(), top..top + row_count];
                    weights.pack_panels(ranges, panel_width, DataType::F32, [packed, scratch]);
                }
                let (packed, points) = (&*packed, &mut points[channels.start * panel_width..]);
                vectorise!(simd => for row in 0..row_count {
                    for column in vector_offsets(width) {
                        let offset = row * panel_width + column;
                        Weights::apply_2d(
                            simd,
                            #[inline(always)]
                            |position| load(simd, packed, position * position_stride + offset),
                            #[inline(always)]
                            |point, value| store(value, points, point * point_stride + offset),
                        );
                    }
                });
            }
        });
    });
    points
}

/// Transforms `channels` of `tiles` of `values`, which is `[locations, channel_count]`, into
/// `points`, which is `[points, tiles, channels]`. A tile of `SIDE` 6 includes a margin around its
/// outputs.
fn transform_tiles<const SIDE: usize, T: Transform<SIDE, 6>>(
    (tiling, tiles): (Tiling, &[Tile]),
    (values, channel_count): (&[f32], usize),
    channels: Range<usize>,
    (points, [point_stride, tile_stride]): (&mut [f32], [usize; 2]),
) {
    let margin = (SIDE as isize - 4) / 2;
    vectorise!(simd => for (tile_index, &tile) in tiles.iter().enumerate() {
        // A location in the padding stays an empty slice, which loads as zeros.
        let mut sources = [&[][..]; POINT_COUNT];
        for (index, source) in sources.iter_mut().enumerate().take(SIDE * SIDE) {
            let (y, x) = ((index / SIDE) as isize - margin, (index % SIDE) as isize - margin);
            if let Some(location) = tiling.find_location(tile, y, x) {
                *source = &values[location * channel_count..][channels.clone()];
            }
        }
        for offset in vector_offsets(channels.len()) {
            let start = tile_index * tile_stride + offset;
            T::apply_2d(
                simd,
                #[inline(always)] |index| load(simd, sources[index], offset),
                #[inline(always)] |point, value| store(value, points, point * point_stride + start),
            );
        }
    })
}

/// Returns `epilogue(partial_sum + conv(x))`, `[locations, out_channels]`, for `x` of shape
/// `[locations, in_channels]` and `weights` from [`transform_weights`].
pub fn convolve(
    tiling: Tiling,
    x: &[f32],
    (weights, out_channels): (&[f32], usize),
    partial_sum: Option<Vec<f32>>,
    epilogue: EpilogueFn,
) -> Vec<f32> {
    let (location_count, accumulates) = (tiling.count_locations(), partial_sum.is_some());
    let (in_channels, panel_width) = (x.len() / location_count, get_panel_width(out_channels));
    let mut y = partial_sum.unwrap_or_else(|| allocate_uninit(location_count * out_channels));

    let tasks = split_into_tasks(tiling, &mut y, out_channels);
    tasks.into_par_iter().with_max_len(1).for_each(|(bands, left, mut y)| {
        let (top, tiles) = (tiling.get_first_location(bands.start), tiling.list_tiles(bands));
        let chunk_count = (tiles.len() / TILES_PER_CHUNK).max(1);
        let chunk_length = tiles.len().div_ceil(chunk_count).next_multiple_of(6);
        let tile_stride = pad_stride(in_channels);
        // The distances between two points of the transformed inputs, weights and outputs.
        let input_stride = pad_stride(chunk_length * tile_stride);
        let weight_stride = pad_stride(in_channels * panel_width);
        let output_stride = pad_stride(chunk_length * panel_width);
        let lengths = [POINT_COUNT * input_stride, POINT_COUNT * output_stride];
        with_scratch(lengths, |[inputs, outputs]| {
            for tiles in tiles.chunks(chunk_length) {
                let points = (&mut *inputs, [input_stride, tile_stride]);
                let channels = 0..in_channels;
                transform_tiles::<6, Inputs>((tiling, tiles), (x, in_channels), channels, points);
                for column in (0..y.column_count()).step_by(panel_width) {
                    let width = panel_width.min(y.column_count() - column);
                    let panel = (left + column) / panel_width;
                    let weights = &weights[panel * POINT_COUNT * weight_stride..];
                    let operands = inputs.chunks(input_stride).zip(weights.chunks(weight_stride));
                    let gemms = operands.zip(outputs.chunks_mut(output_stride));
                    for ((inputs, weights), outputs) in gemms {
                        let mut outputs = Block::new(outputs, tiles.len(), width, panel_width);
                        for depth in split_depth(in_channels) {
                            let a = Lhs::row_major(&inputs[depth.start..], tile_stride);
                            let weights = &weights[depth.start * panel_width..];
                            let b = Rhs::row_major(weights, panel_width);
                            multiply(a, b, depth.len(), &mut outputs, depth.start > 0);
                        }
                    }
                    let (outputs, y) = (&*outputs, &mut y);
                    vectorise!(simd => for (tile_index, &tile) in tiles.iter().enumerate() {
                        for offset in vector_offsets(width) {
                            let start = tile_index * panel_width + offset;
                            let column = column + offset;
                            Outputs::apply_2d(
                                simd,
                                #[inline(always)]
                                |point| load(simd, outputs, point * output_stride + start),
                                #[inline(always)]
                                |index, value| {
                                    let index = index as isize;
                                    match tiling.find_location(tile, index / 4, index % 4) {
                                        Some(row) if accumulates => {
                                            accumulate(value, y.row_mut(row - top), column)
                                        }
                                        Some(row) => store(value, y.row_mut(row - top), column),
                                        None => {}
                                    }
                                },
                            );
                        }
                    });
                }
            }
        });
        epilogue(top, left, &mut y);
    });
    y
}

/// Partitions `y`, `[locations, out_channels]`. Returns each task's bands, first column and block.
///
/// Each task streams all its weights, so it should have at least one chunk of tiles for them.
/// Splitting the output channels instead repeats the input transform.
fn split_into_tasks(
    tiling: Tiling,
    y: &mut [f32],
    out_channels: usize,
) -> Vec<(Range<usize>, usize, Block<'_>)> {
    let (location_count, band_count) = (tiling.count_locations(), tiling.count_bands());
    let thread_count = rayon::current_num_threads();
    let chunk_count = location_count / (16 * TILES_PER_CHUNK);
    let grid_height = if chunk_count < 2 * thread_count {
        chunk_count.clamp(1, thread_count)
    } else {
        thread_count * (chunk_count / (3 * thread_count)).max(1)
    }
    .min(band_count);
    let (grid_width, panel_width) =
        (thread_count.div_ceil(grid_height), get_panel_width(out_channels));
    let width = out_channels.div_ceil(panel_width).div_ceil(grid_width) * panel_width;

    let mut remaining = Block::new(y, location_count, out_channels, out_channels);
    let mut tasks = Vec::new();
    for index in 0..grid_height {
        let bands = index * band_count / grid_height..(index + 1) * band_count / grid_height;
        let height = tiling.get_first_location(bands.end) - tiling.get_first_location(bands.start);
        let blocks = remaining.split_off_rows(height).split(height, width);
        tasks.extend(blocks.into_iter().map(|(_, left, block)| (bands.clone(), left, block)));
    }
    tasks
}

/// Splits a GEMM's depth into equal ranges whose right operand stays in the L1 cache.
fn split_depth(depth: usize) -> impl Iterator<Item = Range<usize>> {
    split_range(0..depth, depth.div_ceil(depth.div_ceil(MAX_DEPTH)))
}

/// Transforms all `tiles` of `values`, `[locations, channels]`. The result is indexed by the panel
/// of channels and the range of [`split_depth`] over the tiles, and each buffer is
/// `[points, tiles, panel_width]`.
fn transform_panels<const SIDE: usize, T: Transform<SIDE, 6>>(
    (tiling, tiles): (Tiling, &[Tile]),
    values: &[f32],
    panel_width: usize,
) -> Vec<Vec<Vec<f32>>> {
    let channel_count = values.len() / tiling.count_locations();
    let transform_range = |first_channel: usize, range: Range<usize>| {
        let point_stride = pad_stride(range.len() * panel_width);
        let mut points = allocate_uninit(POINT_COUNT * point_stride);
        transform_tiles::<SIDE, T>(
            (tiling, &tiles[range]),
            (values, channel_count),
            first_channel..channel_count.min(first_channel + panel_width),
            (&mut points, [point_stride, panel_width]),
        );
        points
    };
    let transform_panel = |first_channel| {
        let ranges: Vec<_> = split_depth(tiles.len()).collect();
        ranges.into_par_iter().map(|range| transform_range(first_channel, range)).collect()
    };
    (0..channel_count).into_par_iter().step_by(panel_width).map(transform_panel).collect()
}

/// Returns the weight's gradient, `[out_channels, 3, 3, in_channels]`, with each output channel
/// multiplied by its `scale`.
pub fn compute_weight_gradient(
    tiling: Tiling,
    dy: &[f32],
    x: &[f32],
    scale: Option<&[f32]>,
) -> Vec<f32> {
    let tiles = tiling.list_tiles(0..tiling.count_bands());
    let [in_channels, out_channels] = [x, dy].map(|values| values.len() / tiling.count_locations());
    let (height, width) = (get_panel_width(out_channels), get_panel_width(in_channels));
    let (dy_panels, x_panels) = rayon::join(
        || transform_panels::<4, OutputGradients>((tiling, &tiles), dy, height),
        || transform_panels::<6, Inputs>((tiling, &tiles), x, width),
    );

    let point_stride = pad_stride(height * width);
    let mut dw = allocate_uninit(out_channels * 9 * in_channels);
    let row_blocks = dw.par_chunks_mut(height * 9 * in_channels).zip(&dy_panels);
    row_blocks.enumerate().for_each(|(panel, (dw, dy_panel))| {
        let row_count = dw.len() / (9 * in_channels);
        let dw = Block::new(dw, 9 * row_count, in_channels, in_channels);
        let blocks = dw.split(9 * row_count, width).into_par_iter();
        blocks.zip(&x_panels).for_each(|((_, _, mut dw), x_panel)| {
            let column_count = dw.column_count();
            let mut sums = allocate_uninit(POINT_COUNT * point_stride);
            sums.par_chunks_mut(point_stride).enumerate().with_min_len(6).for_each(
                |(point, sums)| {
                    let mut sums = Block::new(sums, row_count, column_count, width);
                    for ((depth, dy), x) in split_depth(tiles.len()).zip(dy_panel).zip(x_panel) {
                        let [dy, x] =
                            [dy, x].map(|points| &points[point * (points.len() / POINT_COUNT)..]);
                        let (a, b) = (Lhs::column_major(dy, height), Rhs::row_major(x, width));
                        multiply(a, b, depth.len(), &mut sums, depth.start > 0);
                    }
                },
            );
            let sums = &sums[..];
            vectorise!(simd => for row in 0..row_count {
                let scale = splat(simd, scale.map_or(1.0, |scale| scale[panel * height + row]));
                for offset in vector_offsets(column_count) {
                    WeightGradients::apply_2d(
                        simd,
                        #[inline(always)]
                        |point| load(simd, sums, point * point_stride + row * width + offset),
                        #[inline(always)]
                        |position, value| {
                            store(value * scale, dw.row_mut(9 * row + position), offset)
                        },
                    );
                }
            });
        });
    });
    dw
}

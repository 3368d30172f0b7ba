//! The forward pass of one head of one sequence.
//!
//! Scores are stored transposed, as `[keys, queries]`, so each query has a SIMD lane. The softmax
//! then needs no reduction across lanes, padded keys are left out, and the scores already have the
//! layout that the next GEMM reads. A name that ends in `_t` is such a transposed tile.

use super::Attention;
use crate::cpu::buffer::with_scratch;
use crate::cpu::chunks::split_range;
use crate::cpu::dropout::compute_factors;
use crate::cpu::gemm::{Block, Lhs, Rhs, multiply};
use crate::cpu::simd::{LANES, exp, load, splat, store, transpose, vector_offsets, vectorise};
use crate::descriptors::{AttentionSizes, DropoutMask};
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use std::ops::Range;

/// The queries in a tile.
pub const TILE_LENGTH: usize = 64;

pub struct Head<'a> {
    pub sizes: AttentionSizes,
    /// `sequence * heads + head`.
    pub index: usize,
    /// The indices of the keys that are not padding.
    pub valid_keys: &'a [usize],
    /// `1 / sqrt(key_width)`.
    pub scale: f32,
    attention_mask: Option<&'a [bool]>,
    dropout: Option<DropoutMask>,
}

impl<'a> Head<'a> {
    pub fn new(attention: &'a Attention, index: usize) -> Self {
        let Attention { sizes, dropout, .. } = *attention;
        Self {
            sizes,
            index,
            valid_keys: &attention.valid_keys[index / sizes.head_count],
            scale: (sizes.key_width as f32).sqrt().recip(),
            attention_mask: attention.attention_mask.as_deref(),
            dropout,
        }
    }

    /// Writes this head's `y`, `[queries, value_width]`, and each query's `log_sum_exp`.
    pub fn forward(&self, [q, k, v]: [&[f32]; 3], mut y: Block, log_sum_exp: &mut [f32]) {
        let AttentionSizes { key_width, value_width, .. } = self.sizes;
        let key_count = self.valid_keys.len();
        let lengths = [
            key_count * key_width,
            key_count * value_width,
            TILE_LENGTH * key_width,
            TILE_LENGTH * key_count,
            TILE_LENGTH * value_width,
            TILE_LENGTH * value_width,
        ];
        with_scratch(lengths, |[keys, values, q_t, scores_t, y_t, y_rows]| {
            self.gather_valid_keys(k, key_width, self.scale, keys);
            self.gather_valid_keys(v, value_width, 1.0, values);
            for (tile, lane_count) in self.split_queries() {
                self.transpose_tile(q, key_width, &tile, q_t);
                self.compute_scores(keys, 0..key_count, q_t, &tile, scores_t);
                let sums =
                    self.exponentiate_scores(scores_t, &tile, &mut log_sum_exp[tile.start..]);
                multiply(
                    Lhs::column_major(values, value_width),
                    Rhs::row_major(scores_t, lane_count),
                    key_count,
                    &mut Block::new(y_t, value_width, lane_count, lane_count),
                    false,
                );
                transpose((y_t, lane_count), (y_rows, value_width), value_width, tile.len());
                for ((query, row), sum) in tile.zip(y_rows.chunks(value_width)).zip(sums) {
                    log_sum_exp[query] += sum.ln();
                    copy_scaled(row, sum.recip(), y.row_mut(query));
                }
            }
        });
    }

    /// Writes this head's `weights`, `[queries, keys]`.
    pub fn compute_weights(&self, q: &[f32], k: &[f32], weights: &mut [f32]) {
        let (key_width, row_length) = (self.sizes.key_width, self.sizes.key_count);
        let key_count = self.valid_keys.len();
        let lengths = [
            key_count * key_width,
            TILE_LENGTH * key_width,
            TILE_LENGTH * key_count,
            TILE_LENGTH * row_length,
        ];
        with_scratch(lengths, |[keys, q_t, scores_t, weights_t]| {
            self.gather_valid_keys(k, key_width, self.scale, keys);
            for (tile, lane_count) in self.split_queries() {
                self.transpose_tile(q, key_width, &tile, q_t);
                self.compute_scores(keys, 0..key_count, q_t, &tile, scores_t);
                let sums = self.exponentiate_scores(scores_t, &tile, &mut [0.0; TILE_LENGTH]);
                let mut all_keys = Block::new(weights_t, row_length, lane_count, lane_count);
                self.scatter_valid_keys(scores_t, lane_count, &mut all_keys);
                let rows = &mut weights[tile.start * row_length..tile.end * row_length];
                transpose((weights_t, lane_count), (rows, row_length), row_length, tile.len());
                vectorise!(_ => for (row, sum) in rows.chunks_mut(row_length).zip(sums) {
                    let reciprocal = sum.recip();
                    row.iter_mut().for_each(|weight| *weight *= reciprocal);
                });
            }
        });
    }

    /// Replaces each score with `dropout(exp(score - max))`, and writes each query's max to
    /// `maxima`. Returns each query's softmax denominator, the sum before dropout.
    fn exponentiate_scores(
        &self,
        scores_t: &mut [f32],
        tile: &Range<usize>,
        maxima: &mut [f32],
    ) -> [f32; TILE_LENGTH] {
        let (mut denominators, lane_count) =
            ([0.0; TILE_LENGTH], tile.len().next_multiple_of(LANES));
        let (sums, valid_keys) = (&mut denominators[..], self.valid_keys);
        let dropout = self.get_tile_dropout(tile);
        vectorise!(simd => for offset in vector_offsets(lane_count) {
            let scores = &mut scores_t[offset..];
            let mut max = splat(simd, f32::NEG_INFINITY);
            for row in 0..valid_keys.len() {
                max = max.max(load(simd, scores, row * lane_count));
            }
            let mut sum = splat(simd, 0.0);
            for (row, &key) in valid_keys.iter().enumerate() {
                let exponential = exp(load(simd, scores, row * lane_count) - max);
                sum += exponential;
                store(dropout.apply(exponential, offset, key), scores, row * lane_count);
            }
            store(sum, sums, offset);
            store(max, maxima, offset);
        });
        denominators
    }

    /// Returns each tile's queries, and their count rounded up to whole vectors.
    pub fn split_queries(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let tiles = split_range(0..self.sizes.query_count, TILE_LENGTH);
        tiles.map(|tile| (tile.clone(), tile.len().next_multiple_of(LANES)))
    }

    /// Writes `scores_t = keys[rows] q_t`, with negative infinity where the attention mask is true.
    /// `keys` are the valid keys, already scaled.
    pub fn compute_scores(
        &self,
        keys: &[f32],
        rows: Range<usize>,
        q_t: &[f32],
        tile: &Range<usize>,
        scores_t: &mut [f32],
    ) {
        let (width, lane_count) = (self.sizes.key_width, tile.len().next_multiple_of(LANES));
        let mut scores = Block::new(scores_t, rows.len(), lane_count, lane_count);
        let keys = Lhs::row_major(&keys[rows.start * width..], width);
        multiply(keys, Rhs::row_major(q_t, lane_count), width, &mut scores, false);
        let Some(attention_mask) = self.attention_mask else { return };
        for (row, &key) in self.valid_keys[rows].iter().enumerate() {
            for (score, query) in scores.row_mut(row).iter_mut().zip(tile.clone()) {
                if attention_mask[query * self.sizes.key_count + key] {
                    *score = f32::NEG_INFINITY;
                }
            }
        }
    }

    pub fn get_tile_dropout(&self, tile: &Range<usize>) -> TileDropout {
        let first_index = (self.index * self.sizes.query_count + tile.start) * self.sizes.key_count;
        TileDropout { mask: self.dropout, first_index, query_stride: self.sizes.key_count }
    }
}

/// The dropout of one tile, whose weights are indexed as in `[batch, heads, queries, keys]`.
#[derive(Clone, Copy)]
pub struct TileDropout {
    mask: Option<DropoutMask>,
    first_index: usize,
    query_stride: usize,
}

impl TileDropout {
    /// Applies the mask to the `weights` of `key` for the tile's sixteen queries from `query` on.
    #[inline(always)]
    pub fn apply<S: Simd>(self, weights: f32x16<S>, query: usize, key: usize) -> f32x16<S> {
        let Some(mask) = self.mask else { return weights };
        let index = self.first_index + query * self.query_stride + key;
        weights * compute_factors(weights.simd, mask, index, self.query_stride)
    }
}

#[inline]
pub fn copy_scaled(source: &[f32], scale: f32, destination: &mut [f32]) {
    destination
        .iter_mut()
        .zip(source)
        .for_each(|(destination, value)| *destination = value * scale);
}

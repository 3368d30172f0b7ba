//! The backward pass of one head of one sequence. With weights `P = softmax(S)` and `y = P v`:
//!
//! ```text
//! dv = Pᵀ dy      dP = dy vᵀ      dS = P * (dP - rowsum(dy * y))
//! dq = scale * dS k               dk = scale * dSᵀ q
//! ```

use super::head::{Head, TILE_LENGTH, copy_scaled};
use crate::cpu::buffer::with_scratch;
use crate::cpu::chunks::split_range;
use crate::cpu::gemm::{Block, Lhs, Rhs, multiply};
use crate::cpu::simd::{LANES, exp, load, splat, store, transpose, vector_offsets, vectorise};
use crate::descriptors::AttentionSizes;
use fearless_simd::prelude::*;
use std::ops::Range;

/// The keys that are processed at a time, so that their scores stay in the L1 cache.
const KEY_BLOCK_LENGTH: usize = 72;

impl Head<'_> {
    /// Recomputes the weights from `log_sum_exp`, and writes this head's `[dq, dk, dv]`.
    pub fn backward(
        &self,
        [q, k, v]: [&[f32]; 3],
        y: &[f32],
        log_sum_exp: &[f32],
        dy: &[f32],
        [mut dq, mut dk, mut dv]: [Block; 3],
    ) {
        let AttentionSizes { key_width, value_width, .. } = self.sizes;
        let (query_count, key_count) = (self.sizes.query_count, self.valid_keys.len());
        let strides = [key_width, value_width].map(|width| width.next_multiple_of(LANES));
        let [key_stride, value_stride] = strides;
        let [k_length, v_length] = strides.map(|stride| stride * key_count);
        let [q_length, y_length] = strides.map(|stride| stride * TILE_LENGTH);
        let block_length = KEY_BLOCK_LENGTH * TILE_LENGTH;
        #[rustfmt::skip]
        let lengths = [
            k_length, v_length, k_length, v_length,
            q_length, q_length, q_length, y_length, y_length, block_length, block_length,
        ];
        with_scratch(lengths, |scratch| {
            #[rustfmt::skip]
            let [
                keys, values, dk_sums, dv_sums,
                q_t, q_rows, dq_t, dy_t, dy_rows, weights_t, d_scores_t,
            ] = scratch;
            self.gather_valid_keys(k, key_width, self.scale, keys);
            self.gather_valid_keys(v, value_width, 1.0, values);
            for (tile, lane_count) in self.split_queries() {
                self.transpose_tile(q, key_width, &tile, q_t);
                self.transpose_tile(dy, value_width, &tile, dy_t);
                let (q_shape, y_shape) = ([query_count, key_width], [query_count, value_width]);
                self.gather_tokens(q, q_shape, tile.clone(), self.scale, (q_rows, key_stride));
                self.gather_tokens(dy, y_shape, tile.clone(), 1.0, (dy_rows, value_stride));
                let mut row_sums = [0.0; TILE_LENGTH];
                for (sum, query) in row_sums.iter_mut().zip(tile.clone()) {
                    let [y, dy] =
                        [y, dy].map(|x| &self.slice_from_token(x, y_shape, query)[..value_width]);
                    *sum = compute_dot_product(y, dy);
                }

                for block in split_range(0..key_count, KEY_BLOCK_LENGTH) {
                    self.compute_scores(keys, block.clone(), q_t, &tile, weights_t);
                    multiply(
                        Lhs::row_major(&values[block.start * value_width..], value_width),
                        Rhs::row_major(dy_t, lane_count),
                        value_width,
                        &mut Block::new(d_scores_t, block.len(), lane_count, lane_count),
                        false,
                    );
                    let statistics = [&log_sum_exp[tile.start..], &row_sums];
                    self.backward_softmax([&block, &tile], statistics, weights_t, d_scores_t);

                    let sum_over_queries =
                        |a_t: &[f32], b: &[f32], sums: &mut [f32], stride: usize| {
                            let sums = &mut sums[block.start * stride..];
                            let mut sums = Block::new(sums, block.len(), stride, stride);
                            let (a, b) =
                                (Lhs::row_major(a_t, lane_count), Rhs::row_major(b, stride));
                            multiply(a, b, tile.len(), &mut sums, tile.start > 0);
                        };
                    sum_over_queries(weights_t, dy_rows, dv_sums, value_stride);
                    sum_over_queries(d_scores_t, q_rows, dk_sums, key_stride);
                    multiply(
                        Lhs::column_major(&keys[block.start * key_width..], key_width),
                        Rhs::row_major(d_scores_t, lane_count),
                        block.len(),
                        &mut Block::new(dq_t, key_width, lane_count, lane_count),
                        block.start > 0,
                    );
                }

                let dq_rows = &mut *q_rows;
                transpose((dq_t, lane_count), (dq_rows, key_stride), key_width, tile.len());
                for (query, row) in tile.zip(dq_rows.chunks(key_stride)) {
                    copy_scaled(row, 1.0, dq.row_mut(query));
                }
            }
            self.scatter_valid_keys(dk_sums, key_stride, &mut dk);
            self.scatter_valid_keys(dv_sums, value_stride, &mut dv);
        });
    }

    /// For a `block` of valid keys and a `tile` of queries, turns `scores_t` into the weights after
    /// dropout, and `gradients_t` from their gradient into that of the scores.
    fn backward_softmax(
        &self,
        [block, tile]: [&Range<usize>; 2],
        [log_sum_exp, row_sums]: [&[f32]; 2],
        scores_t: &mut [f32],
        gradients_t: &mut [f32],
    ) {
        let (keys, dropout) = (&self.valid_keys[block.clone()], self.get_tile_dropout(tile));
        let lane_count = tile.len().next_multiple_of(LANES);
        vectorise!(simd => for offset in vector_offsets(lane_count) {
            let log_sum_exp = load(simd, log_sum_exp, offset);
            let row_sum = load(simd, row_sums, offset);
            for (row, &key) in keys.iter().enumerate() {
                let index = row * lane_count + offset;
                let weight = exp(load(simd, scores_t, index) - log_sum_exp);
                let masked_weight = dropout.apply(weight, offset, key);
                let d_score = masked_weight * load(simd, gradients_t, index) - weight * row_sum;
                store(d_score, gradients_t, index);
                store(masked_weight, scores_t, index);
            }
        });
    }
}

fn compute_dot_product(a: &[f32], b: &[f32]) -> f32 {
    vectorise!(simd => {
        let mut sum = splat(simd, 0.0);
        for offset in vector_offsets(a.len()) {
            sum = load(simd, a, offset).mul_add(load(simd, b, offset), sum);
        }
        sum.reduce_sum()
    })
}

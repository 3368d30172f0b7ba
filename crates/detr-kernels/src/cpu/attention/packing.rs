//! Copies between the `[batch, tokens, heads * width]` operands and one head's scratch buffers.

use super::head::Head;
use crate::cpu::gemm::Block;
use crate::cpu::simd::{LANES, load, store, transpose, vector_offsets, vectorise};
use std::ops::Range;

impl Head<'_> {
    /// Returns `operand` from this head's channels of `token` on.
    #[inline(always)]
    pub fn slice_from_token<'b>(
        &self,
        operand: &'b [f32],
        [token_count, width]: [usize; 2],
        token: usize,
    ) -> &'b [f32] {
        let (sequence, head) =
            (self.index / self.sizes.head_count, self.index % self.sizes.head_count);
        &operand[((sequence * token_count + token) * self.sizes.head_count + head) * width..]
    }

    /// Copies this head's channels of `tokens`, times `scale`, into zero-padded rows.
    pub fn gather_tokens(
        &self,
        operand: &[f32],
        shape @ [_, width]: [usize; 2],
        tokens: impl Iterator<Item = usize>,
        scale: f32,
        (rows, stride): (&mut [f32], usize),
    ) {
        let (source, token_stride) =
            (self.slice_from_token(operand, shape, 0), self.sizes.head_count * width);
        vectorise!(simd => for (token, row) in tokens.zip(rows.chunks_mut(stride)) {
            for offset in vector_offsets(width) {
                let vector = load(simd, &source[token * token_stride..][..width], offset);
                store(vector * scale, row, offset);
            }
        })
    }

    /// Copies the rows of `k` or `v` that are not padding, times `scale`, to `[valid keys, width]`.
    pub fn gather_valid_keys(&self, operand: &[f32], width: usize, scale: f32, rows: &mut [f32]) {
        let keys = self.valid_keys.iter().copied();
        self.gather_tokens(operand, [self.sizes.key_count, width], keys, scale, (rows, width));
    }

    /// Copies each of `rows` to its key's row of `destination`, and zeroes those of padded keys.
    pub fn scatter_valid_keys(&self, rows: &[f32], stride: usize, destination: &mut Block) {
        if self.valid_keys.len() < destination.row_count() {
            (0..destination.row_count()).for_each(|key| destination.row_mut(key).fill(0.0));
        }
        vectorise!(simd => for (&key, row) in self.valid_keys.iter().zip(rows.chunks(stride)) {
            for offset in vector_offsets(stride) {
                store(load(simd, row, offset), destination.row_mut(key), offset);
            }
        })
    }

    /// Writes a `tile` of `q` or `dy` as `[width, queries]`, with rows zero-padded to whole
    /// vectors.
    pub fn transpose_tile(
        &self,
        operand: &[f32],
        width: usize,
        tile: &Range<usize>,
        transposed: &mut [f32],
    ) {
        let lane_count = tile.len().next_multiple_of(LANES);
        if lane_count > tile.len() {
            transposed[..width * lane_count].fill(0.0);
        }
        let source = self.slice_from_token(operand, [self.sizes.query_count, width], tile.start);
        transpose(
            (source, self.sizes.head_count * width),
            (transposed, lane_count),
            tile.len(),
            width,
        );
    }
}

//! Tiled scaled dot-product attention. As in FlashAttention (Dao et al. 2022), it stores the
//! weights of only one tile of queries, and the backward pass recomputes them from their
//! log-sum-exp.

mod backward;
mod head;
mod packing;

use super::buffer::allocate_uninit;
use super::gemm::Block;
use super::simd::LANES;
use crate::descriptors::{AttentionSizes, DropoutMask};
use crate::error::{Result, check_length, count_elements, ensure};
use head::Head;
use rayon::prelude::*;

/// The sizes and masks of one attention, for both passes.
///
/// `q` is `[batch, queries, heads * key_width]`, `k` is `[batch, keys, heads * key_width]`, `v` is
/// `[batch, keys, heads * value_width]`, and the output `y` is
/// `[batch, queries, heads * value_width]`.
pub struct Attention {
    sizes: AttentionSizes,
    /// For each sequence, the indices of the keys that are not padding.
    valid_keys: Vec<Vec<usize>>,
    attention_mask: Option<Vec<bool>>,
    dropout: Option<DropoutMask>,
}

impl Attention {
    /// `key_padding_mask` is `[batch, keys]` and `attention_mask` is `[queries, keys]`. In both,
    /// true means that the key is ignored. `dropout` applies to the weights.
    pub fn new(
        sizes: AttentionSizes,
        key_padding_mask: Option<&[bool]>,
        attention_mask: Option<&[bool]>,
        dropout: Option<DropoutMask>,
    ) -> Result<Self> {
        count_elements("weights", &sizes.get_weights_shape())?;
        if let Some(mask) = key_padding_mask {
            check_length("key_padding_mask", mask.len(), &[sizes.batch_size, sizes.key_count])?;
        }
        if let Some(mask) = attention_mask {
            check_length("attention_mask", mask.len(), &[sizes.query_count, sizes.key_count])?;
        }
        let list_valid_keys = |sequence: usize| {
            let is_padding =
                |key| key_padding_mask.is_some_and(|mask| mask[sequence * sizes.key_count + key]);
            let keys: Vec<_> = (0..sizes.key_count).filter(|&key| !is_padding(key)).collect();
            ensure!(!keys.is_empty(), "`key_padding_mask` masks every key of sequence {sequence}");
            Ok(keys)
        };
        let valid_keys = (0..sizes.batch_size).map(list_valid_keys).collect::<Result<_>>()?;
        Ok(Self { sizes, valid_keys, attention_mask: attention_mask.map(Vec::from), dropout })
    }

    /// Returns `y`, and the log-sum-exp of each query's scores for [`Attention::backward`].
    pub fn forward(&self, [q, k, v]: [&[f32]; 3]) -> Result<(Vec<f32>, Vec<f32>)> {
        self.check_queries_and_keys(q, k)?;
        let sizes = self.sizes;
        check_length("v", v.len(), &self.get_shape(sizes.key_count, sizes.value_width))?;
        let length = count_elements("y", &self.get_shape(sizes.query_count, sizes.value_width))?;

        let mut y = allocate_uninit(length);
        let mut log_sum_exp = vec![0.0; self.get_log_sum_exp_shape().iter().product()];
        let heads = self
            .split_heads(&mut y, sizes.query_count, sizes.value_width)
            .zip(log_sum_exp.par_chunks_mut(self.get_log_sum_exp_shape()[2]));
        heads.enumerate().for_each(|(index, (y, log_sum_exp))| {
            Head::new(self, index).forward([q, k, v], y, log_sum_exp)
        });
        Ok((y, log_sum_exp))
    }

    /// Returns `[dq, dk, dv]`, given the results of [`Attention::forward`] and the gradient `dy`.
    pub fn backward(
        &self,
        [q, k, v]: [&[f32]; 3],
        y: &[f32],
        log_sum_exp: &[f32],
        dy: &[f32],
    ) -> Result<[Vec<f32>; 3]> {
        self.check_queries_and_keys(q, k)?;
        let sizes = self.sizes;
        check_length("v", v.len(), &self.get_shape(sizes.key_count, sizes.value_width))?;
        check_length("y", y.len(), &self.get_shape(sizes.query_count, sizes.value_width))?;
        check_length("dy", dy.len(), &[y.len()])?;
        check_length("log_sum_exp", log_sum_exp.len(), &self.get_log_sum_exp_shape())?;

        let [mut dq, mut dk, mut dv] = [q.len(), k.len(), v.len()].map(allocate_uninit);
        let heads = (
            self.split_heads(&mut dq, sizes.query_count, sizes.key_width),
            self.split_heads(&mut dk, sizes.key_count, sizes.key_width),
            self.split_heads(&mut dv, sizes.key_count, sizes.value_width),
            log_sum_exp.par_chunks(self.get_log_sum_exp_shape()[2]),
        );
        heads.into_par_iter().enumerate().for_each(|(index, (dq, dk, dv, log_sum_exp))| {
            Head::new(self, index).backward([q, k, v], y, log_sum_exp, dy, [dq, dk, dv]);
        });
        Ok([dq, dk, dv])
    }

    /// Returns the attention weights after any dropout: `[batch, heads, queries, keys]`.
    pub fn compute_weights(&self, q: &[f32], k: &[f32]) -> Result<Vec<f32>> {
        self.check_queries_and_keys(q, k)?;
        let mut weights = allocate_uninit(self.sizes.get_weights_shape().iter().product());
        let heads =
            weights.par_chunks_mut(self.sizes.query_count * self.sizes.key_count).enumerate();
        heads.for_each(|(index, weights)| Head::new(self, index).compute_weights(q, k, weights));
        Ok(weights)
    }

    fn get_shape(&self, token_count: usize, width: usize) -> [usize; 4] {
        [self.sizes.batch_size, token_count, self.sizes.head_count, width]
    }

    /// Each head's row is padded to whole vectors.
    fn get_log_sum_exp_shape(&self) -> [usize; 3] {
        [
            self.sizes.batch_size,
            self.sizes.head_count,
            self.sizes.query_count.next_multiple_of(LANES),
        ]
    }

    fn check_queries_and_keys(&self, q: &[f32], k: &[f32]) -> Result<()> {
        check_length("q", q.len(), &self.get_shape(self.sizes.query_count, self.sizes.key_width))?;
        check_length("k", k.len(), &self.get_shape(self.sizes.key_count, self.sizes.key_width))
    }

    /// Splits `[batch, token_count, heads * width]` into a block for each head of each sequence.
    fn split_heads<'a>(
        &self,
        values: &'a mut [f32],
        token_count: usize,
        width: usize,
    ) -> impl IndexedParallelIterator<Item = Block<'a>> {
        let (row_count, row_length) =
            (self.sizes.batch_size * token_count, self.sizes.head_count * width);
        let blocks =
            Block::new(values, row_count, row_length, row_length).split(token_count, width);
        blocks.into_par_iter().map(|(_, _, block)| block)
    }
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::flops::record_multiply_adds;
use super::reference::{create_constant, softmax};
use crate::cpu;
use crate::descriptors::AttentionOptions;
use crate::gpu::{self, GpuOp};
use candle_core::{D, Result, Tensor, bail};
use detr_kernels::descriptors::AttentionSizes;

/// Multi-head scaled dot-product attention: `softmax(q kᵀ / sqrt(key_width)) v` for each head.
///
/// `q` is `[batch, queries, head_count * key_width]`, `k` is
/// `[batch, keys, head_count * key_width]` and `v` is `[batch, keys, head_count * value_width]`.
/// The result is `[batch, queries, head_count * value_width]`. A sequence may span several axes,
/// such as a feature map's height and width.
#[doc(alias = "scaled_dot_product_attention")]
pub fn attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    head_count: usize,
    options: AttentionOptions,
) -> Result<Tensor> {
    let sizes = infer_sizes([q, k, v], head_count, options)?;
    record_multiply_adds(sizes.count_multiply_adds());
    let shape = [&q.dims()[..q.rank() - 1], &[head_count * sizes.value_width]].concat();
    if can_use_cpu_kernel(q) {
        return cpu::attention::attention([q, k, v], sizes, options, &shape);
    } else if let Some(gpu) = select_gpu(GpuOp::Attention, q)?
        && let Some(y) = gpu::attention::try_attention(&gpu, [q, k, v], sizes, options)?
    {
        return Ok(y);
    }

    let mut weights = attention_weights(q, k, head_count, options)?;
    if let Some(dropout) = options.dropout {
        weights = dropout.apply(&weights)?;
    }
    let v = split_heads(&to_full_precision(v)?, head_count)?;
    weights.matmul(&v)?.transpose(1, 2)?.reshape(shape)
}

/// Returns the weights of [`attention`] before dropout: `[batch, head_count, queries, keys]`.
pub fn attention_weights(
    q: &Tensor,
    k: &Tensor,
    head_count: usize,
    options: AttentionOptions,
) -> Result<Tensor> {
    let sizes = infer_sizes([q, k, k], head_count, options)?;
    if can_use_cpu_kernel(q) && !q.track_op() && !k.track_op() {
        return cpu::attention::attention_weights([q, k], sizes, options);
    }

    let (q, k) = (to_full_precision(q)?, to_full_precision(k)?);
    let q = split_heads(&(q / (sizes.key_width as f64).sqrt())?, head_count)?;
    let mut scores = q.matmul(&split_heads(&k, head_count)?.t()?)?;
    if let Some(mask) = options.build_key_padding_mask(sizes) {
        scores = apply_mask(&scores, &mask, &[sizes.batch_size, 1, 1, sizes.key_count])?;
    }
    if let Some(mask) = options.attention_mask {
        scores = apply_mask(&scores, mask, &[sizes.query_count, sizes.key_count])?;
    }
    softmax(&scores)
}

/// Converts `[batch, ..., head_count * width]` to `[batch, head_count, tokens, width]`.
fn split_heads(x: &Tensor, head_count: usize) -> Result<Tensor> {
    let width = x.dim(D::Minus1)? / head_count;
    x.reshape((x.dim(0)?, (), head_count, width))?.transpose(1, 2)?.contiguous()
}

/// Adds negative infinity to `scores` where `mask`, broadcast from `mask_shape`, is true.
fn apply_mask(scores: &Tensor, mask: &[bool], mask_shape: &[usize]) -> Result<Tensor> {
    let bias = mask.iter().map(|&is_masked| if is_masked { f32::NEG_INFINITY } else { 0.0 });
    scores.broadcast_add(&create_constant(bias.collect(), mask_shape, scores)?)
}

/// Checks that the shapes and the masks agree, and returns their sizes.
fn infer_sizes(
    [q, k, v]: [&Tensor; 3],
    head_count: usize,
    options: AttentionOptions,
) -> Result<AttentionSizes> {
    let split_shape = |name: &str, x: &Tensor| match *x.dims() {
        [batch_size, ref tokens @ .., width]
            if head_count > 0 && width.is_multiple_of(head_count) =>
        {
            Ok([batch_size, tokens.iter().product(), width / head_count])
        }
        ref shape => {
            bail!("`{name}` must be [batch, ..., {head_count} heads * width], got {shape:?}")
        }
    };
    let [batch_size, query_count, key_width] = split_shape("q", q)?;
    let [value_batch_size, key_count, value_width] = split_shape("v", v)?;
    if split_shape("k", k)? != [batch_size, key_count, key_width] || value_batch_size != batch_size
    {
        bail!(
            "shape mismatch: `q` is {:?}, `k` is {:?}, `v` is {:?}",
            q.shape(),
            k.shape(),
            v.shape()
        );
    } else if key_count * value_width == 0 {
        bail!("`v` must not be empty, got {:?}", v.shape());
    }
    if let Some(padding) = options.padding {
        let (actual, expected) =
            ([padding.valid.len(), padding.full.area()], [batch_size, key_count]);
        if actual != expected {
            bail!("`padding` covers {actual:?} images and keys, expected {expected:?}");
        }
    }
    if let Some(mask) = options.attention_mask
        && mask.len() != query_count * key_count
    {
        bail!(
            "`attention_mask` has {} elements, expected [{query_count}, {key_count}]",
            mask.len()
        );
    }
    Ok(AttentionSizes { batch_size, head_count, query_count, key_count, key_width, value_width })
}

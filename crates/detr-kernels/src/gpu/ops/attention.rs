//! Fused attention, which never stores the scores.

use crate::descriptors::{AttentionSizes, DropoutMask, Padding};
use crate::gpu::driver::Math;
use crate::gpu::launch::{NULL, WARP_SIZE};
use crate::gpu::{Gpu, GradientBuffer, Op};
use crate::runtime::lock;
use candle_core::{DType, Result, Tensor, bail};
use std::sync::Mutex;

/// The key and value widths that `attention.cuh` has kernels for. Narrower heads are zero-padded.
const HEAD_WIDTHS: [[usize; 2]; 5] = [[16, 16], [32, 32], [64, 32], [64, 64], [128, 128]];
/// The tokens that a warp takes at a time.
const TILE_LENGTH: usize = 16;
/// A model alternates between the memory's keys and the queries' own.
const MAX_CACHED_BIASES: usize = 4;

/// The latest key biases, by batch size, key count and padding. All layers use the same.
pub(crate) type KeyBiasCache = Mutex<Vec<((usize, usize, Option<Padding>), Tensor)>>;

/// The masks and the dropout of one attention.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// The padding of the keys.
    pub padding: Option<&'a Padding>,
    /// `[queries, keys]`: true where the query ignores the key.
    pub attention_mask: Option<&'a [bool]>,
    /// Dropout on the attention weights.
    pub dropout: Option<DropoutMask>,
    /// The factor of the scores.
    pub scale: f64,
}

/// Returns the narrowest key and value widths with a kernel that are at least those of `sizes`.
pub fn find_head_widths(sizes: AttentionSizes) -> Option<[usize; 2]> {
    let fits =
        |[keys, values]: &[usize; 2]| *keys >= sizes.key_width && *values >= sizes.value_width;
    HEAD_WIDTHS.into_iter().find(fits)
}

/// Attention over `[batch, tokens, heads * width]`, for widths that [`find_head_widths`] returns.
pub fn attention<'a>(
    gpu: &'a Gpu,
    [q, k, v]: [&'a Tensor; 3],
    sizes: AttentionSizes,
    Options { padding, attention_mask, dropout, scale }: Options,
) -> Result<Op<'a, 3>> {
    let AttentionSizes {
        batch_size: batch,
        head_count: heads,
        query_count: queries,
        key_count: keys,
        key_width,
        value_width,
    } = sizes;
    if !HEAD_WIDTHS.contains(&[key_width, value_width]) {
        bail!("the key and value widths must be among {HEAD_WIDTHS:?}, got {sizes:?}");
    } else if attention_mask.is_some_and(|mask| mask.len() != queries.saturating_mul(keys)) {
        bail!("`attention_mask` must be [{queries}, {keys}]");
    }
    let dtype = q.dtype();
    for (name, x, length, width) in
        [("q", q, queries, key_width), ("k", k, keys, key_width), ("v", v, keys, value_width)]
    {
        let length = [length, heads, width].into_iter().fold(batch, usize::saturating_mul);
        gpu.check_operand(name, x, length, dtype)?;
    }
    let mut shape = q.dims().to_vec();
    shape[q.rank() - 1] = q.dim(q.rank() - 1)? / key_width * value_width;
    if shape.iter().product::<usize>() != batch * queries * heads * value_width {
        bail!(
            "the last axis of `q` must hold whole heads of width {key_width}, got {:?}",
            q.shape()
        );
    }

    let key_biases = get_key_biases(gpu, sizes, padding)?;
    let upload_mask = |mask: &[bool]| gpu.upload::<u8>(bytemuck::cast_slice(mask), mask.len());
    let mask = attention_mask.map(upload_mask).transpose()?;
    let log_sums =
        gpu.allocate((batch, heads, queries.next_multiple_of(TILE_LENGTH)), DType::F32)?;
    let math = match gpu.get_math(dtype) {
        Math::Bf16 => "bf16",
        Math::Tf32 => "tf32",
        Math::F32 => "f32",
    };

    Ok(Op::new(gpu, (&shape, dtype), move |y| {
        let (saved, deltas_shape) =
            ([q.detach(), k.detach(), v.detach(), y], log_sums.shape().clone());
        let input_shapes = [q, k, v].map(|x| x.shape().clone());
        // `gradients` are those of y, q, k and v.
        let launch = move |gpu: &Gpu,
                           pass,
                           row_count: usize,
                           gradients: &[Option<Tensor>; 4],
                           deltas: &Option<Tensor>| {
            let counts = [batch, heads, queries, keys];
            gpu.launch(
                &format!("attention_{pass}_{math}_{key_width}_{value_width}"),
                batch * heads * row_count.div_ceil(TILE_LENGTH) * WARP_SIZE,
                &[
                    &saved,
                    gradients,
                    &log_sums,
                    deltas,
                    &key_biases,
                    &mask,
                    &counts,
                    &scale,
                    &dropout,
                ],
            )
        };
        launch(gpu, "forward", queries, &[NULL; 4], &NULL)?;
        Ok(move |gpu: &Gpu, dy: Tensor, buffers: [Option<GradientBuffer>; 3]| {
            let [dq, dk, dv] = input_shapes.map(|shape| gpu.allocate(shape, dtype));
            let gradients = [dy, dq?, dk?, dv?].map(Some);
            let deltas = Some(gpu.allocate(deltas_shape, DType::F32)?);
            launch(gpu, "query_backward", queries, &gradients, &deltas)?;
            launch(gpu, "key_backward", keys, &gradients, &deltas)?;
            let mut pairs = buffers.iter().zip(gradients.into_iter().flatten().skip(1));
            pairs.try_for_each(|(buffer, gradient)| gpu.accumulate_gradient(buffer, gradient))
        })
    }))
}

/// Returns `[batch, keys rounded up to whole tiles]`: 0 for a real key, and otherwise -infinity.
fn get_key_biases(gpu: &Gpu, sizes: AttentionSizes, padding: Option<&Padding>) -> Result<Tensor> {
    let (cache_key, mut cache) =
        ((sizes.batch_size, sizes.key_count, padding.cloned()), lock(&gpu.context.key_biases));
    if let Some((_, biases)) = cache.iter().find(|(key, _)| *key == cache_key) {
        return Ok(biases.clone());
    }
    let length = sizes.key_count.next_multiple_of(TILE_LENGTH);
    let is_real = |image, key| {
        key < sizes.key_count && !padding.is_some_and(|padding| padding.hides(image, key))
    };
    let values: Vec<_> = (0..sizes.batch_size * length)
        .map(|index| if is_real(index / length, index % length) { 0.0 } else { f32::NEG_INFINITY })
        .collect();
    let biases = gpu.upload(&values, (sizes.batch_size, length))?;
    cache.truncate(MAX_CACHED_BIASES - 1);
    cache.insert(0, (cache_key, biases.clone()));
    Ok(biases)
}

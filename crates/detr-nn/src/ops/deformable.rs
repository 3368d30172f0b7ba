//! Multi-scale deformable attention (Zhu et al. 2021).

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::flops::record_multiply_adds;
use super::reference::{create_constant, softmax};
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{D, DType, Error, Result, Tensor, bail};
use detr_kernels::descriptors::{DeformableSizes, Padding, TokenGrid};

/// The largest result of [`deformable_attention_weights`]: 4 GiB.
const MAX_WEIGHT_COUNT: usize = 1 << 30;

/// Where each query of a deformable attention samples the values, and with what weights. The queries
/// may span several axes, such as a feature map's height and width.
#[derive(Clone, Copy, Debug)]
pub struct SamplingPoints<'a> {
    /// The size and the padding of each level of the values.
    pub levels: &'a [Padding],
    /// The number of heads.
    pub head_count: usize,
    /// `[batch or 1, queries, 2 or 4]`: a point `(x, y)` or a box `(cx, cy, w, h)` for each query,
    /// normalised by the size of the unpadded image.
    pub references: &'a Tensor,
    /// `[batch, queries, heads * levels * points * 2]`: each sample's `(x, y)` offset from the
    /// reference. From a point, it counts tokens of the sample's level. From a box, an offset of
    /// `points` reaches the box's border.
    pub offsets: &'a Tensor,
    /// `[batch, queries, heads * levels * points]`: the weights, before a softmax over each head's samples.
    pub logits: &'a Tensor,
}

/// Returns, for each head of each query, the weighted sum of `values` at its sampling points:
/// `[batch, queries, heads * head_width]`.
///
/// `values` is `[batch, tokens, heads * head_width]`, with the levels' tokens concatenated. It is
/// interpolated bilinearly, and counts as zero in the padding and beyond the border.
#[doc(alias = "MSDeformAttn", alias = "grid_sample")]
pub fn deformable_attention(values: &Tensor, points: SamplingPoints) -> Result<Tensor> {
    let (SamplingPoints { offsets, logits, .. }, width) = (points, values.dim(D::Minus1)?);
    let (sizes, references) = infer_sizes(points, width)?;
    let inputs = [values, offsets, logits, &references];
    sizes.check_lengths(inputs.map(Tensor::elem_count)).map_err(Error::wrap)?;
    record_multiply_adds(sizes.count_multiply_adds());
    let shape = [&logits.dims()[..logits.rank() - 1], &[width]].concat();
    if can_use_cpu_kernel(values) {
        return cpu::deformable::deformable_attention(inputs, sizes, &shape);
    } else if let Some(gpu) = select_gpu(GpuOp::DeformableAttention, values)? {
        return gpu::attention::deformable_attention(&gpu, inputs, &sizes, &shape);
    }

    let (tokens, weights) = list_corners(&sizes, [offsets, logits, &references])?;
    // Each head of each image gathers from its own `[tokens, head_width]` block.
    let (batch_size, head_count) = (sizes.get_batch_size(), sizes.head_count);
    let values =
        to_full_precision(values)?.reshape((batch_size, (), head_count, sizes.head_width))?;
    let values = values.transpose(1, 2)?.reshape(((), sizes.head_width))?;
    let block_starts =
        (0..batch_size * head_count).map(|block| (block * sizes.count_tokens()) as u32);
    let block_starts = Tensor::from_iter(block_starts, values.device())?;
    let rows = tokens.broadcast_add(&block_starts.reshape((batch_size, head_count, 1, 1))?)?;
    let corners = values.index_select(&rows.flatten_all()?, 0)?;
    let corners = corners.reshape([weights.dims(), &[sizes.head_width]].concat())?;
    corners.broadcast_mul(&weights.unsqueeze(4)?)?.sum(3)?.transpose(1, 2)?.reshape(shape)
}

/// Returns the weight of each token in [`deformable_attention`]: `[batch, heads, queries, tokens]`.
/// A row sums to less than 1 if samples lie beyond the border.
pub fn deformable_attention_weights(points: SamplingPoints) -> Result<Tensor> {
    let (sizes, references) = infer_sizes(points, points.head_count)?;
    let (batch_size, token_count) = (sizes.get_batch_size(), sizes.count_tokens());
    let shape = [batch_size, sizes.head_count, sizes.query_count, token_count];
    let [offsets, logits, references] = [points.offsets, points.logits, &references];
    let value_count = batch_size * token_count * sizes.head_count;
    let lengths = [value_count, offsets.elem_count(), logits.elem_count(), references.elem_count()];
    sizes.check_lengths(lengths).map_err(Error::wrap)?;
    if shape.iter().product::<usize>() > MAX_WEIGHT_COUNT {
        bail!("the attention weights, {shape:?}, would exceed 4 GiB; lower the image size");
    }
    let (tokens, weights) = list_corners(&sizes, [offsets, logits, references])?;
    Tensor::zeros(&shape[..], weights.dtype(), weights.device())?.scatter_add(&tokens, &weights, 3)
}

/// Returns the sizes for values of `width` channels, and the references of every image.
fn infer_sizes(points: SamplingPoints, width: usize) -> Result<(DeformableSizes, Tensor)> {
    let SamplingPoints { levels, head_count, references, logits, .. } = points;
    let (&[batch_size, ref queries @ .., logit_count], 1..) =
        (logits.dims(), head_count * levels.len())
    else {
        bail!(
            "`logits` must be [batch, ..., {head_count} heads * {} levels * points], got {:?}",
            levels.len(),
            logits.shape()
        )
    };
    let (query_count, reference_width) = (queries.iter().product(), references.dim(D::Minus1)?);
    let sizes = DeformableSizes {
        levels: levels.into(),
        query_count,
        head_count,
        head_width: width / head_count,
        point_count: logit_count / head_count / levels.len(),
        reference_width,
    };
    let references = to_full_precision(references)?;
    Ok((sizes, references.broadcast_as((batch_size, query_count, reference_width))?.contiguous()?))
}

/// Returns the index of each of the four tokens around each sample, and the product of its
/// interpolation and attention weights. Both are `[batch, heads, queries, 4 * levels * points]`.
fn list_corners(
    sizes: &DeformableSizes,
    [offsets, logits, references]: [&Tensor; 3],
) -> Result<(Tensor, Tensor)> {
    let (batch_size, level_count) = (sizes.get_batch_size(), sizes.levels.len());
    let rows = [batch_size, sizes.query_count, sizes.head_count];
    // The tensors below broadcast to `[batch, queries, heads, levels, points]`.
    let shape = [&rows[..], &[level_count, sizes.point_count]].concat();
    let logits =
        to_full_precision(logits)?.reshape([&rows[..], &[sizes.count_samples()]].concat())?;
    let attention = softmax(&logits)?.reshape(&shape[..])?;
    let grids: Vec<_> = (0..batch_size).flat_map(|image| sizes.list_grids(image)).collect();
    let tabulate = |get_field: fn(&TokenGrid) -> usize| {
        let values = grids.iter().map(|grid| get_field(grid) as f32).collect();
        create_constant(values, &[batch_size, 1, 1, level_count, 1], &attention)
    };
    let get_reference =
        |index| references.narrow(2, index, 1)?.reshape((batch_size, sizes.query_count, 1, 1, 1));
    // Returns the index and the weight of the two neighbours on one axis.
    let interpolate = |axis: usize, length: Tensor| {
        let offsets = to_full_precision(offsets)?.reshape(((), 2))?.narrow(1, axis, 1)?;
        let mut offsets = offsets.reshape(&shape[..])?;
        if sizes.reference_width == 4 {
            let side = get_reference(2 + axis)?.broadcast_mul(&length)?;
            offsets = offsets.broadcast_mul(&(side * sizes.get_box_offset_scale())?)?;
        }
        let centre = (get_reference(axis)?.broadcast_mul(&length)? - 0.5)?;
        let coordinate = offsets.broadcast_add(&centre)?;
        let floor = coordinate.detach().floor()?;
        let fraction = (coordinate - &floor)?;
        let clip = |index: Tensor, weight: Tensor| -> Result<_> {
            let clamped = index.maximum(0.0)?.broadcast_minimum(&(&length - 1.0)?)?;
            let is_inside = clamped.eq(&index)?.to_dtype(weight.dtype())?;
            Ok((clamped, (weight * is_inside)?))
        };
        Result::Ok([clip(floor.clone(), (1.0 - &fraction)?)?, clip((floor + 1.0)?, fraction)?])
    };
    let columns = interpolate(0, tabulate(|grid| grid.size.width)?)?;
    let (starts, row_strides) = (tabulate(|grid| grid.start)?, tabulate(|grid| grid.row_stride)?);
    let (mut tokens, mut weights) = (Vec::new(), Vec::new());
    for (row, row_weight) in interpolate(1, tabulate(|grid| grid.size.height)?)? {
        for (column, column_weight) in &columns {
            let token = (row.broadcast_mul(&row_strides)?.broadcast_add(&starts)? + column)?;
            tokens.push(token.to_dtype(DType::U32)?);
            weights.push(((&attention * &row_weight)? * column_weight)?);
        }
    }
    let join = |corners: &[Tensor]| {
        Tensor::cat(corners, 4)?.flatten_from(3)?.transpose(1, 2)?.contiguous()
    };
    Ok((join(&tokens)?, join(&weights)?))
}

use super::{Gpu, get_common_dtype, prepare, record};
use crate::descriptors::AttentionOptions;
use candle_core::{Result, Tensor};
use detr_kernels::descriptors::{AttentionSizes, DeformableSizes};
use detr_kernels::gpu::ops::attention::{Options, attention, find_head_widths};
use detr_kernels::gpu::ops::cast::resize_rows;
use detr_kernels::gpu::ops::deformable;

/// Zero-pads the heads to a width that has a kernel. Returns `None` if they are wider than all.
pub fn try_attention(
    gpu: &Gpu,
    operands: [&Tensor; 3],
    sizes: AttentionSizes,
    options: AttentionOptions,
) -> Result<Option<Tensor>> {
    let Some([key_width, value_width]) = find_head_widths(sizes) else { return Ok(None) };
    let dtype = get_common_dtype(operands);
    let resize_heads = |x: &Tensor, width: usize, new_width: usize| {
        let x = prepare(gpu, x, dtype)?;
        if width == new_width {
            return Ok(x);
        }
        let shape = [&x.dims()[..x.rank() - 1], &[sizes.head_count * new_width]].concat();
        record(gpu, [Some(&x)], resize_rows(gpu, &x, x.elem_count() / width, (&shape, dtype))?)
    };
    let q = resize_heads(operands[0], sizes.key_width, key_width)?;
    let k = resize_heads(operands[1], sizes.key_width, key_width)?;
    let v = resize_heads(operands[2], sizes.value_width, value_width)?;
    let options = Options {
        padding: options.padding,
        attention_mask: options.attention_mask,
        dropout: options.dropout.map(|dropout| dropout.to_mask()),
        scale: (sizes.key_width as f64).sqrt().recip(),
    };
    let (inputs, padded_sizes) = ([&q, &k, &v], AttentionSizes { key_width, value_width, ..sizes });
    let y = record(gpu, inputs.map(Some), attention(gpu, inputs, padded_sizes, options)?)?;
    resize_heads(&y, value_width, sizes.value_width).map(Some)
}

/// `inputs` are the values, offsets, logits and references.
pub fn deformable_attention(
    gpu: &Gpu,
    inputs: [&Tensor; 4],
    sizes: &DeformableSizes,
    output_shape: &[usize],
) -> Result<Tensor> {
    let [values, offsets, logits, references] = inputs.map(|x| prepare(gpu, x, x.dtype()));
    let inputs = [&values?, &offsets?, &logits?, &references?];
    record(gpu, inputs.map(Some), deformable::attend(gpu, sizes, inputs, output_shape)?)
}

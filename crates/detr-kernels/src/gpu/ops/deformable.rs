//! Multi-scale deformable attention.

use crate::descriptors::{DeformableSizes, TokenGrid};
use crate::gpu::launch::WARP_SIZE;
use crate::gpu::{Gpu, GradientBuffer, Op};
use candle_core::{DType, Error, Result, Tensor};

/// The inputs are those of [the CPU kernel](crate::cpu::deformable::attend), and the references are
/// f32. The output, of `output_shape`, has the dtype of the values.
pub fn attend<'a>(
    gpu: &'a Gpu,
    sizes: &'a DeformableSizes,
    inputs @ [values, offsets, logits, references]: [&'a Tensor; 4],
    output_shape: &[usize],
) -> Result<Op<'a, 4>> {
    sizes.check_lengths(inputs.map(Tensor::elem_count)).map_err(Error::wrap)?;
    gpu.check_input("values", values)?;
    gpu.check_input("offsets", offsets)?;
    gpu.check_input("logits", logits)?;
    gpu.check_operand("references", references, references.elem_count(), DType::F32)?;
    let &DeformableSizes { query_count, head_count, head_width, point_count, .. } = sizes;
    let (batch_size, box_offset_scale) = (sizes.get_batch_size(), sizes.get_box_offset_scale());
    let counts = [
        [batch_size, query_count, sizes.count_tokens(), head_count],
        [head_width, sizes.levels.len(), point_count, sizes.reference_width],
    ];
    let thread_count = batch_size * query_count * head_count * WARP_SIZE;
    Ok(Op::new(gpu, (output_shape, values.dtype()), move |y| {
        gpu.check_operand("y", &y, sizes.get_output_shape().iter().product(), values.dtype())?;
        let grids = (0..batch_size).flat_map(|image| sizes.list_grids(image));
        let words = grids.flat_map(|TokenGrid { start, row_stride, size }| {
            [start, row_stride, size.width, size.height].map(|count| count as u64)
        });
        let grids = gpu.upload_words(&words.collect::<Vec<_>>())?;
        let inputs = inputs.map(Tensor::detach);
        let [values, offsets, logits, references] = inputs.clone();
        let launch = move |gpu: &Gpu, name, gradients: [Option<&Tensor>; 5]| {
            let scale = &box_offset_scale;
            gpu.launch(name, thread_count, &[&y, &inputs, &grids, &counts, scale, &gradients])
        };
        launch(gpu, "deformable_attention", [None; 5])?;
        Ok(move |gpu: &Gpu, dy: Tensor, buffers: [Option<GradientBuffer>; 4]| {
            let [value_buffer, offset_buffer, logit_buffer, reference_buffer] = &buffers;
            let d_values = gpu.get_accumulator(value_buffer, values.shape())?;
            let d_references = gpu.get_accumulator(reference_buffer, references.shape())?;
            let (d_offsets, d_logits) = (gpu.allocate_like(&offsets)?, gpu.allocate_like(&logits)?);
            let (dv, dr) = (d_values.as_ref(), d_references.as_ref());
            let gradients = [Some(&dy), Some(&d_offsets), Some(&d_logits), dv, dr];
            launch(gpu, "deformable_attention_backward", gradients)?;
            gpu.accumulate_gradient(offset_buffer, d_offsets)?;
            gpu.accumulate_gradient(logit_buffer, d_logits)
        })
    }))
}

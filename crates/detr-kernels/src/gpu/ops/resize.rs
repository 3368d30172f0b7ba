//! The mask head's resizes.

use crate::descriptors::Interpolation;
use crate::gpu::launch::{Parameter, VectorWidth};
use crate::gpu::{Gpu, GradientBuffer, Op};
use candle_core::{DType, Result, Tensor, bail};
use detr_core::Size;

/// Resizes each of `[queries, height, width, channels]` by nearest neighbours to the size of `shared`,
/// `[batch, height, width, channels]`, and adds the map of `shared` that `image_indices` selects.
pub fn add_upsampled<'a>(
    gpu: &'a Gpu,
    x: &'a Tensor,
    shared: &'a Tensor,
    image_indices: &[usize],
) -> Result<Op<'a, 2>> {
    let (dtype, (query_count, input_height, input_width, channel_count)) = (x.dtype(), x.dims4()?);
    let (batch_size, height, width, _) = shared.dims4()?;
    gpu.check_input("x", x)?;
    gpu.check_operand("shared", shared, batch_size * height * width * channel_count, dtype)?;
    if image_indices.len() != query_count || image_indices.iter().any(|&index| index >= batch_size)
    {
        bail!(
            "`image_indices` must have {query_count} indices below {batch_size}, got {image_indices:?}"
        );
    }
    let vector = VectorWidth::dividing(&[channel_count]);
    let counts = [
        query_count,
        batch_size,
        input_height,
        input_width,
        height,
        width,
        channel_count / vector.0,
    ];
    let image_indices: Vec<_> = image_indices.iter().map(|&index| index as u32).collect();
    let image_indices = gpu.upload(&image_indices, query_count)?;

    let shape = [query_count, height, width, channel_count];
    Ok(Op::new(gpu, (&shape, dtype), move |y| {
        let name = vector.select_kernel("add_upsampled");
        gpu.launch(&name, vector.count_vectors(&y), &[&y, x, shared, &image_indices, &counts])?;
        let shapes = [x, shared].map(|input| input.shape().clone());
        let thread_count = vector.count_vectors(x).max(vector.count_vectors(shared));
        Ok(move |gpu: &Gpu, dy: Tensor, buffers: [Option<GradientBuffer>; 2]| {
            let allocate =
                |index: usize| buffers[index].as_ref().map(|_| gpu.allocate(&shapes[index], dtype));
            let gradients = [allocate(0).transpose()?, allocate(1).transpose()?];
            let name = vector.select_kernel("add_upsampled_backward");
            gpu.launch(&name, thread_count, &[&dy, &gradients, &image_indices, &counts])?;
            buffers.iter().zip(gradients).try_for_each(|(buffer, gradient)| {
                gradient.map_or(Ok(()), |gradient| gpu.accumulate_gradient(buffer, gradient))
            })
        })
    }))
}

/// Resizes `[maps, height, width]` in f32 to `size`, with `align_corners=False`.
pub fn resize_bilinear<'a>(gpu: &'a Gpu, x: &'a Tensor, size: Size) -> Result<Op<'a, 1>> {
    let (map_count, height, width) = x.dims3()?;
    gpu.check_operand("x", x, x.elem_count(), DType::F32)?;
    let launch = move |gpu: &Gpu, output: &Tensor, input: &Tensor, is_transposed| {
        let rows = SparseMatrix::upload_interpolation(gpu, [height, size.height], is_transposed)?;
        let columns = SparseMatrix::upload_interpolation(gpu, [width, size.width], is_transposed)?;
        gpu.launch(
            "resize_separable",
            output.elem_count(),
            &[output, input, &rows, &columns, &map_count],
        )
    };
    Ok(Op::new(gpu, (&[map_count, size.height, size.width], DType::F32), move |y| {
        launch(gpu, &y, x, false)?;
        Ok(move |gpu: &Gpu, dy: Tensor, [x_gradient]: [_; 1]| {
            let dx = gpu.allocate((map_count, height, width), DType::F32)?;
            launch(gpu, &dx, &dy, true)?;
            gpu.accumulate_gradient(&x_gradient, dx)
        })
    }))
}

/// `SeparableResize::SparseMatrix` in `resize.cuh`.
struct SparseMatrix {
    /// The offsets, the indices and the weights.
    arrays: [Tensor; 3],
    shape: [usize; 2],
}

impl SparseMatrix {
    /// The matrix of a bilinear resize along one axis, or its transpose.
    fn upload_interpolation(
        gpu: &Gpu,
        [from, to]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Self> {
        let orient =
            |[row, column]: [usize; 2]| if is_transposed { [column, row] } else { [row, column] };
        let (shape, mut entries) = (orient([to, from]), Vec::new());
        for (output, Interpolation { low, high, high_weight: share }) in
            Interpolation::for_resize(from, to).into_iter().enumerate()
        {
            entries.extend([(orient([output, low]), 1.0 - share), (orient([output, high]), share)]);
        }
        entries.sort_by_key(|&([row, _], _)| row);
        let offsets: Vec<_> = (0..=shape[0])
            .map(|end| entries.partition_point(|&([row, _], _)| row < end) as u32)
            .collect();
        let (indices, weights): (Vec<_>, Vec<_>) =
            entries.iter().map(|&([_, column], weight)| (column as u32, weight)).unzip();
        let arrays = [
            gpu.upload(&offsets, offsets.len())?,
            gpu.upload(&indices, indices.len())?,
            gpu.upload(&weights, weights.len())?,
        ];
        Ok(Self { arrays, shape })
    }
}

impl Parameter for SparseMatrix {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        gpu.encode_parameters(&[&self.arrays, &self.shape], words)
    }
}

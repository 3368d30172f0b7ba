//! Addition, activations, and gradients that were computed on the host.

use crate::descriptors::Activation;
use crate::gpu::conversion::Conversion;
use crate::gpu::launch::{NULL, VectorWidth};
use crate::gpu::{ALIGNMENT, Epilogue, Gpu, GradientBuffer, Op};
use candle_core::{DType, Result, Shape, Tensor, bail};

/// `x + y` in the dtype of `x`, where `y` repeats along `x`, as a bias does.
pub fn add<'a>(gpu: &'a Gpu, x: &'a Tensor, y: &'a Tensor) -> Result<Op<'a, 2>> {
    gpu.check_input("x", x)?;
    gpu.check_input("y", y)?;
    if !x.elem_count().is_multiple_of(y.elem_count()) {
        bail!("`y` {:?} must repeat a whole number of times in `x` {:?}", y.shape(), x.shape());
    }
    Ok(Op::new(gpu, (x.dims(), x.dtype()), move |sum| {
        gpu.run_epilogue(&sum, x, Some(y), Epilogue::default())?;
        let y_shape = y.shape().clone();
        Ok(move |gpu: &Gpu, gradient: Tensor, [x_gradient, y_gradient]: [_; 2]| {
            let y_gradient = gpu.get_accumulator(&y_gradient, y_shape)?;
            let gradient = gpu.run_epilogue_backward(gradient, None, None, y_gradient.as_ref())?;
            gpu.accumulate_gradient(&x_gradient, gradient)
        })
    }))
}

/// The sigmoid of an f32 tensor.
pub fn sigmoid<'a>(gpu: &'a Gpu, x: &'a Tensor) -> Result<Op<'a, 1>> {
    let length = x.elem_count();
    gpu.check_operand("x", x, length, DType::F32)?;
    Ok(Op::new(gpu, (x.dims(), DType::F32), move |y| {
        gpu.launch("sigmoid", length, &[&y, x, &NULL, &length])?;
        Ok(move |gpu: &Gpu, dy: Tensor, [x_gradient]: [_; 1]| {
            let dx = gpu.allocate_like(&y)?;
            gpu.launch("sigmoid", length, &[&dx, &y, &dy, &length])?;
            gpu.accumulate_gradient(&x_gradient, dx)
        })
    }))
}

/// `activation(x)`, in the dtype of `x`.
pub fn activate<'a>(gpu: &'a Gpu, x: &'a Tensor, activation: Activation) -> Result<Op<'a, 1>> {
    gpu.check_input("x", x)?;
    Ok(Op::new(gpu, (x.dims(), x.dtype()), move |y| {
        let (x, width) = (x.detach(), VectorWidth::dividing(&[x.elem_count()]));
        let counts = [width.count_vectors(&x), usize::from(activation == Activation::Gelu)];
        let launch = move |gpu: &Gpu, output: &Tensor, dy: Option<&Tensor>| {
            gpu.launch(&width.select_kernel("activation"), counts[0], &[output, &x, &dy, &counts])
        };
        launch(gpu, &y, None)?;
        Ok(move |gpu: &Gpu, dy: Tensor, [x_gradient]: [_; 1]| {
            let dx = gpu.allocate_like(&dy)?;
            launch(gpu, &dx, Some(&dy))?;
            gpu.accumulate_gradient(&x_gradient, dx)
        })
    }))
}

/// Gradients that were computed on the host, in one buffer that one launch can scale.
pub struct UploadedGradients {
    values: Tensor,
    /// The offset and the shape of each gradient.
    views: Vec<(usize, Shape)>,
}

impl UploadedGradients {
    /// Queues the upload of `gradients`, each with its shape.
    pub fn upload(gpu: &Gpu, gradients: &[(&Shape, &[f32])]) -> Result<Self> {
        const PADDING: [u8; ALIGNMENT as usize] = [0; _];
        let (mut parts, mut views, mut length) = (Vec::new(), Vec::new(), 0);
        for &(shape, gradient) in gradients {
            let bytes: &[u8] = bytemuck::cast_slice(gradient);
            let padded_bytes = bytes.len().next_multiple_of(PADDING.len());
            parts.extend([bytes, &PADDING[..padded_bytes - bytes.len()]]);
            views.push((length, shape.clone()));
            length += padded_bytes / size_of::<f32>();
        }
        let values = gpu.allocate(length, DType::F32)?;
        gpu.upload_into(&values, &parts).map(|()| Self { values, views })
    }

    /// Multiplies each gradient by the f32 scalar `factor`, and adds it to its buffer.
    pub fn accumulate(
        self,
        gpu: &Gpu,
        factor: &Tensor,
        buffers: impl IntoIterator<Item = Option<GradientBuffer>>,
    ) -> Result<()> {
        let (Self { values, views }, factor) =
            (self, gpu.convert_gradient(factor, &().into(), DType::F32)?);
        gpu.check_input("gradients", &values)?;
        Conversion::new(&values, &values, 1).with_row_scales(Some(&factor)).run(gpu)?;
        buffers.into_iter().zip(views).try_for_each(|(buffer, (offset, shape))| {
            let gradient = values.narrow(0, offset, shape.elem_count())?.reshape(shape)?;
            gpu.accumulate_gradient(&buffer, gradient)
        })
    }
}

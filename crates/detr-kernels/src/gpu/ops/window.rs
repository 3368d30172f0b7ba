//! Sliding windows: im2col, col2im and max pooling.

use crate::descriptors::Window;
use crate::gpu::launch::{NULL, VectorWidth};
use crate::gpu::{Gpu, Op};
use candle_core::{Error, Result, Tensor, bail};
use detr_core::Size;

/// A window over an input of `[batch, height, width, channels]`.
#[derive(Clone, Copy)]
pub(super) struct SlidingWindow {
    pub window: Window,
    pub input_shape: [usize; 4],
}

impl SlidingWindow {
    pub fn new(x: &Tensor, window: Window) -> Result<Self> {
        window.validate().map_err(Error::wrap)?;
        Ok(Self { window, input_shape: x.dims4()?.into() })
    }

    pub fn get_output_shape(self) -> [usize; 4] {
        let [batch_size, height, width, channel_count] = self.input_shape;
        let output = self.window.get_output_size(Size { width, height });
        [batch_size, output.height, output.width, channel_count]
    }

    fn get_vector_width(self) -> VectorWidth {
        VectorWidth::dividing(&self.input_shape[3..])
    }

    /// The fields of `Window` in `convolution.cuh`.
    fn get_fields(self) -> [usize; 9] {
        let ([batch, height, width, channels], [_, rows, columns, _]) =
            (self.input_shape, self.get_output_shape());
        let Window { kernel_size: size, stride, dilation } = self.window;
        [batch, height, width, channels, rows, columns, size, stride, dilation]
    }

    /// The values in one window, rounded up to a multiple of 8 for the tensor cores.
    pub fn get_patch_length(self) -> usize {
        (self.window.kernel_size.pow(2) * self.input_shape[3]).next_multiple_of(8)
    }

    /// Returns `[output pixels, patch length]`.
    pub fn run_im2col(self, gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
        let (pixel_count, length) =
            (self.get_output_shape()[..3].iter().product::<usize>(), self.get_patch_length());
        let patches = gpu.allocate((pixel_count, length), x.dtype())?;
        let name = self.get_vector_width().select_kernel("im2col");
        let vector_count = patches.elem_count() / 8;
        gpu.launch(&name, vector_count, &[&patches, x, &NULL, &self.get_fields(), &(length / 8)])?;
        Ok(patches)
    }

    /// The transpose of [`SlidingWindow::run_im2col`], plus `addend`.
    pub fn run_col2im(
        self,
        gpu: &Gpu,
        patches: &Tensor,
        addend: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (x, width) =
            (gpu.allocate(&self.input_shape, patches.dtype())?, self.get_vector_width());
        gpu.launch(
            &width.select_kernel("col2im"),
            width.count_vectors(&x),
            &[patches, &x, &addend, &self.get_fields(), &(self.get_patch_length() / 8)],
        )?;
        Ok(x)
    }
}

/// Max pooling of `[batch, height, width, channels]` over a 3x3 `window`.
pub fn max_pool<'a>(gpu: &'a Gpu, x: &Tensor, window: Window) -> Result<Op<'a, 1>> {
    gpu.check_input("x", x)?;
    if window.kernel_size != 3 {
        bail!("the kernel size of max pooling must be 3, got {window:?}");
    }
    let window = SlidingWindow::new(x, window)?;
    let (input, width) = (x.detach(), window.get_vector_width());
    let launch = move |gpu: &Gpu, name, output: &Tensor, dy: Option<&Tensor>| {
        let (name, vector_count) = (width.select_kernel(name), width.count_vectors(output));
        gpu.launch(&name, vector_count, &[output, &input, &dy, &window.get_fields()])
    };
    Ok(Op::new(gpu, (&window.get_output_shape(), x.dtype()), move |y| {
        launch(gpu, "max_pool", &y, None)?;
        Ok(move |gpu: &Gpu, dy: Tensor, [x_gradient]: [_; 1]| {
            let dx = gpu.allocate(&window.input_shape, dy.dtype())?;
            launch(gpu, "max_pool_backward", &dx, Some(&dy))?;
            gpu.accumulate_gradient(&x_gradient, dx)
        })
    }))
}

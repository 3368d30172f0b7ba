use super::{Gpu, get_common_dtype, prepare, record};
use candle_core::{DType, Result, Tensor};
use detr_core::Size;
use detr_kernels::descriptors::Window;
use detr_kernels::gpu::ops::{resize, window};

pub fn max_pool(gpu: &Gpu, x: &Tensor, window: Window) -> Result<Tensor> {
    let x = prepare(gpu, x, x.dtype())?;
    record(gpu, [Some(&x)], window::max_pool(gpu, &x, window)?)
}

pub fn add_upsampled(
    gpu: &Gpu,
    x: &Tensor,
    features: &Tensor,
    image_indices: &[usize],
) -> Result<Tensor> {
    let dtype = get_common_dtype([x, features]);
    let (x, features) = (prepare(gpu, x, dtype)?, prepare(gpu, features, dtype)?);
    let op = resize::add_upsampled(gpu, &x, &features, image_indices)?;
    record(gpu, [Some(&x), Some(&features)], op)
}

/// The output is f32.
pub fn resize_bilinear(gpu: &Gpu, x: &Tensor, size: Size) -> Result<Tensor> {
    let x = prepare(gpu, x, DType::F32)?;
    record(gpu, [Some(&x)], resize::resize_bilinear(gpu, &x, size)?)
}

use crate::graph::{accumulate_gradient, record};
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_core::Size;
use detr_kernels::cpu::resize::{BilinearResize, UpsampleAdd};

pub fn add_upsampled(x: &Tensor, features: &Tensor, image_indices: &[usize]) -> Result<Tensor> {
    let (x, features) = (x.contiguous()?, features.contiguous()?);
    let (query_count, height, width, _) = x.dims4()?;
    let kernel = UpsampleAdd::new(Size { width, height }, features.dims4()?.into(), image_indices)
        .map_err(Error::wrap)?;
    let y = kernel.forward(&read_values(&x)?, &read_values(&features)?).map_err(Error::wrap)?;
    let output_shape = [&[query_count], &features.dims()[1..]].concat();
    record([Some(&x), Some(&features)], y, &output_shape, |_| {
        move |dy: Vec<f32>, [x_slot, features_slot]| {
            let [dx, d_features] = kernel.backward(&dy).map_err(Error::wrap)?;
            accumulate_gradient(&x_slot, dx);
            accumulate_gradient(&features_slot, d_features);
            Ok(())
        }
    })
}

pub fn resize_bilinear(x: &Tensor, size: Size) -> Result<Tensor> {
    let (x, (map_count, height, width)) = (x.contiguous()?, x.dims3()?);
    let kernel = BilinearResize::new(Size { width, height }, size).map_err(Error::wrap)?;
    let y = kernel.forward(&read_values(&x)?).map_err(Error::wrap)?;
    record([Some(&x)], y, &[map_count, size.height, size.width], |_| {
        move |dy: Vec<f32>, [x_slot]| {
            accumulate_gradient(&x_slot, kernel.backward(&dy).map_err(Error::wrap)?);
            Ok(())
        }
    })
}

use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_core::Size;
use detr_kernels::cpu::pool as kernels;
use detr_kernels::descriptors::Window;

/// Pools `[batch, height, width, channels]`, without a gradient.
pub fn max_pool(x: &Tensor, window: Window) -> Result<Tensor> {
    let x = x.contiguous()?;
    let shape @ [batch_size, height, width, channel_count] = x.dims4()?.into();
    let y = kernels::max_pool(&read_values(&x)?, shape, window).map_err(Error::wrap)?;
    let Size { width, height } = window.get_output_size(Size { width, height });
    Tensor::from_vec(y, (batch_size, height, width, channel_count), x.device())
}

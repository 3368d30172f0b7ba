use super::dispatch::can_use_cpu_kernel;
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::layout::permute_to_channels_last;

/// Permutes PyTorch's `[batch, channels, height, width]` to a contiguous
/// `[batch, height, width, channels]`.
pub fn to_channels_last(x: &Tensor) -> Result<Tensor> {
    let input_shape @ [batch_size, channel_count, height, width] = x.dims4()?.into();
    let output_shape = (batch_size, height, width, channel_count);
    if height * width == 1 {
        return x.reshape(output_shape);
    } else if can_use_cpu_kernel(x) && !x.track_op() && x.is_contiguous() {
        let y = permute_to_channels_last(&read_values(x)?, input_shape).map_err(Error::wrap)?;
        return Tensor::from_vec(y, output_shape, x.device());
    }
    x.permute((0, 2, 3, 1))?.contiguous()
}

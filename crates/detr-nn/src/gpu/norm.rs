use super::{Gpu, prepare, record};
use candle_core::{DType, Result, Tensor};
use detr_kernels::gpu::ops::norm;

pub fn layer_norm(gpu: &Gpu, inputs: [&Tensor; 3], epsilon: f64) -> Result<Tensor> {
    let inputs = prepare_inputs(gpu, inputs)?;
    record(gpu, inputs.each_ref().map(Some), norm::layer_norm(gpu, inputs.each_ref(), epsilon)?)
}

pub fn group_norm(
    gpu: &Gpu,
    inputs: [&Tensor; 3],
    group_count: usize,
    has_relu: bool,
) -> Result<Tensor> {
    let inputs = prepare_inputs(gpu, inputs)?;
    let op = norm::group_norm(gpu, inputs.each_ref(), group_count, has_relu)?;
    record(gpu, inputs.each_ref().map(Some), op)
}

fn prepare_inputs(gpu: &Gpu, [x, weight, bias]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
    Ok([
        prepare(gpu, x, x.dtype())?,
        prepare(gpu, weight, DType::F32)?,
        prepare(gpu, bias, DType::F32)?,
    ])
}

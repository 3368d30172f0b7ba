use super::{Gpu, get_common_dtype, prepare, record};
use crate::descriptors::LinearOp;
use candle_core::{DType, Result, Tensor};
use detr_kernels::gpu::Epilogue;
use detr_kernels::gpu::ops::linear::{Operands, linear};

pub fn run_layer(gpu: &Gpu, op: LinearOp) -> Result<Tensor> {
    let prepare_optional =
        |x: Option<&Tensor>, dtype| x.map(|x| prepare(gpu, x, dtype)).transpose();
    let dtype = get_common_dtype([op.x].into_iter().chain(op.epilogue.skip));
    let (x, skip) = (prepare(gpu, op.x, dtype)?, prepare_optional(op.epilogue.skip, dtype)?);
    let (weight, bias) =
        (prepare(gpu, op.weight, DType::F32)?, prepare_optional(op.bias, DType::F32)?);
    let scale = prepare_optional(op.scale.map(Tensor::detach).as_ref(), DType::F32)?;
    // A temporary copy of a parameter would not follow the optimiser's steps.
    let is_original =
        weight.id() == op.weight.id() && bias.as_ref().map(Tensor::id) == op.bias.map(Tensor::id);
    let dropout = op.epilogue.dropout.map(|dropout| dropout.to_mask());
    let operands = Operands {
        x: &x,
        weight: &weight,
        window: op.window,
        scale: scale.as_ref(),
        bias: bias.as_ref(),
        epilogue: Epilogue { dropout, skip: skip.as_ref(), relu: op.epilogue.relu },
        cache: op.cache.filter(|_| is_original).map(|cache| &*cache.gpu),
    };
    record(gpu, [Some(&x), Some(&weight), bias.as_ref(), skip.as_ref()], linear(gpu, operands)?)
}

use super::{Gpu, get_common_dtype, prepare, record};
use crate::graph::{Slot, record_node};
use candle_core::{DType, Result, Tensor};
use detr_kernels::descriptors::{Activation, MaskLoss};
use detr_kernels::gpu::ops::elementwise::{self, UploadedGradients};
use detr_kernels::gpu::ops::mask_loss::mask_loss;

/// `y` repeats along `x`, as a bias does.
pub fn add(gpu: &Gpu, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (x, y) = (prepare(gpu, x, get_common_dtype([x, y]))?, prepare(gpu, y, y.dtype())?);
    record(gpu, [Some(&x), Some(&y)], elementwise::add(gpu, &x, &y)?)
}

/// The output is f32.
pub fn sigmoid(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    let x = prepare(gpu, x, DType::F32)?;
    record(gpu, [Some(&x)], elementwise::sigmoid(gpu, &x)?)
}

pub fn activate(gpu: &Gpu, x: &Tensor, activation: Activation) -> Result<Tensor> {
    let x = prepare(gpu, x, x.dtype())?;
    record(gpu, [Some(&x)], elementwise::activate(gpu, &x, activation)?)
}

/// Returns the f32 loss of each entry of the first axis.
pub fn compute_mask_loss(
    gpu: &Gpu,
    loss: MaskLoss,
    logits: &Tensor,
    targets: &Tensor,
) -> Result<Tensor> {
    let logits = prepare(gpu, logits, DType::F32)?;
    let targets = prepare(gpu, &targets.detach(), DType::F32)?;
    record(gpu, [Some(&logits)], mask_loss(gpu, loss, &logits, &targets)?)
}

/// Returns the scalar `value`, whose derivatives by each input are paired with it in `inputs`.
pub fn attach_gradients(gpu: &Gpu, value: f32, inputs: &[(&Tensor, Vec<f32>)]) -> Result<Tensor> {
    let gradients: Vec<_> =
        inputs.iter().map(|(input, values)| (input.shape(), &values[..])).collect();
    let gradients = UploadedGradients::upload(gpu, &gradients)?;
    let inputs: Vec<_> = inputs.iter().map(|&(input, _)| Some(input)).collect();
    let (storage, gpu) = (gpu.allocate_storage(&().into(), DType::F32)?, gpu.clone());
    let output = record_node(&inputs, storage, &[], |_| {
        let gpu = gpu.clone();
        Ok(move |output_slot: Slot, slots: Vec<Option<Slot>>| {
            let dy = output_slot.take_tensor(&().into(), gpu.get_device())?;
            gradients.accumulate(
                &gpu,
                &dy,
                slots.into_iter().map(|slot| slot.map(Slot::into_buffer)),
            )
        })
    })?;
    gpu.upload_into(&output, &[bytemuck::bytes_of(&value)]).map(|()| output)
}

use super::dispatch::{can_use_cpu_kernel, select_gpu};
use super::dtype::to_full_precision;
use super::reference::create_constant;
use crate::cpu;
use crate::gpu::{self, GpuOp};
use candle_core::{Result, Tensor, bail};

/// Returns a scalar with this `value` and these gradients, which were computed outside the graph.
///
/// Each of `inputs` is a tensor, and the derivative of `value` by each of its elements.
pub fn attach_gradients(value: f32, inputs: Vec<(&Tensor, Vec<f32>)>) -> Result<Tensor> {
    let Some(&(first, _)) = inputs.first() else { bail!("`inputs` must not be empty") };
    for (input, gradient) in &inputs {
        if input.elem_count() != gradient.len() {
            bail!(
                "an input of shape {:?} has a gradient of length {}",
                input.shape(),
                gradient.len()
            );
        }
    }
    if let Some(gpu) = select_gpu(GpuOp::AttachGradients, first)? {
        return gpu::elementwise::attach_gradients(&gpu, value, &inputs);
    } else if inputs.iter().all(|(input, _)| can_use_cpu_kernel(input)) {
        return cpu::attach::attach_gradients(value, inputs);
    }

    let mut total = create_constant(vec![value], &[], &to_full_precision(first)?)?;
    for (input, gradient) in inputs {
        let input = to_full_precision(input)?;
        let zero_with_gradient =
            ((&input - input.detach())? * create_constant(gradient, input.dims(), &input)?)?;
        total = (total + zero_with_gradient.sum_all()?)?;
    }
    Ok(total)
}

//! The GPU implementation of each op: it casts and aligns the operands for [`detr_kernels::gpu`], and
//! records the backward kernel in the graph.
//!
//! An op's output and gradients are bf16 if an activation among its inputs is, and otherwise f32.

pub mod attention;
pub mod elementwise;
pub mod linear;
pub mod norm;
pub mod optimizer;
pub mod resize;

pub use detr_kernels::gpu::ops::input;
pub use detr_kernels::gpu::{Gpu, GpuOp};

use crate::graph::{self, Slot};
use candle_core::{DType, Result, Tensor};
use detr_kernels::gpu::{Op, ops};

/// Runs `op`, and records it as a function of `inputs`.
fn record<const N: usize>(gpu: &Gpu, inputs: [Option<&Tensor>; N], op: Op<N>) -> Result<Tensor> {
    let (storage, shape) = op.allocate_output()?;
    if !graph::is_tracked(&inputs) {
        let y = Tensor::from((storage, shape));
        return op.run_forward(y.clone()).map(|_| y);
    }
    graph::record_node(&inputs, storage, shape.dims(), |y| {
        let (shape, device) = (shape.clone(), gpu.get_device().clone());
        let backward = op.run_forward(y)?;
        Ok(move |output_slot: Slot, mut slots: Vec<Option<Slot>>| {
            let buffers = std::array::from_fn(|index| slots[index].take().map(Slot::into_buffer));
            backward.run(&output_slot.take_tensor(&shape, &device)?, buffers)
        })
    })
}

/// Returns `x` as the kernels need it: contiguous, aligned, and of `dtype`. The result stays in the graph.
pub fn prepare(gpu: &Gpu, x: &Tensor, dtype: DType) -> Result<Tensor> {
    let x = if gpu.is_aligned(x)? { x.clone() } else { x.force_contiguous()? };
    if x.dtype() == dtype {
        return Ok(x);
    }
    record(gpu, [Some(&x)], ops::cast::resize_rows(gpu, &x, 1, (x.dims(), dtype))?)
}

/// Returns the dtype of an op with these activations as inputs.
fn get_common_dtype<'a>(activations: impl IntoIterator<Item = &'a Tensor>) -> DType {
    let has_bf16 = activations.into_iter().any(|tensor| tensor.dtype() == DType::BF16);
    if has_bf16 { DType::BF16 } else { DType::F32 }
}

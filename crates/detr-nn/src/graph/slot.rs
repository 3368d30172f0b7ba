//! Where the gradient of one tensor accumulates.

use candle_core::{DType, Device, Result, Shape, Tensor};
use detr_kernels::cpu::CHUNK_LENGTH;
use detr_kernels::cpu::buffer::{add_assign, allocate_zeros};
use detr_kernels::gpu::GradientBuffer;
use detr_kernels::runtime::lock;
use rayon::prelude::*;
use std::sync::{Arc, Mutex};

/// The sum of the gradients that one tensor has received so far. Clones share it.
#[derive(Clone, Default)]
pub struct Slot {
    /// CPU kernels own their gradients, and change them in place.
    values: Arc<Mutex<Option<Vec<f32>>>>,
    /// GPU kernels share theirs as tensors.
    buffer: GradientBuffer,
}

impl Slot {
    /// Removes the partial sum, for a CPU kernel to add to and return.
    pub fn take_values(&self) -> Option<Vec<f32>> {
        lock(&self.values).take()
    }

    /// The same, with `length` zeros if there is none.
    pub fn take_or_zeros(&self, length: usize) -> Vec<f32> {
        self.take_values().unwrap_or_else(|| allocate_zeros(length))
    }

    pub fn add_values(&self, gradient: Vec<f32>) {
        let sum = match self.take_values() {
            Some(mut sum) => {
                let chunks =
                    sum.par_chunks_mut(CHUNK_LENGTH).zip(gradient.par_chunks(CHUNK_LENGTH));
                chunks.for_each(|(sum, gradient)| add_assign(sum, gradient));
                sum
            }
            None => gradient,
        };
        *lock(&self.values) = Some(sum);
    }

    /// Adds a contiguous `gradient` with candle's own ops.
    pub fn add_tensor(&self, gradient: Tensor) -> Result<()> {
        let sum = match self.buffer.take_sum() {
            Some(sum) => (sum.to_dtype(gradient.dtype())? + gradient)?,
            None => gradient,
        };
        self.buffer.set_sum(sum);
        Ok(())
    }

    /// Returns the part that GPU kernels add to.
    pub fn into_buffer(self) -> GradientBuffer {
        self.buffer
    }

    /// Removes the gradient, which is f32 or bf16. It is zero if no op has contributed.
    pub fn take_tensor(&self, shape: &Shape, device: &Device) -> Result<Tensor> {
        if let Some(values) = self.take_values() {
            self.add_tensor(Tensor::from_vec(values, shape, device)?)?;
        }
        self.buffer.take_sum().map_or_else(|| Tensor::zeros(shape, DType::F32, device), Ok)
    }

    /// Removes the gradient, with the shape and dtype of `input`.
    pub fn take_gradient_of(&self, input: &Tensor) -> Result<Tensor> {
        self.take_tensor(input.shape(), input.device())?.to_dtype(input.dtype())
    }
}

/// Adds `gradient` to an input's slot, if that input is tracked.
pub fn accumulate_gradient(slot: &Option<Slot>, gradient: Vec<f32>) {
    if let Some(slot) = slot {
        slot.add_values(gradient);
    }
}

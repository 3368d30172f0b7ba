//! How a backward pass adds to the gradients of its inputs.

use super::Gpu;
use super::conversion::Conversion;
use super::epilogue::Epilogue;
use crate::runtime::lock;
use candle_core::{DType, Result, Shape, Tensor};
use std::sync::{Arc, Mutex};

/// The sum of the gradients that one tensor has received so far. Clones share it.
#[derive(Clone, Default)]
pub struct GradientBuffer(Arc<Mutex<Option<PartialSum>>>);

struct PartialSum {
    tensor: Tensor,
    /// Whether `tensor` is f32 and has no other user, so that a kernel may add to it in place.
    is_exclusive: bool,
}

impl GradientBuffer {
    /// Removes the sum, which is f32 or bf16.
    pub fn take_sum(&self) -> Option<Tensor> {
        lock(&self.0).take().map(|sum| sum.tensor)
    }

    /// Replaces the sum. `tensor` may have other users, and is never changed.
    pub fn set_sum(&self, tensor: Tensor) {
        *lock(&self.0) = Some(PartialSum { tensor, is_exclusive: false });
    }
}

impl Gpu {
    /// Returns `gradient` as an aligned tensor of `shape` and `dtype`.
    pub(super) fn convert_gradient(
        &self,
        gradient: &Tensor,
        shape: &Shape,
        dtype: DType,
    ) -> Result<Tensor> {
        let gradient = if self.is_aligned(gradient)? {
            gradient.clone()
        } else {
            gradient.force_contiguous()?
        };
        self.check_operand("gradient", &gradient, shape.elem_count(), gradient.dtype())?;
        if gradient.dtype() == dtype {
            return Ok(gradient);
        }
        let converted = self.allocate(shape, dtype)?;
        Conversion::new(&converted, &gradient, 1).run(self).map(|()| converted)
    }

    /// Adds `gradient` to `buffer`, if there is one.
    pub(super) fn accumulate_gradient(
        &self,
        buffer: &Option<GradientBuffer>,
        gradient: Tensor,
    ) -> Result<()> {
        self.update_gradient(buffer, (gradient.shape(), gradient.dtype()), |partial_sum| {
            self.add_partial_sum(gradient.clone(), partial_sum)
        })
    }

    /// Replaces a gradient with the result of `compute_sum`, which receives the partial sum so far
    /// in `dtype`, and can often add it within its own kernel.
    pub(super) fn update_gradient(
        &self,
        buffer: &Option<GradientBuffer>,
        (shape, dtype): (&Shape, DType),
        compute_sum: impl FnOnce(Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<()> {
        let Some(buffer) = buffer else { return Ok(()) };
        let partial_sum = buffer.take_sum().map(|sum| self.convert_gradient(&sum, shape, dtype));
        compute_sum(partial_sum.transpose()?.as_ref()).map(|sum| buffer.set_sum(sum))
    }

    /// Adds out of place, since other buffers may share either tensor.
    pub(super) fn add_partial_sum(
        &self,
        gradient: Tensor,
        partial_sum: Option<&Tensor>,
    ) -> Result<Tensor> {
        if partial_sum.is_none() {
            return Ok(gradient);
        }
        let sum = self.allocate_like(&gradient)?;
        let epilogue = Epilogue { skip: partial_sum, ..Epilogue::default() };
        self.run_epilogue(&sum, &gradient, None, epilogue).map(|()| sum)
    }

    /// Returns the gradient as an f32 tensor that a kernel adds to atomically.
    pub(super) fn get_accumulator(
        &self,
        buffer: &Option<GradientBuffer>,
        shape: impl Into<Shape>,
    ) -> Result<Option<Tensor>> {
        let Some(buffer) = buffer else { return Ok(None) };
        let (shape, mut sum) = (shape.into(), lock(&buffer.0));
        let tensor = match sum.take() {
            None => self.allocate_zeros(shape)?,
            Some(PartialSum { tensor, is_exclusive }) => {
                let tensor = self.convert_gradient(&tensor, &shape, DType::F32)?;
                if is_exclusive {
                    tensor
                } else {
                    let copy = self.allocate(shape, DType::F32)?;
                    Conversion::new(&copy, &tensor, 1).run(self).map(|()| copy)?
                }
            }
        };
        *sum = Some(PartialSum { tensor: tensor.clone(), is_exclusive: true });
        Ok(Some(tensor))
    }
}

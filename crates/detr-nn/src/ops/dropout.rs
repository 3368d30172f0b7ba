use super::reference::create_constant;
use crate::descriptors::Dropout;
use candle_core::{Result, Tensor};
use detr_kernels::cpu::dropout::generate_factors;

impl Dropout {
    /// Returns `x`, of any shape, with dropout applied.
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        x * create_constant(generate_factors(self.to_mask(), x.elem_count()), x.dims(), x)?
    }
}

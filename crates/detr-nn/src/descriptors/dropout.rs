use detr_core::Seed;
use detr_kernels::descriptors::DropoutMask;

/// One application of dropout. Its mask is a hash of the seed and each element's index, so it is
/// never stored, and is the same in every implementation of an op.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// The probability that an element is zeroed, below 1. The others are scaled by
    /// `1 / (1 - rate)`.
    pub rate: f32,
    /// Selects the mask.
    pub seed: Seed,
}

impl Dropout {
    /// Returns the form that the kernels take.
    pub(crate) fn to_mask(self) -> DropoutMask {
        DropoutMask::new(self.rate, self.seed)
    }
}

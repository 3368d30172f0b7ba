use detr_core::Seed;

/// A dropout mask that is never stored. A kernel hashes `seed` with an element's index, so the mask
/// is the same in both passes and on every device.
#[derive(Clone, Copy, Debug)]
pub struct DropoutMask {
    /// Selects the mask.
    pub seed: Seed,
    /// An element is zeroed if its hash is below this.
    pub threshold: u32,
    /// The factor of every other element.
    pub scale: f32,
}

impl DropoutMask {
    /// Returns a mask that zeroes elements with `probability`, below 1, and preserves their mean.
    pub fn new(probability: f32, seed: Seed) -> Self {
        let threshold = (f64::from(probability) * 2f64.powi(32)) as u32;
        Self { seed, threshold, scale: 1.0 / (1.0 - probability) }
    }
}

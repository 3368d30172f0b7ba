//! Deterministic, splittable random seeds.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// The seed of a stream of random numbers, from which further seeds are derived, as with JAX's keys.
///
/// There is no shared generator. Each use derives its seed from the run's seed, a name, the step and
/// the sample, so results depend on neither the thread count nor the order of execution.
///
/// ```
/// use detr_core::Seed;
///
/// let dropout = Seed(42).named("dropout");
/// assert_eq!(dropout.fold_in(7), Seed(42).named("dropout").fold_in(7));
/// assert_ne!(dropout.fold_in(7), dropout.fold_in(8));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seed(pub u64);

impl Seed {
    /// Derives the seed of the step, sample or draw with this `index`.
    pub fn fold_in(self, index: u64) -> Self {
        Self(mix_bits(mix_bits(self.0) ^ index))
    }

    /// Derives the seed of the stream called `name`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |seed, byte| seed.fold_in(byte.into()))
    }

    /// Derives a seed from `bytes`. It is the same on every platform and in every release,
    /// so it also serves as a stored, non-cryptographic digest.
    pub fn hash_bytes(self, bytes: &[u8]) -> Self {
        let (words, remainder) = bytes.as_chunks::<8>();
        let words = words.iter().map(|&word| u64::from_le_bytes(word));
        let values = words.chain(remainder.iter().map(|&byte| byte.into()));
        values.fold(self.fold_in(bytes.len() as u64), |seed, value| Self(mix_bits(seed.0 ^ value)))
    }

    /// Returns a generator, whose output is the same on every platform.
    pub fn create_rng(self) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.0)
    }
}

/// One step of SplitMix64.
fn mix_bits(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

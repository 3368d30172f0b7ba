//! PyTorch's initialisers, which the paper uses. candle's defaults differ from them.

use candle_core::Shape;
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use detr_core::Seed;
use rand::RngExt;
use rand_distr::StandardNormal;

/// All zeros.
pub const ZEROS: Init = Init::Const(0.0);
/// All ones.
pub const ONES: Init = Init::Const(1.0);
/// The standard normal distribution.
pub const NORMAL: Init = Init::Randn { mean: 0.0, stdev: 1.0 };

/// The uniform distribution over `-bound..bound`.
pub fn uniform(bound: f64) -> Init {
    Init::Uniform { lo: -bound, up: bound }
}

/// PyTorch's default for the weights and biases of linear layers and convolutions: uniform with a
/// bound of `1 / sqrt(fan_in)`.
pub fn by_fan_in(fan_in: usize) -> Init {
    uniform((fan_in as f64).sqrt().recip())
}

/// Xavier uniform (Glorot and Bengio 2010).
pub fn xavier(fan_in: usize, fan_out: usize) -> Init {
    uniform((6.0 / (fan_in + fan_out) as f64).sqrt())
}

/// Kaiming normal, for a layer followed by a ReLU (He et al. 2015).
pub fn kaiming(fan: usize) -> Init {
    Init::Randn { mean: 0.0, stdev: (2.0 / fan as f64).sqrt() }
}

/// Samples a row-major tensor of this `shape` from the distribution `init`, with a seeded generator.
pub(crate) fn sample_values(init: Init, shape: &Shape, seed: Seed) -> Vec<f32> {
    let (count, mut rng) = (shape.elem_count(), seed.create_rng());
    match init {
        Init::Const(value) => vec![value as f32; count],
        Init::Uniform { lo, up } => {
            (0..count).map(|_| lo as f32 + (up - lo) as f32 * rng.random::<f32>()).collect()
        }
        Init::Randn { mean, stdev } => {
            let mut sample_normal = || rng.sample::<f32, _>(StandardNormal);
            (0..count).map(|_| mean as f32 + stdev as f32 * sample_normal()).collect()
        }
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            let distribution = match dist {
                NormalOrUniform::Normal => Init::Randn { mean: 0.0, stdev },
                NormalOrUniform::Uniform => uniform(3f64.sqrt() * stdev),
            };
            sample_values(distribution, shape, seed)
        }
    }
}

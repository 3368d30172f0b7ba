/// The hyperparameters of one step of AdamW (Loshchilov and Hutter 2019), as PyTorch computes it.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// The number of this step, from 1.
    pub step_number: usize,
    /// The decay rates of the first and the second moment.
    pub betas: [f64; 2],
    /// Added to the square root of the second moment.
    pub epsilon: f64,
    /// Each step multiplies a weight by `1 - learning_rate * weight_decay`.
    pub weight_decay: f64,
    /// Multiplies the gradients before clipping, to turn an accumulated sum into a mean.
    pub gradient_scale: f64,
    /// The limit on the global L2 norm of the gradients; 0 disables clipping.
    pub max_gradient_norm: f64,
}

impl AdamWStep {
    /// Returns `1 - betaᵗ` for both moments, where `t` is the step's number.
    pub fn get_bias_corrections(&self) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.step_number as f64))
    }

    /// Takes the sum of squares of all gradients. Returns their norm after `gradient_scale`, and
    /// the factor that both scales and clips them.
    pub fn compute_clipping(&self, square_sum: f64) -> (f32, f64) {
        let norm = square_sum.sqrt() * self.gradient_scale;
        let clip_factor = if self.max_gradient_norm > 0.0 {
            (self.max_gradient_norm / (norm + 1e-6)).min(1.0)
        } else {
            1.0
        };
        (norm as f32, self.gradient_scale * clip_factor)
    }
}

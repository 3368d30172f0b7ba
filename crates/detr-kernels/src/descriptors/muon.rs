/// The hyperparameters of one step of Muon (Jordan et al. 2024), as `torch.optim.Muon` computes it
/// with `nesterov=True` and `adjust_lr_fn="match_rms_adamw"`.
#[derive(Clone, Copy, Debug)]
pub struct MuonStep {
    /// The decay rate of the gradients' moving average.
    pub momentum: f64,
    /// The number of Newton-Schulz iterations.
    pub iteration_count: usize,
    /// Each step multiplies a weight by `1 - learning_rate * weight_decay`.
    pub weight_decay: f64,
}

impl MuonStep {
    /// One iteration maps each singular value `s` to `a s + b s³ + c s⁵`, for these `[a, b, c]`.
    pub const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
    /// The lower bound of the norm by which a matrix is divided before the first iteration.
    pub const MIN_NORM: f64 = 1e-7;

    /// Returns the factors of the weight and of the orthogonalised direction, whose sum is the new
    /// weight. The second gives the update the root mean square of a typical AdamW update.
    pub fn get_update_factors(&self, learning_rate: f64, [rows, columns]: [usize; 2]) -> [f64; 2] {
        let scale = 0.2 * (rows.max(columns) as f64).sqrt();
        [1.0 - learning_rate * self.weight_decay, -learning_rate * scale]
    }
}

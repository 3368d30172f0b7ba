use candle_core::Tensor;

/// One parameter in a step of AdamW. The weight and its moments are contiguous, and change in
/// place.
#[derive(Clone, Copy, Debug)]
pub struct ParameterUpdate<'a> {
    /// The parameter.
    pub weight: &'a Tensor,
    /// The first and the second moment, of its shape: PyTorch's `exp_avg` and `exp_avg_sq`.
    pub moments: &'a [Tensor; 2],
    /// Its gradient.
    pub gradient: &'a Tensor,
    /// Its learning rate.
    pub learning_rate: f64,
}

/// One weight matrix in a step of Muon. The weight and its momentum are contiguous, and change in place.
#[derive(Clone, Copy, Debug)]
pub struct MatrixUpdate<'a> {
    /// `[outputs, ...]`. The further axes of a convolution's kernel count as one.
    pub weight: &'a Tensor,
    /// The moving average of its gradient.
    pub momentum: &'a Tensor,
    /// Its gradient.
    pub gradient: &'a Tensor,
    /// Its learning rate.
    pub learning_rate: f64,
}

impl MatrixUpdate<'_> {
    /// Returns the weight's `[rows, columns]` as a matrix.
    pub(crate) fn get_matrix_shape(&self) -> [usize; 2] {
        let (rows, columns) = self.weight.dims().split_at(self.weight.rank().min(1));
        [rows, columns].map(|dims| dims.iter().product())
    }
}

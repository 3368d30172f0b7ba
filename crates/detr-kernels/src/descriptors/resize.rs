/// Returns the input index of each output index, as PyTorch's `nearest` interpolation selects it.
pub fn get_nearest_indices(
    input_length: usize,
    output_length: usize,
) -> impl Iterator<Item = usize> {
    (0..output_length).map(move |index| index * input_length / output_length)
}

/// A linear interpolation between two neighbouring inputs: one axis of a bilinear resize.
#[derive(Clone, Copy, Debug)]
pub struct Interpolation {
    /// The index of the first input.
    pub low: usize,
    /// The index of the second input, which equals `low` at the end of the axis.
    pub high: usize,
    /// The weight of the second input, from 0 to 1.
    pub high_weight: f32,
}

impl Interpolation {
    /// Returns the interpolation at `position` on an axis of `input_length` inputs, where the
    /// input with index `i` is centred on `i + 0.5`.
    pub fn for_position(position: f64, input_length: usize) -> Self {
        let last_index = input_length.saturating_sub(1);
        let centre = (position - 0.5).clamp(0.0, last_index as f64);
        let low = centre as usize;
        Self { low, high: (low + 1).min(last_index), high_weight: (centre - low as f64) as f32 }
    }

    /// Returns the interpolation of each output of a resize, with `align_corners=False`.
    pub fn for_resize(input_length: usize, output_length: usize) -> Vec<Self> {
        let get_position =
            |index| (index as f64 + 0.5) * input_length as f64 / output_length as f64;
        (0..output_length)
            .map(|index| Self::for_position(get_position(index), input_length))
            .collect()
    }

    /// Interpolates between the values of the two inputs.
    #[inline(always)]
    pub fn interpolate(self, low_value: f32, high_value: f32) -> f32 {
        low_value + self.high_weight * (high_value - low_value)
    }
}

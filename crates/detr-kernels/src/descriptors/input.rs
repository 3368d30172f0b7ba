use std::f64::consts::TAU;

/// ImageNet's mean of each RGB channel, for values from 0 to 1.
pub const IMAGE_MEANS: [f32; 3] = [0.485, 0.456, 0.406];
/// ImageNet's standard deviation of each RGB channel.
pub const IMAGE_DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// Returns the angle between neighbouring tokens of the sine position encoding, on an axis with
/// `valid_length` tokens that are not padding. Together they span one period.
pub fn get_radians_per_token(valid_length: usize) -> f64 {
    TAU / (valid_length as f64 + 1e-6)
}

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use detr_nn::ops::{self, Epilogue};
use detr_nn::{Linear, init};

/// A two-layer perceptron with a ReLU.
pub struct Mlp([Linear; 2]);

impl Mlp {
    /// `widths` are the input, hidden and output widths.
    pub fn new(widths: [usize; 3], vb: VarBuilder) -> Result<Self> {
        Self::with_output_bias(widths, init::by_fan_in(widths[1]), vb)
    }

    /// Creates an MLP that predicts scale factors, so its output bias is initialised to 1.
    pub fn for_scales(width: usize, vb: VarBuilder) -> Result<Self> {
        Self::with_output_bias([width; 3], init::ONES, vb)
    }

    fn with_output_bias(widths: [usize; 3], output_bias: Init, vb: VarBuilder) -> Result<Self> {
        let build_layer = |index: usize, bias| {
            let (inputs, outputs) = (widths[index], widths[index + 1]);
            Linear::with_init(inputs, outputs, init::xavier(inputs, outputs), bias, vb.pp(index))
        };
        Ok(Self([build_layer(0, init::by_fan_in(widths[0]))?, build_layer(1, output_bias)?]))
    }

    /// Maps `[..., inputs]` to `[..., outputs]`. The output is f32, because candle's ops read it.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::to_full_precision(&self.0[1].forward(&self.0[0].forward_fused(x, Epilogue::RELU)?)?)
    }
}

use super::mixed_precision::{apply_epilogue, check_output_shape};
use crate::dimensions::Dimensions;
use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use detr_nn::ops::{self, Epilogue};
use detr_nn::{Linear, Pass, init, with_shared_init};
use serde::{Deserialize, Serialize};

/// The position-wise feed-forward network (FFN) of a layer, without its residual connection and norm.
pub trait FeedForward: Send + Sync {
    /// Transforms each token of `x`, `[batch, ..., width]` in f32. The output has the same shape.
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor>;

    /// Like [`FeedForward::forward`], but `x` may be bf16, and `epilogue`, the residual connection
    /// and its dropout, is applied to the output.
    fn forward_fused(&self, x: &Tensor, epilogue: Epilogue, pass: &mut Pass) -> Result<Tensor> {
        let y = self.forward(&ops::to_full_precision(x)?, pass)?;
        check_output_shape("feed-forward network", &y, x)?;
        apply_epilogue(y, epilogue)
    }
}

/// The settings of a [`FeedForward`].
pub trait FeedForwardConfig {
    /// Builds the network of one layer. `stack` is the parameter prefix of its encoder or decoder,
    /// for [`with_shared_init`]. The prefix `norm` in `vb` belongs to the sublayer's norm.
    fn build(
        &self,
        dimensions: &Dimensions,
        stack: &str,
        vb: VarBuilder,
    ) -> Result<Box<dyn FeedForward>>;

    /// Whether [`detr_nn::ops`] runs all of its matrix products, so that its GFLOP count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

/// The paper's feed-forward network: two linear layers with a ReLU, or with a PReLU if
/// [`Dimensions::prelu`] is set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MlpConfig {}

impl FeedForwardConfig for MlpConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        stack: &str,
        vb: VarBuilder,
    ) -> Result<Box<dyn FeedForward>> {
        let &Dimensions { width, feed_forward: hidden_width, prelu, dropout, .. } = dimensions;
        let build_linear = |name: &str, inputs, outputs| -> Result<Linear> {
            let vb = vb.pp(name);
            let weight =
                vb.get_with_hints((outputs, inputs), "weight", init::xavier(inputs, outputs))?;
            // The authors deep-copy one layer and reinitialise only the matrices, so biases start equal.
            let get_bias = || vb.get_with_hints(outputs, "bias", init::by_fan_in(inputs));
            Ok(Linear::from_tensors(weight, with_shared_init(format!("{stack}.{name}"), get_bias)?))
        };
        Ok(Box::new(MlpFeedForward {
            fc1: build_linear("fc1", width, hidden_width)?.feeding_layers(!prelu),
            negative_slope: prelu
                .then(|| vb.get_with_hints(1, "slope", Init::Const(0.25)))
                .transpose()?,
            fc2: build_linear("fc2", hidden_width, width)?,
            dropout_rate: dropout as f32,
        }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct MlpFeedForward {
    fc1: Linear,
    /// The weight of the PReLU, `[1]`.
    negative_slope: Option<Tensor>,
    fc2: Linear,
    dropout_rate: f32,
}

impl FeedForward for MlpFeedForward {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        self.forward_fused(x, Epilogue::default(), pass)
    }

    fn forward_fused(&self, x: &Tensor, epilogue: Epilogue, pass: &mut Pass) -> Result<Tensor> {
        let (dropout, relu) = (pass.dropout(self.dropout_rate), self.negative_slope.is_none());
        let mut hidden = self.fc1.forward_fused(x, Epilogue { dropout, skip: None, relu })?;
        if let Some(slope) = &self.negative_slope {
            hidden = ops::to_full_precision(&hidden)?;
            let is_negative = hidden.detach().le(0.0)?.to_dtype(hidden.dtype())?;
            hidden = (hidden * (is_negative.broadcast_mul(&(slope - 1.0)?)? + 1.0)?)?;
        }
        self.fc2.forward_fused(&hidden, epilogue)
    }
}

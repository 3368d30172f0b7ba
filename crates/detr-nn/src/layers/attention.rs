use super::linear::Linear;
use crate::init;
use crate::ops::{self, AttentionOptions, Epilogue};
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

/// Multi-head attention with its four linear projections.
#[derive(Clone, Debug)]
#[doc(alias = "MultiheadAttention")]
pub struct Attention {
    /// The projection of the queries, `q_proj`.
    pub query: Linear,
    /// The projection of the keys, `k_proj`.
    pub key: Linear,
    /// The projection of the values, `v_proj`.
    pub value: Linear,
    /// The projection of the concatenated heads, `out_proj`.
    pub output: Linear,
    /// The number of heads.
    pub heads: usize,
}

impl Attention {
    /// Creates a layer with `width` channels and the paper's initialisation.
    pub fn new(width: usize, heads: usize, vb: VarBuilder) -> Result<Self> {
        if heads == 0 || !width.is_multiple_of(heads) {
            bail!("`width` must be divisible by `heads`, got a width of {width} and {heads} heads");
        }
        let build_projection = |name, fan_out| {
            Linear::with_init(width, width, init::xavier(width, fan_out), init::ZEROS, vb.pp(name))
        };
        // PyTorch initialises the three input projections as one matrix, with a fan-out of 3 * width.
        Ok(Self {
            query: build_projection("q_proj", 3 * width)?,
            key: build_projection("k_proj", 3 * width)?,
            value: build_projection("v_proj", 3 * width)?,
            output: build_projection("out_proj", width)?,
            heads,
        })
    }

    /// Takes the queries, keys and values, each `[batch, ..., width]`, and returns a tensor of the
    /// queries' shape. `epilogue` is fused into the output projection.
    pub fn forward(
        &self,
        inputs: [&Tensor; 3],
        options: AttentionOptions,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let [queries, keys, values] = self.project_inputs(inputs)?;
        self.output.forward_fused(
            &ops::attention(&queries, &keys, &values, self.heads, options)?,
            epilogue,
        )
    }

    /// Applies the three input projections to the queries, keys and values. The shapes are unchanged.
    pub fn project_inputs(&self, [queries, keys, values]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        Ok([self.query.forward(queries)?, self.key.forward(keys)?, self.value.forward(values)?])
    }
}

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};

const MAX_LAYER_COUNT: usize = 256;

/// The hyperparameters that the encoder and the decoder share. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dimensions {
    /// The embedding width of each token and each query, `d_model`.
    #[doc(alias = "d_model", alias = "hidden_dim")]
    pub width: usize,
    /// The number of attention heads, which must divide `width`.
    pub heads: usize,
    /// The hidden width of each feed-forward network. 0 removes those networks and their norms.
    #[doc(alias = "dim_feedforward")]
    pub feed_forward: usize,
    /// The dropout rate of attention weights, hidden activations and residual branches.
    pub dropout: f64,
    /// Post-norm or pre-norm.
    pub norm: NormPlacement,
    /// Whether the built-in feed-forward network uses a PReLU in place of its ReLU, as in DAB-DETR.
    pub prelu: bool,
}

impl Default for Dimensions {
    fn default() -> Self {
        Self {
            width: 256,
            heads: 8,
            feed_forward: 2048,
            dropout: 0.1,
            norm: NormPlacement::Post,
            prelu: false,
        }
    }
}

impl Dimensions {
    /// Returns an error if `dropout` or `layer_count`, the value of the recipe key `key`, is out of range.
    pub(crate) fn check(&self, key: &str, layer_count: usize) -> Result<()> {
        if !(0.0..1.0).contains(&self.dropout) {
            bail!(
                "`model.transformer.dropout` must be at least 0 and below 1, got {}",
                self.dropout
            );
        }
        if layer_count > MAX_LAYER_COUNT {
            bail!("`{key}` must be at most {MAX_LAYER_COUNT}, got {layer_count}");
        }
        Ok(())
    }
}

/// Whether a sublayer's norm follows its residual connection or precedes its branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NormPlacement {
    /// `norm(x + f(x))`.
    Post,
    /// `x + f(norm(x))`.
    Pre,
}

/// Where an encoder or a decoder adds its position encoding: the options of the paper's Table 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AddedAt {
    /// To the queries and keys of every attention, and never to the values.
    Attention,
    /// Once, to the input of the first layer, so it reaches the values too.
    Input,
    /// Not at all.
    Nowhere,
}

impl AddedAt {
    /// Returns the positions to add to the input, and those to add in each attention.
    pub(crate) fn route_positions<T: Copy>(self, positions: Option<T>) -> (Option<T>, Option<T>) {
        (positions.filter(|_| self == Self::Input), positions.filter(|_| self == Self::Attention))
    }
}

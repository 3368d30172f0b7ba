//! The object queries of a decoder, and the order of its outputs.

use super::config::TransformerDecoderConfig;
use crate::position::compute_frequencies;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{Pass, PredictionSet, init, ops};
use std::f64::consts::TAU;

/// The learned embeddings of the object queries.
#[doc(alias = "query_embed")]
pub struct QueryEmbeddings {
    /// The first group, `[queries, width]`.
    primary: Tensor,
    /// The groups that only training uses, `[groups * queries, width]`, and their number.
    extra: Option<(Tensor, usize)>,
}

impl QueryEmbeddings {
    /// Takes the embedding widths of the primary group and of the extra groups.
    pub fn new(
        config: &TransformerDecoderConfig,
        [primary_width, extra_width]: [usize; 2],
        vb: &VarBuilder,
    ) -> Result<Self> {
        let get_table = |groups: usize, width, name| {
            vb.get_with_hints((config.queries.saturating_mul(groups), width), name, init::NORMAL)
        };
        let extra = (config.groups > 1)
            .then(|| get_table(config.groups - 1, extra_width, "training.queries.table"));
        Ok(Self {
            primary: get_table(1, primary_width, "queries.table")?,
            extra: extra.transpose()?.map(|table| (table, config.groups - 1)),
        })
    }

    /// Lists the embedding tables that `pass` decodes, each with its number of groups. The primary
    /// group comes first, so that its dropout masks do not depend on the others.
    pub fn list_tables(&self, pass: &Pass) -> Vec<(&Tensor, usize)> {
        let extra = self.extra.iter().filter(|_| pass.is_training());
        [(&self.primary, 1)]
            .into_iter()
            .chain(extra.map(|(table, groups)| (table, *groups)))
            .collect()
    }
}

/// The input of the first conditional decoder layer.
pub struct DecoderState {
    /// The content queries, `[batch, queries, width]`.
    pub content: Tensor,
    /// `[batch or 1, queries, width]` query embeddings, or `[batch or 1, queries, 4]` anchor boxes
    /// before the sigmoid.
    pub embeddings: Tensor,
    /// The number of equal groups that the queries form.
    pub groups: usize,
}

/// The sine encoding of reference points and boxes, with `width / 2` channels for each coordinate.
pub struct CoordinateEncoding {
    angular_frequencies: Vec<f32>,
}

impl CoordinateEncoding {
    pub fn new(width: usize, temperature: f64) -> Result<Self> {
        let frequencies = compute_frequencies(width, temperature)?.into_iter();
        Ok(Self {
            angular_frequencies: frequencies.map(|frequency| (TAU * frequency) as f32).collect(),
        })
    }

    /// Encodes `coordinates`, `[batch, queries, 2 or 4]`, in the order y, x, and any w and h.
    pub fn encode(&self, coordinates: &Tensor) -> Result<Tensor> {
        let order = Tensor::new(&[1u32, 0, 2, 3][..coordinates.dim(2)?], coordinates.device())?;
        self.encode_in_order(&coordinates.contiguous()?.index_select(&order, 2)?)
    }

    /// Like [`CoordinateEncoding::encode`], with x first.
    pub fn encode_in_order(&self, coordinates: &Tensor) -> Result<Tensor> {
        ops::encode_sinusoids(coordinates, &self.angular_frequencies)
    }
}

/// Flattens the per-layer outputs of each set of queries, and marks all but the last layer's as
/// auxiliary. The outputs of the first set of queries, the final predictions, come last.
pub fn flatten_outputs(outputs: Vec<Vec<PredictionSet>>) -> Vec<PredictionSet> {
    let mark_auxiliary = |mut layers: Vec<PredictionSet>| {
        layers.iter_mut().rev().skip(1).for_each(|set| set.auxiliary = true);
        layers
    };
    outputs.into_iter().rev().flat_map(mark_auxiliary).collect()
}

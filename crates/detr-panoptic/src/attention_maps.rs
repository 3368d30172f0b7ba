//! The paper's per-query input of the mask head: multi-head attention maps over the encoder's output.

use crate::head::MaskInputs;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{Linear, Query, init};

/// Multi-head attention from queries to the encoder's output that returns the attention weights.
#[doc(alias = "MHAttentionMap")]
pub struct AttentionMaps {
    query_projection: Linear,
    key_projection: Linear,
    head_count: usize,
}

impl AttentionMaps {
    /// Creates the query and key projections, each with `width` input and output channels.
    pub fn new(width: usize, head_count: usize, vb: VarBuilder) -> Result<Self> {
        let build_projection = |name| {
            Linear::with_init(width, width, init::xavier(width, width), init::ZEROS, vb.pp(name))
        };
        Ok(Self {
            query_projection: build_projection("q_proj")?,
            key_projection: build_projection("k_proj")?,
            head_count,
        })
    }

    /// Returns the attention weights: `[queries, height, width, heads]`.
    ///
    /// The softmax is over tokens and heads jointly. The authors did not intend that, but their
    /// released weights rely on it.
    pub fn forward(&self, inputs: MaskInputs, queries: &[Query]) -> Result<Tensor> {
        let (memory, head_count, query_count) = (inputs.memory, self.head_count, queries.len());
        let (batch_size, height, width, channels) = memory.values.dims4()?;
        let (token_count, head_width) = (height * width, channels / head_count);
        let device = memory.values.device();

        let k = self.key_projection.forward(&memory.values)?;
        let embeddings = Query::gather_rows(queries, &inputs.predictions.embeddings)?;
        let q = self.query_projection.forward(&embeddings)?;
        let q = (q / (head_width as f64).sqrt())?.reshape((query_count, 1, channels))?;
        let image_indices =
            Tensor::from_iter(queries.iter().map(|query| query.image as u32), device)?;
        let k = k.reshape((batch_size, token_count, channels))?.index_select(&image_indices, 0)?;
        let products = k.broadcast_mul(&q)?;
        let scores =
            products.reshape((query_count, token_count, head_count, head_width))?.sum(3)?;

        let is_padding = queries.iter().flat_map(|query| {
            (0..token_count).map(move |token| memory.padding.hides(query.image, token))
        });
        let mask = is_padding.map(|is_padding| if is_padding { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter(mask, device)?.to_dtype(scores.dtype())?;
        let scores = scores.broadcast_add(&mask.reshape((query_count, token_count, 1))?)?;
        let weights = candle_nn::ops::softmax(&scores.flatten_from(1)?, 1)?;
        weights.reshape((query_count, height, width, head_count))
    }
}

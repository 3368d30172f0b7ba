//! The decoder of Carion et al. (2020).

use super::config::TransformerDecoderConfig;
use super::layer::{DecoderLayer, LayerInputs};
use super::queries::{QueryEmbeddings, flatten_outputs};
use super::traits::Decoder;
use crate::heads::Heads;
use crate::sublayer::{LayerConfig, Norm, add_positions};
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Pass, PredictionSet};

pub struct TransformerDecoder {
    queries: QueryEmbeddings,
    layers: Vec<DecoderLayer>,
    norm: Box<dyn Norm>,
    heads: Heads,
    config: TransformerDecoderConfig,
}

impl TransformerDecoder {
    pub fn new(
        config: TransformerDecoderConfig,
        layers: &LayerConfig,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Self> {
        let width = layers.dimensions.width;
        Ok(Self {
            queries: QueryEmbeddings::new(&config, [width; 2], &vb)?,
            layers: (0..config.layers)
                .map(|index| DecoderLayer::new(layers, index, &vb))
                .collect::<Result<_>>()?,
            norm: layers.norm.build(width, vb.pp("norm"))?,
            heads: Heads::new(width, class_count, config.scoring, vb)?,
            config,
        })
    }

    /// Decodes `embeddings`, `[queries, width]`, in `groups` equal groups, and returns each layer's
    /// predictions. `keys` is the memory plus its positions.
    fn decode_queries(
        &self,
        (embeddings, groups): (&Tensor, usize),
        keys: &Tensor,
        memory: &Tokens,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        let (input_positions, query_positions) =
            self.config.query_positions.route_positions(Some(embeddings));
        let (query_count, width) = embeddings.dims2()?;
        let zeros = Tensor::zeros((keys.dim(0)?, query_count, width), keys.dtype(), keys.device())?;
        let (mut x, mut outputs) = (add_positions(&zeros, input_positions)?, Vec::new());
        let inputs = LayerInputs { query_positions, references: None, groups, keys, memory };
        for layer in &self.layers {
            x = layer.forward(&x, inputs, pass)?;
            // The shared norm applies to the input of the heads, not to that of the next layer.
            let normalised = self.norm.forward_mixed_precision(&x)?;
            outputs.push(PredictionSet { groups, ..self.heads.predict(normalised, None)? });
        }
        Ok(outputs)
    }
}

impl Decoder for TransformerDecoder {
    fn forward(
        &self,
        memory: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        self.forward_tokens(&Tokens::from_feature_map(memory, positions), pass)
    }

    fn forward_tokens(&self, memory: &Tokens, pass: &mut Pass) -> Result<Vec<PredictionSet>> {
        let memory = self.config.prepare_memory(memory)?;
        let keys = add_positions(&memory.values, memory.positions.as_ref())?;
        let tables = self.queries.list_tables(pass).into_iter();
        let outputs = tables.map(|table| self.decode_queries(table, &keys, &memory, pass));
        outputs.collect::<Result<_>>().map(flatten_outputs)
    }
}

//! The decoder of Deformable DETR (Zhu et al. 2021), DINO (Zhang et al. 2023) and RF-DETR (Robinson
//! et al. 2025). Each query has a reference point or box, near which it attends and from which it predicts.

mod queries;
mod two_stage;

use super::config::TransformerDecoderConfig;
use super::denoising::Denoising;
use super::layer::{DecoderLayer, LayerInputs};
use super::queries::flatten_outputs;
use super::traits::Decoder;
use crate::heads::Heads;
use crate::sublayer::{LayerConfig, Norm, add_positions};
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Pass, PredictionSet, ops};
use queries::{Queries, QuerySource};

pub struct DeformableDecoder {
    queries: QuerySource,
    layers: Vec<DecoderLayer>,
    norm: Option<Box<dyn Norm>>,
    /// One for all layers, or one for each.
    heads: Vec<Heads>,
    denoising: Option<Denoising>,
    config: TransformerDecoderConfig,
}

impl DeformableDecoder {
    pub fn new(
        config: TransformerDecoderConfig,
        layers: &LayerConfig,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Self> {
        let width = layers.dimensions.width;
        let build_heads = |index: usize| {
            let vb = if config.shared_heads { vb.clone() } else { vb.pp("layers").pp(index) };
            Heads::with_references(width, class_count, config.scoring, vb)
        };
        let head_count = if config.shared_heads { 1 } else { config.layers };
        Ok(Self {
            queries: QuerySource::new(config, width, class_count, &vb)?,
            layers: (0..config.layers)
                .map(|index| DecoderLayer::new(layers, index, &vb))
                .collect::<Result<_>>()?,
            norm: config.final_norm.then(|| layers.norm.build(width, vb.pp("norm"))).transpose()?,
            heads: (0..head_count).map(build_heads).collect::<Result<_>>()?,
            denoising: Denoising::new(&config, class_count, width, &vb)?,
            config,
        })
    }

    /// Returns each layer's predictions. `keys` is the memory plus its positions.
    fn decode_queries(
        &self,
        Queries { content, mut positions, mut references, groups }: Queries,
        keys: &Tensor,
        memory: &Tokens,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        let (mut x, mut outputs) = (ops::to_compute_dtype(&content)?, Vec::new());
        // The boxes that the next prediction refines. They equal `references` but for their gradient.
        let mut previous_boxes = references.clone();
        for (index, (layer, heads)) in self.layers.iter().zip(self.heads.iter().cycle()).enumerate()
        {
            let (query_positions, references_in) = (Some(&positions), Some(&references));
            let inputs =
                LayerInputs { query_positions, references: references_in, groups, keys, memory };
            x = layer.forward(&x, inputs, pass)?;
            let embeddings = match &self.norm {
                Some(norm) => norm.forward_mixed_precision(&x)?,
                None => x.clone(),
            };
            let set =
                heads.predict_from(embeddings, &previous_boxes, self.config.get_box_encoding())?;
            if self.config.refine_boxes && index + 1 < self.layers.len() {
                references = set.boxes.detach();
                positions = self.queries.update_positions(positions, &references, memory)?;
                previous_boxes = match self.config.look_forward_twice {
                    // The next layer's loss then trains this layer's offsets, but no earlier ones.
                    true => {
                        let offsets = heads.predict_box_offsets(&set.embeddings)?;
                        self.config
                            .get_box_encoding()
                            .apply_offsets(&previous_boxes.detach(), &offsets)?
                    }
                    false => references.clone(),
                };
            }
            outputs.push(PredictionSet { groups, ..set });
        }
        Ok(outputs)
    }
}

impl Decoder for DeformableDecoder {
    fn forward(
        &self,
        memory: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        self.forward_tokens(&Tokens::from_feature_map(memory, positions), pass)
    }

    fn forward_tokens(&self, memory: &Tokens, pass: &mut Pass) -> Result<Vec<PredictionSet>> {
        let (queries, proposals) = self.queries.create_queries(memory, pass)?;
        let memory = &self.config.prepare_memory(memory)?;
        let keys = &add_positions(&memory.values, memory.positions.as_ref())?;
        let mut outputs = vec![self.decode_queries(queries, keys, memory, pass)?];
        if let Some(denoising) = &self.denoising {
            outputs.extend(denoising.decode_noised_targets(pass, |state, pass| {
                let queries = self.queries.wrap_noised_queries(state, memory)?;
                self.decode_queries(queries, keys, memory, pass)
            })?);
        }
        outputs.extend(proposals.filter(|_| pass.is_training()).map(|set| vec![set]));
        Ok(flatten_outputs(outputs))
    }
}

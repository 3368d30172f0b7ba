//! The decoders of Conditional DETR (Meng et al. 2021) and DAB-DETR (Liu et al. 2022).

use super::conditional_layer::{ConditionalLayer, ProjectedMemory, QueryPositions};
use super::config::TransformerDecoderConfig;
use super::denoising::Denoising;
use super::proposals::{ProposalHead, select_top_k};
use super::queries::{CoordinateEncoding, DecoderState, QueryEmbeddings, flatten_outputs};
use super::traits::Decoder;
use crate::dimensions::{AddedAt, NormPlacement};
use crate::heads::{Heads, inverse_sigmoid};
use crate::mlp::Mlp;
use crate::sublayer::{LayerConfig, Norm};
use crate::tokens::Tokens;
use candle_core::{D, Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, sigmoid};
use detr_nn::{FeatureMap, Pass, PredictionSet};

pub struct ConditionalDecoder {
    queries: QueryEmbeddings,
    layers: Vec<ConditionalLayer>,
    norm: Box<dyn Norm>,
    heads: Heads,
    /// Maps a query embedding to its reference point, or an anchor's encoding to its positional query.
    reference_head: Mlp,
    /// Maps a content query to a scale for each channel of its spatial query, from the second layer on.
    query_scale: Option<Mlp>,
    /// With anchors: maps a content query to the reference width and height that modulate attention.
    reference_size_head: Option<Mlp>,
    proposal_head: Option<ProposalHead>,
    denoising: Option<Denoising>,
    is_pre_norm: bool,
    coordinates: CoordinateEncoding,
}

/// Returns an error for settings that a conditional decoder cannot follow.
fn check_settings(config: &TransformerDecoderConfig, layers: &LayerConfig) -> Result<()> {
    let requirements = [
        ("decoder.query_positions", "attention", config.query_positions == AddedAt::Attention),
        ("decoder.memory_positions", "true", config.memory_positions),
        (
            "sublayers.decoder_self_attention.kind",
            "multi-head",
            layers.decoder_self_attention.is_standard_multi_head(),
        ),
        (
            "sublayers.cross_attention.kind",
            "multi-head",
            layers.cross_attention.is_standard_multi_head(),
        ),
    ];
    match requirements.iter().find(|(.., is_met)| !is_met) {
        Some((key, value, _)) => bail!("a conditional decoder needs `model.{key}` to be `{value}`"),
        None => Ok(()),
    }
}

impl ConditionalDecoder {
    pub fn new(
        config: TransformerDecoderConfig,
        layers: &LayerConfig,
        class_count: usize,
        vb: VarBuilder,
    ) -> Result<Self> {
        check_settings(&config, layers)?;
        let (width, has_anchors) = (layers.dimensions.width, config.anchors);
        let build_mlp = |name, inputs, outputs| Mlp::new([inputs, width, outputs], vb.pp(name));
        let embedding_width = if has_anchors { 4 } else { width };
        // With proposals, the primary table holds the rank embeddings.
        let primary_width = if config.proposals { width } else { embedding_width };
        Ok(Self {
            queries: QueryEmbeddings::new(&config, [primary_width, embedding_width], &vb)?,
            proposal_head: config
                .proposals
                .then(|| ProposalHead::new(width, class_count, vb.pp("proposals")))
                .transpose()?,
            layers: (0..config.layers)
                .map(|index| ConditionalLayer::new(layers, index, &vb))
                .collect::<Result<_>>()?,
            norm: layers.norm.build(width, vb.pp("norm"))?,
            heads: Heads::with_references(width, class_count, config.scoring, vb.clone())?,
            reference_head: if has_anchors {
                build_mlp("reference", 2 * width, width)?
            } else {
                build_mlp("reference", width, 2)?
            },
            query_scale: (config.layers > 1)
                .then(|| Mlp::for_scales(width, vb.pp("scale")))
                .transpose()?,
            reference_size_head: has_anchors.then(|| build_mlp("extent", width, 2)).transpose()?,
            denoising: Denoising::new(&config, class_count, width, &vb)?,
            is_pre_norm: layers.dimensions.norm == NormPlacement::Pre,
            coordinates: CoordinateEncoding::new(width, config.temperature)?,
        })
    }

    /// Takes a layer's output `x`, and returns the input of the heads and the content that
    /// conditions the next layer. Under post-norm, `x` is normalised already and is that content.
    fn normalise_output(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let normalised = self.norm.forward_mixed_precision(x)?;
        Ok([normalised.clone(), if self.is_pre_norm { normalised } else { x.clone() }])
    }

    /// Scales the spatial queries by an MLP of `content`, except in the first layer.
    fn scale_spatial_queries(
        &self,
        spatial: Tensor,
        content: &Tensor,
        layer_index: usize,
    ) -> Result<Tensor> {
        match &self.query_scale {
            Some(scale) if layer_index > 0 => scale.forward(content)?.broadcast_mul(&spatial),
            _ => Ok(spatial),
        }
    }

    /// Conditional DETR: each query has a fixed reference point, and predicts its box relative to it.
    fn decode_points(
        &self,
        DecoderState { content: mut x, embeddings, groups }: DecoderState,
        memories: &[ProjectedMemory],
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        let points = sigmoid(&self.reference_head.forward(&embeddings)?)?;
        let encoded_points = self.coordinates.encode(&points)?;
        let reference_logits = inverse_sigmoid(&points, 1e-5)?.pad_with_zeros(D::Minus1, 0, 2)?;
        let (mut content, mut outputs) = (x.clone(), Vec::new());
        for (index, (layer, memory)) in self.layers.iter().zip(memories).enumerate() {
            let spatial = self.scale_spatial_queries(encoded_points.clone(), &content, index)?;
            let positions = QueryPositions { embeddings: embeddings.clone(), spatial, groups };
            x = layer.forward(&x, &positions, memory, pass)?;
            let normalised;
            [normalised, content] = self.normalise_output(&x)?;
            let predictions = self.heads.predict(normalised, Some(&reference_logits))?;
            outputs.push(PredictionSet { groups, ..predictions });
        }
        Ok(outputs)
    }

    /// DAB-DETR: each query is an anchor box, whose size modulates its attention, and which each
    /// layer refines.
    fn decode_anchors(
        &self,
        reference_size_head: &Mlp,
        DecoderState { content: mut x, embeddings, groups }: DecoderState,
        memories: &[ProjectedMemory],
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        let (batch, query_count, width) = x.dims3()?;
        let (mut content, mut outputs) = (x.clone(), Vec::new());
        let mut anchors = sigmoid(&embeddings)?;
        let mut reference_logits = inverse_sigmoid(&sigmoid(&embeddings)?, 1e-3)?;
        let y_first = Tensor::new(&[1u32, 0], x.device())?;
        for (index, (layer, memory)) in self.layers.iter().zip(memories).enumerate() {
            let embeddings = self.reference_head.forward(&self.coordinates.encode(&anchors)?)?;
            let encoded_centres = self.coordinates.encode(&anchors.narrow(2, 0, 2)?)?;
            let spatial = self.scale_spatial_queries(encoded_centres, &content, index)?;
            // Dividing by the anchor's size widens the attention along that axis.
            let modulation = sigmoid(&reference_size_head.forward(&content)?)?
                .broadcast_div(&anchors.narrow(2, 2, 2)?)?;
            let spatial = spatial
                .reshape(((), query_count, 2, width / 2))?
                .broadcast_mul(&modulation.index_select(&y_first, 2)?.unsqueeze(3)?)?
                .reshape((batch, query_count, width))?;
            x = layer.forward(&x, &QueryPositions { embeddings, spatial, groups }, memory, pass)?;
            let normalised;
            [normalised, content] = self.normalise_output(&x)?;
            let predictions = self.heads.predict(normalised, Some(&reference_logits))?;
            outputs.push(PredictionSet { groups, ..predictions });
            if index + 1 < self.layers.len() {
                let anchor_logits = inverse_sigmoid(&anchors, 1e-3)?;
                let refined = self.heads.predict_boxes(&content, Some(&anchor_logits))?;
                // The next layer gets detached anchors, but the gradient of its boxes flows back.
                (anchors, reference_logits) = (refined.detach(), inverse_sigmoid(&refined, 1e-3)?);
            }
        }
        Ok(outputs)
    }
}

impl Decoder for ConditionalDecoder {
    fn forward(
        &self,
        memory: &FeatureMap,
        positions: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<Vec<PredictionSet>> {
        self.forward_tokens(&Tokens::from_feature_map(memory, positions), pass)
    }

    fn forward_tokens(&self, memory: &Tokens, pass: &mut Pass) -> Result<Vec<PredictionSet>> {
        let Some(positions) = &memory.positions else {
            bail!(
                "a conditional decoder needs spatial positions to add, but `model.position` returns none"
            )
        };
        let cast_memory = memory.with_values(ops::to_compute_dtype(&memory.values)?);
        let memories =
            self.layers.iter().map(|layer| layer.project_memory(&cast_memory, positions));
        let memories = memories.collect::<Result<Vec<_>>>()?;
        let decode = |state: DecoderState, pass: &mut Pass| {
            let state = DecoderState { content: ops::to_compute_dtype(&state.content)?, ..state };
            match &self.reference_size_head {
                None => self.decode_points(state, &memories, pass),
                Some(head) => self.decode_anchors(head, state, &memories, pass),
            }
        };
        let (batch, width) = (memory.values.dim(0)?, memory.values.dim(D::Minus1)?);
        let (mut tables, mut outputs) = (self.queries.list_tables(pass), Vec::new());
        let proposals = self.proposal_head.as_ref().map(|head| head.forward(memory)).transpose()?;
        if let Some(proposals) = &proposals {
            let (rank_embedding, _) = tables.remove(0);
            outputs.push(decode(select_top_k(proposals, &memory.levels, rank_embedding)?, pass)?);
        }
        for (table, groups) in tables {
            let content =
                Tensor::zeros((batch, table.dim(0)?, width), table.dtype(), table.device())?;
            let state = DecoderState { content, embeddings: table.unsqueeze(0)?, groups };
            outputs.push(decode(state, pass)?);
        }
        if let Some(denoising) = &self.denoising {
            outputs.extend(denoising.decode_noised_targets(pass, decode)?);
        }
        outputs.extend(proposals.filter(|_| pass.is_training()).map(|set| vec![set]));
        Ok(flatten_outputs(outputs))
    }
}

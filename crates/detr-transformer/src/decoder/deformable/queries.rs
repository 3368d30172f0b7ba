//! The queries of a deformable decoder: learned, or selected from the encoder's proposals.

use super::two_stage::FirstStage;
use crate::decoder::config::TransformerDecoderConfig;
use crate::decoder::queries::{CoordinateEncoding, DecoderState};
use crate::heads::BoxEncoding;
use crate::mlp::Mlp;
use crate::tokens::Tokens;
use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use detr_nn::{LayerNorm, Linear, Pass, PredictionSet, init, ops, runtime};

/// The input of the first layer.
pub struct Queries {
    /// `[batch, queries, width]`.
    pub content: Tensor,
    /// `[batch or 1, queries, width]`.
    pub positions: Tensor,
    /// Points or boxes, `[batch or 1, queries, 2 or 4]`.
    pub references: Tensor,
    /// The number of equal groups that the queries form.
    pub groups: usize,
}

/// One embedding table for each group of queries, each `[queries, width]`.
struct Tables(Vec<Tensor>);

impl Tables {
    fn new(
        config: &TransformerDecoderConfig,
        name: &str,
        width: usize,
        init: Init,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let get_table = |group| {
            vb.pp("groups").pp(group).pp(name).get_with_hints(
                (config.queries, width),
                "table",
                init,
            )
        };
        (0..config.groups).map(get_table).collect::<Result<_>>().map(Self)
    }

    /// Returns the first `groups` tables, `[batch_size, groups * queries, width]`.
    fn select_groups(&self, groups: usize, batch_size: usize) -> Result<Tensor> {
        Tensor::cat(&self.0[..groups], 0)?.broadcast_left(batch_size)?.contiguous()
    }
}

pub struct QuerySource {
    selection: Selection,
    coordinates: CoordinateEncoding,
    group_count: usize,
}

enum Selection {
    /// Content and positional queries are learned, and a linear layer maps the latter to a point.
    Learned { content: Tables, positions: Tables, reference: Linear },
    /// A projection of each proposal's sine encoding gives its positional and its content query.
    Pure { first_stage: FirstStage, projection: Linear, norm: LayerNorm },
    /// Content queries are learned, and an MLP maps each current box to its positional query.
    Mixed { first_stage: FirstStage, content: Tables, box_offsets: Option<Tables>, reference: Mlp },
}

impl QuerySource {
    pub fn new(
        config: TransformerDecoderConfig,
        width: usize,
        class_count: usize,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let get_embeddings = |name| Tables::new(&config, name, width, init::NORMAL, vb);
        let build_first_stage = || FirstStage::new(config, width, class_count, vb);
        let selection = match (config.proposals, config.mixed_queries) {
            (false, _) => Selection::Learned {
                content: get_embeddings("content")?,
                positions: get_embeddings("queries")?,
                reference: Linear::with_init(
                    width,
                    2,
                    init::xavier(width, 2),
                    init::ZEROS,
                    vb.pp("reference"),
                )?,
            },
            (true, false) => Selection::Pure {
                first_stage: build_first_stage()?,
                projection: Linear::new(2 * width, 2 * width, vb.pp("selection.projection"))?,
                norm: LayerNorm::new(2 * width, vb.pp("selection.norm"))?,
            },
            (true, true) => Selection::Mixed {
                first_stage: build_first_stage()?,
                content: get_embeddings("content")?,
                box_offsets: (config.relative_boxes)
                    .then(|| Tables::new(&config, "box_offsets", 4, init::ZEROS, vb))
                    .transpose()?,
                reference: Mlp::new([2 * width, width, width], vb.pp("reference"))?,
            },
        };
        let coordinates = CoordinateEncoding::new(width, config.temperature)?;
        Ok(Self { selection, coordinates, group_count: config.groups })
    }

    /// Returns the queries of all groups that `pass` decodes, and the first stage's predictions if it has any.
    pub fn create_queries(
        &self,
        memory: &Tokens,
        pass: &Pass,
    ) -> Result<(Queries, Option<PredictionSet>)> {
        let groups = if pass.is_training() { self.group_count } else { 1 };
        let batch_size = memory.values.dim(0)?;
        Ok(match &self.selection {
            Selection::Learned { content, positions, reference } => {
                let (content, positions) = (
                    content.select_groups(groups, batch_size)?,
                    positions.select_groups(groups, 1)?,
                );
                let references = ops::sigmoid(&reference.forward(&positions)?)?;
                (Queries { content, positions, references, groups }, None)
            }
            Selection::Pure { first_stage, projection, norm } => {
                let (references, proposals) = first_stage.select_boxes(memory, groups)?;
                let [positions, content] = self.project_boxes(projection, norm, &references)?;
                (Queries { content, positions, references, groups }, Some(proposals))
            }
            Selection::Mixed { first_stage, content, box_offsets, .. } => {
                let (mut references, proposals) = first_stage.select_boxes(memory, groups)?;
                if let Some(offsets) = box_offsets {
                    let offsets = offsets.select_groups(groups, batch_size)?;
                    references = BoxEncoding::Relative.apply_offsets(&references, &offsets)?;
                }
                let (content, positions) = (
                    content.select_groups(groups, batch_size)?,
                    self.embed_boxes(&references, memory)?,
                );
                (Queries { content, positions, references, groups }, Some(proposals))
            }
        })
    }

    /// Gives denoising queries the positional queries of their noised boxes.
    pub fn wrap_noised_queries(
        &self,
        DecoderState { content, embeddings, groups }: DecoderState,
        memory: &Tokens,
    ) -> Result<Queries> {
        let references = ops::sigmoid(&embeddings)?;
        Ok(Queries {
            content,
            positions: self.embed_boxes(&references, memory)?,
            references,
            groups,
        })
    }

    /// Returns the positional queries of a later layer, whose references are the refined `boxes`.
    pub fn update_positions(
        &self,
        positions: Tensor,
        boxes: &Tensor,
        memory: &Tokens,
    ) -> Result<Tensor> {
        match self.selection {
            Selection::Mixed { .. } => Ok(self.embed_boxes(boxes, memory)?),
            _ => Ok(positions),
        }
    }

    /// Pure selection: returns the positional and the content queries of `boxes`.
    fn project_boxes(
        &self,
        projection: &Linear,
        norm: &LayerNorm,
        boxes: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let embeddings = projection.forward(&self.coordinates.encode_in_order(boxes)?)?;
        let halves = ops::to_full_precision(&norm.forward(&embeddings)?)?.chunk(2, 2)?;
        Ok([halves[0].contiguous()?, halves[1].contiguous()?])
    }

    /// Returns the positional queries of `boxes`.
    fn embed_boxes(&self, boxes: &Tensor, memory: &Tokens) -> Result<Tensor> {
        match &self.selection {
            Selection::Learned { .. } => {
                candle_core::bail!("learned queries have no boxes to embed")
            }
            Selection::Pure { projection, norm, .. } => {
                self.project_boxes(projection, norm, boxes).map(|[positions, _]| positions)
            }
            Selection::Mixed { reference, .. } => {
                // The authors encode the boxes relative to the padded size of the first level.
                let level = &memory.levels[0];
                let ratios = level.valid.iter().flat_map(|valid| {
                    [[
                        valid.width as f32 / level.full.width as f32,
                        valid.height as f32 / level.full.height as f32,
                    ]; 2]
                });
                let ratios = runtime::upload(
                    ratios.flatten().collect(),
                    (level.valid.len(), 1, 4),
                    boxes.device(),
                )?;
                let boxes = boxes.broadcast_mul(&ratios.to_dtype(boxes.dtype())?)?;
                reference.forward(&self.coordinates.encode(&boxes)?)
            }
        }
    }
}

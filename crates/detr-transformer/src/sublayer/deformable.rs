use super::attention::{Attention, AttentionConfig, AttentionContext};
use crate::dimensions::Dimensions;
use crate::tokens::iter_token_centres;
use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use detr_nn::ops::{self, Epilogue, SamplingPoints};
use detr_nn::{AttentionSite, Linear, Pass, init, runtime, with_initial_values};
use serde::{Deserialize, Serialize};
use std::f32::consts::TAU;

const MAX_POINT_COUNT: usize = 256;

/// Multi-scale deformable attention (Zhu et al. 2021). A query has no keys: it predicts a few
/// sampling points around its reference on each level, and their weights.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[doc(alias = "MSDeformAttn")]
pub struct DeformableConfig {
    /// The number of points that each head samples on each level.
    pub points: usize,
    /// The number of heads, or 0 for [`Dimensions::heads`].
    pub heads: usize,
}

impl Default for DeformableConfig {
    fn default() -> Self {
        Self { points: 4, heads: 0 }
    }
}

impl AttentionConfig for DeformableConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        level_count: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Attention>> {
        let (width, point_count) = (dimensions.width, self.points);
        let head_count = if self.heads == 0 { dimensions.heads } else { self.heads };
        if level_count == 0 {
            bail!(
                "deformable attention samples image tokens, so it cannot be `model.sublayers.decoder_self_attention`"
            );
        } else if head_count == 0 || !width.is_multiple_of(head_count) {
            bail!(
                "`width` must be divisible by `heads`, got a width of {width} and {head_count} heads"
            );
        } else if !(1..=MAX_POINT_COUNT).contains(&point_count) {
            bail!(
                "the `points` of deformable attention must be from 1 to {MAX_POINT_COUNT}, got {point_count}"
            );
        }
        let (sample_count, zeros) = (head_count * level_count * point_count, init::ZEROS);
        let offset_weight =
            vb.get_with_hints((2 * sample_count, width), "offsets.weight", zeros)?;
        let offset_bias =
            with_initial_values(create_star(head_count, level_count, point_count), || {
                vb.get_with_hints(2 * sample_count, "offsets.bias", zeros)
            })?;
        let build_projection =
            |name| Linear::with_init(width, width, init::xavier(width, width), zeros, vb.pp(name));
        Ok(Box::new(DeformableAttention {
            offsets: Linear::from_tensors(offset_weight, offset_bias),
            logits: Linear::with_init(width, sample_count, zeros, zeros, vb.pp("logits"))?,
            value: build_projection("v_proj")?,
            output: build_projection("out_proj")?,
            head_count,
        }))
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

/// Returns the initial offsets, `[heads, levels, points, 2]`: each head has a direction, along which
/// its points lie one token apart.
fn create_star(head_count: usize, level_count: usize, point_count: usize) -> Vec<f32> {
    let create_ray = |head| {
        let (y, x) = (TAU * head as f32 / head_count as f32).sin_cos();
        let distances = (0..level_count).flat_map(move |_| 1..=point_count);
        distances.flat_map(move |distance| {
            [x, y].map(|step| distance as f32 * step / x.abs().max(y.abs()))
        })
    };
    (0..head_count).flat_map(create_ray).collect()
}

struct DeformableAttention {
    offsets: Linear,
    logits: Linear,
    value: Linear,
    output: Linear,
    head_count: usize,
}

/// Returns the reference of each query: an image token's centre, or what the decoder provides.
fn get_references(context: &AttentionContext, queries: &Tensor) -> Result<Tensor> {
    if let Some(references) = context.references {
        return Ok(references.clone());
    } else if !matches!(context.site, AttentionSite::Encoder(_)) {
        bail!(
            "deformable cross-attention needs queries with references: set `model.decoder.deformable`"
        );
    }
    let image_count = queries.dim(0)?;
    let centres = (0..image_count).flat_map(|image| iter_token_centres(context.levels, image));
    let centres: Vec<_> = centres.flat_map(|(_, centre)| centre).collect();
    let shape = (image_count, centres.len() / image_count / 2, 2);
    runtime::upload(centres, shape, queries.device())
}

impl Attention for DeformableAttention {
    fn forward(
        &self,
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        self.forward_fused(inputs, context, Epilogue::default(), pass)
    }

    fn forward_fused(
        &self,
        [queries, _, values]: [&Tensor; 3],
        context: &AttentionContext,
        epilogue: Epilogue,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let points = SamplingPoints {
            levels: context.levels,
            head_count: self.head_count,
            references: &get_references(context, queries)?,
            offsets: &self.offsets.forward(queries)?,
            logits: &self.logits.forward(queries)?,
        };
        pass.record_attention_weights(context.site, || ops::deformable_attention_weights(points))?;
        let heads = ops::deformable_attention(&self.value.forward(values)?, points)?;
        self.output
            .forward_fused(&context.zero_ablated_heads(heads, self.head_count, pass)?, epilogue)
    }
}

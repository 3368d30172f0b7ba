use super::attention::{Attention, AttentionConfig, AttentionContext, apply_per_group};
use crate::dimensions::Dimensions;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use detr_nn::Pass;
use detr_nn::ops::Epilogue;
use serde::{Deserialize, Serialize};

/// The paper's multi-head attention.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MultiHeadConfig {}

impl AttentionConfig for MultiHeadConfig {
    fn build(
        &self,
        dimensions: &Dimensions,
        _: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn Attention>> {
        Ok(Box::new(MultiHeadAttention {
            layer: detr_nn::Attention::new(dimensions.width, dimensions.heads, vb)?,
            dropout_rate: dimensions.dropout as f32,
        }))
    }

    fn is_standard_multi_head(&self) -> bool {
        true
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct MultiHeadAttention {
    layer: detr_nn::Attention,
    dropout_rate: f32,
}

impl Attention for MultiHeadAttention {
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
        inputs: [&Tensor; 3],
        context: &AttentionContext,
        epilogue: Epilogue,
        pass: &mut Pass,
    ) -> Result<Tensor> {
        let heads = apply_per_group(context.groups, inputs, |inputs| {
            let projected = self.layer.project_inputs(inputs)?;
            context.compute_attention(
                projected.each_ref(),
                self.layer.heads,
                self.dropout_rate,
                pass,
            )
        })?;
        self.layer.output.forward_fused(&heads, epilogue)
    }
}

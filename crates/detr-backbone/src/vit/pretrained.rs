//! The names and layouts of transformers' DINOv2.

use super::VitConfig;
use candle_core::{Result, Tensor};
use detr_nn::ops;
use std::collections::BTreeMap;

/// Substrings of the names in their weight files, and this project's equivalents.
const RENAMES: &[(&str, &str)] = &[
    ("embeddings.patch_embeddings.projection", "embedding.patches"),
    ("embeddings.position_embeddings", "embedding.positions"),
    ("embeddings.cls_token", "embedding.class_token"),
    ("embeddings.register_tokens", "embedding.registers"),
    ("encoder.layer.", "layers."),
    ("norm1", "attn.norm"),
    ("attention.attention.query", "attn.q_proj"),
    ("attention.attention.key", "attn.k_proj"),
    ("attention.attention.value", "attn.v_proj"),
    ("attention.output.dense", "attn.out_proj"),
    ("layer_scale1.lambda1", "attn.scale"),
    ("norm2", "ffn.norm"),
    ("mlp.fc", "ffn.fc"),
    ("layer_scale2.lambda1", "ffn.scale"),
];

/// Substrings that only some versions and sizes have, and this project's equivalents.
const ALTERNATIVE_RENAMES: &[(&str, &str)] = &[
    ("attention.o_proj", "attn.out_proj"),
    ("attention.", "attn."),
    ("mlp.weights_out", "ffn.fc2"),
    ("mlp.gate_proj", "ffn.gate"),
    ("mlp.up_proj", "ffn.fc1"),
    ("mlp.down_proj", "ffn.fc2"),
    ("layernorm.", "norm."),
];

/// Returns the id of the smallest released DINOv2 that is at least as wide as `config`.
pub fn get_hub_id(config: &VitConfig) -> String {
    let size = match config.width {
        ..=384 => "small",
        385..=768 => "base",
        769..=1024 => "large",
        _ => "giant",
    };
    format!("facebook/dinov2{}-{size}", if config.registers > 0 { "-with-registers" } else { "" })
}

impl VitConfig {
    /// Converts the tensors of transformers' DINOv2, and drops the mask token and the layers after
    /// the last output.
    pub(super) fn import_tensors(
        &self,
        tensors: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let mut imported = BTreeMap::new();
        for (name, tensor) in tensors {
            let rules = RENAMES.iter().chain(ALTERNATIVE_RENAMES);
            let name =
                rules.fold(name, |name, (external, internal)| name.replace(external, internal));
            let layer =
                name.strip_prefix("layers.").and_then(|name| name.split('.').next()?.parse().ok());
            if name.ends_with("mask_token")
                || layer.is_some_and(|layer: usize| layer >= self.count_layers())
            {
                continue;
            } else if name.contains("mlp.weights_in") {
                for (module, half) in ["ffn.gate", "ffn.fc1"].into_iter().zip(tensor.chunk(2, 0)?) {
                    imported
                        .insert(name.replace("mlp.weights_in", module), half.force_contiguous()?);
                }
            } else {
                let is_kernel = tensor.rank() == 4;
                imported
                    .insert(name, if is_kernel { ops::to_channels_last(&tensor)? } else { tensor });
            }
        }
        Ok(imported)
    }

    /// Converts the name of a parameter to the one in transformers' weight files. A SwiGLU has none.
    pub fn export_name(name: &str) -> String {
        let name =
            name.strip_prefix("norm.").map_or(name.into(), |rest| format!("layernorm.{rest}"));
        RENAMES.iter().fold(name, |name, (external, internal)| name.replace(internal, external))
    }
}

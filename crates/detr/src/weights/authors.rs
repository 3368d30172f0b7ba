//! The checkpoints of the authors' code, facebookresearch/detr.

use super::Weights;
use super::pickle::Checkpoint;
use super::pytorch::{self, ExplicitSettings};
use super::transformers_names;
use crate::error::Result;
use candle_core::pickle::Object;
use std::collections::BTreeMap;
use std::path::Path;

/// Substrings of their parameter names, and transformers' equivalents. The rules apply in order.
const RENAMES: &[(&str, &str)] = &[
    ("backbone.0.body.", "backbone.conv_encoder.model."),
    ("backbone.1.row_embed.", "backbone.position_embedding.row_embeddings."),
    ("backbone.1.col_embed.", "backbone.position_embedding.column_embeddings."),
    ("transformer.decoder.norm.", "decoder.layernorm."),
    ("transformer.", ""),
    ("multihead_attn", "encoder_attn"),
    (".linear1.", ".fc1."),
    (".linear2.", ".fc2."),
    (".norm1.", ".self_attn_layer_norm."),
    (".norm3.", ".final_layer_norm."),
    ("class_embed.", "class_labels_classifier."),
    ("bbox_embed.", "bbox_predictor."),
    ("query_embed.", "query_position_embeddings."),
    ("input_proj.", "input_projection."),
];

/// Converts a checkpoint. Settings that cannot be inferred from its tensors come from its `args`. The
/// released files have no `args`, and their file names say whether they are DC5.
pub fn import_weights(
    path: &Path,
    Checkpoint { tensors, arguments }: Checkpoint,
) -> Result<Weights> {
    let mut renamed = BTreeMap::new();
    for (name, tensor) in tensors {
        let name = name.trim_start_matches("module.").to_owned();
        let name = RENAMES.iter().fold(name, |name, (from, to)| name.replace(from, to));
        let second_norm = if name.contains("decoder.") {
            ".encoder_attn_layer_norm."
        } else {
            ".final_layer_norm."
        };
        let name = name.replace(".norm2.", second_norm);
        renamed.insert(name, tensor);
    }
    let is_named_dc5 =
        path.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains("dc5"));
    let settings = ExplicitSettings {
        heads: arguments.get("nheads").and_then(|heads| heads.clone().try_into().ok()).unwrap_or(8),
        dilated: arguments.get("dilation").map_or(is_named_dc5, |flag| *flag == Object::Bool(true)),
    };
    pytorch::infer_weights(
        path,
        pytorch::import_tensors(
            pytorch::split_input_projections(renamed)?,
            transformers_names::import_name,
        )?,
        settings,
    )
}

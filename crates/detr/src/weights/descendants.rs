//! The names under which transformers stores Conditional DETR and DAB-DETR.

use crate::config::ModelConfig;

/// Substrings of their parameter names, and replacements that the rules for DETR then convert. The
/// rules apply in order.
pub const RENAMES: &[(&str, &str)] = &[
    ("self_attn.self_attn_query_", "sa_q"),
    ("self_attn.self_attn_key_", "sa_k"),
    ("self_attn.self_attn_value", "sa_v"),
    ("self_attn.self_attn.output_proj", "self_attn.out_proj"),
    ("self_attn.self_attn_layer_norm", "self_attn_layer_norm"),
    ("cross_attn.cross_attn_query_", "ca_q"),
    ("cross_attn.cross_attn_key_", "ca_k"),
    ("cross_attn.cross_attn_value", "ca_v"),
    ("cross_attn.cross_attn.output_proj", "cross_attn.out_proj"),
    ("cross_attn.cross_attn_layer_norm", "cross_attn_layer_norm"),
    ("mlp.final_layer_norm", "final_layer_norm"),
    ("mlp.activation_fn", "activation_fn"),
    ("activation_fn.weight", "ffn.slope"),
    (".sa_", ".self_attn."),
    (".ca_", ".cross_attn."),
    ("_content_proj", "_proj"),
    ("content_proj", "_proj"),
    (".qpos_", ".q_pos_"),
    (".kpos_", ".k_pos_"),
    ("q_pos_sine_proj", "q_sine_proj"),
    ("query_scale.layers", "scale"),
    ("ref_point_head.layers", "reference"),
    ("ref_anchor_head.layers", "extent"),
    ("query_refpoint_embeddings", "query_position_embeddings"),
    ("decoder.bbox_embed", "bbox_predictor"),
    ("class_embed", "class_labels_classifier"),
];

/// Enables the settings of Conditional DETR or DAB-DETR in `model`, if the tensors have their parameters.
pub fn infer_settings(model: &mut ModelConfig, has_tensor: impl Fn(&str) -> bool) {
    if has_tensor("decoder.reference.0.weight") {
        let anchors = has_tensor("decoder.extent.0.weight");
        model.decoder = model
            .decoder
            .clone()
            .with("conditional", true)
            .with("anchors", anchors)
            .with("scoring", "sigmoid");
        model.encoder =
            model.encoder.clone().with("scaled_positions", has_tensor("encoder.scale.0.weight"));
        model.transformer.prelu = has_tensor("decoder.layers.0.ffn.slope");
        model.top_k = if anchors { 300 } else { 100 };
    }
}

//! The parameter names of transformers' DETR, in which the Hub has the released weights.

/// Substrings of their parameter names, and this project's equivalents. The rules apply in order.
const RENAMES: &[(&str, &str)] = &[
    ("backbone.conv_encoder.model.", "backbone."),
    ("position_embedding.row_embeddings.weight", "position.rows.table"),
    ("position_embedding.column_embeddings.weight", "position.columns.table"),
    ("input_projection", "projection"),
    ("query_position_embeddings.weight", "decoder.queries.table"),
    ("encoder_attn", "cross_attn"),
    ("_attn_layer_norm", "_attn.norm"),
    ("final_layer_norm", "ffn.norm"),
    (".fc1", ".ffn.fc1"),
    (".fc2", ".ffn.fc2"),
    ("decoder.layernorm", "decoder.norm"),
    ("class_labels_classifier", "decoder.class_head"),
    ("bbox_predictor.layers", "decoder.box_head"),
    ("bbox_attention.q_linear", "masks.attention.q_proj"),
    ("bbox_attention.k_linear", "masks.attention.k_proj"),
    ("mask_head.lay1", "masks.entry.conv"),
    ("mask_head.gn1", "masks.entry.norm"),
    ("mask_head.lay2", "masks.narrow.conv"),
    ("mask_head.gn2", "masks.narrow.norm"),
    ("mask_head.adapter1", "masks.climbs.0.adapter"),
    ("mask_head.lay3", "masks.climbs.0.conv"),
    ("mask_head.gn3", "masks.climbs.0.norm"),
    ("mask_head.adapter2", "masks.climbs.1.adapter"),
    ("mask_head.lay4", "masks.climbs.1.conv"),
    ("mask_head.gn4", "masks.climbs.1.norm"),
    ("mask_head.adapter3", "masks.climbs.2.adapter"),
    ("mask_head.lay5", "masks.climbs.2.conv"),
    ("mask_head.gn5", "masks.climbs.2.norm"),
    ("mask_head.out_lay", "masks.exit"),
];

/// Substrings from other versions of transformers and from its ResNet, and their forms in [`RENAMES`].
const LEGACY_RENAMES: &[(&str, &str)] = &[
    ("._backbone.", "."),
    ("backbone.position_embedding.", "position_embedding."),
    ("backbone.model.", "backbone.conv_encoder.model."),
    (".o_proj.", ".out_proj."),
    (".mlp.fc", ".fc"),
    ("embedder.embedder.convolution", "conv1"),
    ("embedder.embedder.normalization", "bn1"),
    ("encoder.stages.0.layers", "layer1"),
    ("encoder.stages.1.layers", "layer2"),
    ("encoder.stages.2.layers", "layer3"),
    ("encoder.stages.3.layers", "layer4"),
    ("shortcut.convolution", "downsample.0"),
    ("shortcut.normalization", "downsample.1"),
    ("layer.0.convolution", "conv1"),
    ("layer.0.normalization", "bn1"),
    ("layer.1.convolution", "conv2"),
    ("layer.1.normalization", "bn2"),
    ("layer.2.convolution", "conv3"),
    ("layer.2.normalization", "bn3"),
];

/// Converts a parameter name of transformers to this project's.
pub fn import_name(name: &str) -> String {
    let name = name.trim_start_matches("detr.").trim_start_matches("model.").to_owned();
    super::descendants::RENAMES
        .iter()
        .chain(LEGACY_RENAMES)
        .chain(RENAMES)
        .fold(name, |name, (external, internal)| name.replace(external, internal))
}

/// The inverse of [`import_name`].
pub fn export_name(name: &str, with_masks: bool) -> String {
    let renamed = RENAMES
        .iter()
        .rev()
        .fold(name.to_owned(), |name, (external, internal)| name.replace(internal, external));
    let is_head = name.starts_with("decoder.class_head") || name.starts_with("decoder.box_head");
    match name.starts_with("masks.") {
        true => renamed,
        false => {
            [if with_masks { "detr." } else { "" }, if is_head { "" } else { "model." }, &renamed]
                .concat()
        }
    }
}

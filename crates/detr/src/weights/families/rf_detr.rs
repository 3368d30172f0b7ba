//! transformers' `RfDetrForObjectDetection`.

use super::names::{NameTable, insert_module, replace_prefix, take_module};
use super::{Family, Tensors};
use crate::config::{ModelConfig, SublayersConfig};
use crate::error::{Error, Result};
use crate::weights::pytorch;
use crate::weights::transformers_config::ConfigFile;
use candle_core::Tensor;
use detr_backbone::VitConfig;
use detr_core::Part;
use detr_data::InputFormat;
use detr_transformer::Dimensions;
use serde_json::{Value, json};

/// The authors' names, which transformers saves, and then transformers' own.
const NAMES: NameTable = NameTable(&[
    ("backbone.0.projector.stages.0.0.cv1.bn", "projection.input.norm"),
    ("backbone.0.projector.stages.0.0.cv1", "projection.input"),
    ("backbone.0.projector.stages.0.0.cv2.bn", "projection.output.norm"),
    ("backbone.0.projector.stages.0.0.cv2", "projection.output"),
    ("backbone.0.projector.stages.0.0.m.*.cv1.bn", "projection.blocks.*.0.norm"),
    ("backbone.0.projector.stages.0.0.m.*.cv1", "projection.blocks.*.0"),
    ("backbone.0.projector.stages.0.0.m.*.cv2.bn", "projection.blocks.*.1.norm"),
    ("backbone.0.projector.stages.0.0.m.*.cv2", "projection.blocks.*.1"),
    ("backbone.0.projector.stages.0.1", "projection.norm"),
    ("transformer.decoder.layers.*.norm1", "decoder.layers.*.self_attn.norm"),
    ("transformer.decoder.layers.*.norm2", "decoder.layers.*.cross_attn.norm"),
    ("transformer.decoder.layers.*.norm3", "decoder.layers.*.ffn.norm"),
    ("transformer.decoder.layers.*.linear1", "decoder.layers.*.ffn.fc1"),
    ("transformer.decoder.layers.*.linear2", "decoder.layers.*.ffn.fc2"),
    (
        "transformer.decoder.layers.*.cross_attn.sampling_offsets",
        "decoder.layers.*.cross_attn.offsets",
    ),
    (
        "transformer.decoder.layers.*.cross_attn.attention_weights",
        "decoder.layers.*.cross_attn.logits",
    ),
    ("transformer.decoder.layers.*.cross_attn.value_proj", "decoder.layers.*.cross_attn.v_proj"),
    ("transformer.decoder.layers.*.cross_attn.output_proj", "decoder.layers.*.cross_attn.out_proj"),
    ("transformer.decoder.norm", "decoder.norm"),
    ("transformer.decoder.ref_point_head.layers", "decoder.reference"),
    ("transformer.enc_output.*", "decoder.groups.*.proposals.projection"),
    ("transformer.enc_output_norm.*", "decoder.groups.*.proposals.norm"),
    ("transformer.enc_out_class_embed.*", "decoder.groups.*.proposals.class_head"),
    ("transformer.enc_out_bbox_embed.*.layers", "decoder.groups.*.proposals.box_head"),
    ("class_embed", "decoder.class_head"),
    ("bbox_embed.layers", "decoder.box_head"),
    ("transformer.decoder.layers.*.self_attn.o_proj", "decoder.layers.*.self_attn.out_proj"),
    ("transformer.decoder.layers.*.self_attn", "decoder.layers.*.self_attn"),
    ("transformer.backbone.projector.projector_layer.conv1", "projection.input"),
    ("transformer.backbone.projector.projector_layer.conv2", "projection.output"),
    ("transformer.backbone.projector.projector_layer.bottlenecks.*.conv1", "projection.blocks.*.0"),
    ("transformer.backbone.projector.projector_layer.bottlenecks.*.conv2", "projection.blocks.*.1"),
    ("transformer.backbone.projector.layer_norm", "projection.norm"),
    ("transformer.decoder.layers.*.self_attn_layer_norm", "decoder.layers.*.self_attn.norm"),
    ("transformer.decoder.layers.*.cross_attn_layer_norm", "decoder.layers.*.cross_attn.norm"),
    ("transformer.decoder.layers.*.layer_norm", "decoder.layers.*.ffn.norm"),
    ("transformer.decoder.layers.*.mlp", "decoder.layers.*.ffn"),
    ("transformer.decoder.layernorm", "decoder.norm"),
]);

const BACKBONE_PREFIXES: [&str; 2] =
    ["backbone.0.encoder.encoder.", "transformer.backbone.backbone."];
/// Their two names for each table that concatenates the groups of queries, and this project's.
const GROUP_TABLES: [([&str; 2], &str); 2] = [
    (["query_feat.weight", "transformer.query_feat.weight"], "content"),
    (["refpoint_embed.weight", "transformer.reference_point_embed.weight"], "box_offsets"),
];

pub struct RfDetr;

impl Family for RfDetr {
    fn get_model_type(&self) -> &'static str {
        "rf_detr"
    }

    fn get_class_prefix(&self) -> &'static str {
        "RfDetr"
    }

    fn create_base_model(&self) -> ModelConfig {
        let flags = ["deformable", "proposals", "mixed_queries", "relative_boxes"];
        let decoder = Part::new("transformer").with("scoring", "sigmoid");
        ModelConfig {
            input: InputFormat { antialias: false, ..InputFormat::default() },
            backbone: Part::new("vit"),
            neck: Part::new("c2f"),
            position: Part::new("none"),
            encoder: Part::new("transformer").with("layers", 0),
            decoder: flags.iter().fold(decoder, |decoder, flag| decoder.with(flag, true)),
            sublayers: SublayersConfig {
                cross_attention: Part::new("deformable"),
                ..SublayersConfig::default()
            },
            ..ModelConfig::default()
        }
    }

    fn import_model(
        &self,
        config: &ConfigFile,
        tensors: Tensors,
    ) -> Result<(ModelConfig, Tensors)> {
        config.require_values([
            ("activation_function", json!("silu")),
            ("decoder_activation_function", json!("relu")),
            ("hidden_expansion", json!(0.5)),
            ("layer_norm_eps", json!(1e-5)),
            ("num_feature_levels", json!(1)),
            ("attention_bias", json!(true)),
        ])?;
        let get_count = |key, default| config.get_count(key, default);
        let (vit, group_count) = (read_backbone(config)?, get_count("group_detr", 13)?);
        let (heads, query_count) =
            (get_count("decoder_self_attention_heads", 8)?, get_count("num_queries", 300)?);
        let cross_heads = get_count("decoder_cross_attention_heads", 16)?;
        let mut model = self.create_base_model();
        model.top_k = query_count as usize;
        model.input.multiple = vit.patch_size * vit.windows;
        model.transformer = Dimensions {
            width: get_count("d_model", 256)? as usize,
            heads: heads as usize,
            feed_forward: get_count("decoder_ffn_dim", 2048)? as usize,
            dropout: config.get("dropout").as_f64().unwrap_or(0.1),
            ..Dimensions::default()
        };
        model.backbone.settings = serde_json::from_value(json!(vit))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        model.neck = model.neck.with("blocks", get_count("c2f_num_blocks", 3)?);
        model.decoder = (model.decoder.with("layers", get_count("decoder_layers", 3)?))
            .with("queries", query_count)
            .with("groups", group_count);
        model.sublayers.cross_attention = Part::new("deformable")
            .with("points", get_count("decoder_n_points", 4)?)
            .with("heads", if cross_heads == heads { 0 } else { cross_heads });

        let unify_root =
            |name: String| replace_prefix(&name, "model", "transformer").unwrap_or(name);
        let mut tensors: Tensors =
            tensors.into_iter().map(|(name, tensor)| (unify_root(name), tensor)).collect();
        let backbone =
            BACKBONE_PREFIXES.iter().flat_map(|prefix| take_module(&mut tensors, prefix)).collect();
        let mut imported = NAMES.import_tensors(pytorch::split_input_projections(tensors)?)?;
        insert_module(
            &mut imported,
            "backbone.",
            detr_backbone::BackboneConfig::convert_pretrained(&vit, backbone)?,
        );
        for (names, module) in GROUP_TABLES {
            let Some(table) = names.iter().find_map(|&name| imported.remove(name)) else {
                continue;
            };
            for (group, rows) in
                table.chunk(group_count.max(1) as usize, 0)?.into_iter().enumerate()
            {
                imported.insert(
                    format!("decoder.groups.{group}.{module}.table"),
                    rows.force_contiguous()?,
                );
            }
        }
        Ok((model, imported))
    }

    fn export_model(&self, model: &Value, mut tensors: Tensors) -> Result<(Value, Tensors)> {
        let (dimensions, decoder, vit) =
            (&model["transformer"], &model["decoder"], &model["backbone"]);
        let to_count = |value: &Value| value.as_u64().unwrap_or_default();
        let mut exported = Tensors::new();
        for (name, tensor) in take_module(&mut tensors, "backbone.") {
            let name = [BACKBONE_PREFIXES[0], &VitConfig::export_name(&name)].concat();
            exported.insert(name, pytorch::export_tensor("", &tensor)?);
        }
        for ([name, _], module) in GROUP_TABLES {
            let take_table =
                |group| tensors.remove(&format!("decoder.groups.{group}.{module}.table"));
            if let Some(tables) =
                (0..to_count(&decoder["groups"])).map(take_table).collect::<Option<Vec<_>>>()
            {
                exported.insert(name.into(), Tensor::cat(&tables, 0)?);
            }
        }
        exported.extend(NAMES.export_tensors(tensors)?);

        let attention = &model["sublayers"]["cross_attention"];
        let config = json!({
            "backbone_config": {
                "model_type": "rf_detr_dinov2",
                "hidden_size": vit["width"],
                "num_attention_heads": to_count(&vit["width"]) / to_count(&vit["head_width"]).max(1),
                "num_hidden_layers": vit["outputs"].as_array().and_then(|outputs| outputs.last()),
                "out_indices": vit["outputs"],
                "mlp_ratio": vit["mlp_ratio"],
                "patch_size": vit["patch_size"],
                "image_size": to_count(&vit["positions"]) * to_count(&vit["patch_size"]),
                "num_windows": vit["windows"],
                "use_mask_token": false,
            },
            "c2f_num_blocks": model["neck"]["blocks"],
            "d_model": dimensions["width"],
            "dropout": dimensions["dropout"],
            "decoder_layers": decoder["layers"],
            "decoder_self_attention_heads": dimensions["heads"],
            "decoder_cross_attention_heads": if attention["heads"] == 0 { &dimensions["heads"] } else { &attention["heads"] },
            "decoder_ffn_dim": dimensions["feed_forward"],
            "decoder_n_points": attention["points"],
            "num_queries": decoder["queries"],
            "group_detr": decoder["groups"],
        });
        Ok((config, exported))
    }
}

fn read_backbone(config: &ConfigFile) -> Result<VitConfig> {
    let get_count = |key: &str, default| {
        config.get_count(&format!("backbone_config.{key}"), default).map(|count| count as usize)
    };
    let key = "backbone_config.out_indices";
    let outputs = serde_json::from_value::<Vec<usize>>(config.get(key).clone()).ok();
    let outputs = outputs.filter(|outputs| outputs.last().is_some_and(|&last| last <= 256));
    let outputs =
        outputs.ok_or_else(|| config.create_field_error(key, "a list of layers up to 256"))?;
    let window_layers = (0..outputs[outputs.len() - 1]).filter(|layer| !outputs.contains(layer));
    config.require_values([
        ("backbone_config.model_type", json!("rf_detr_dinov2")),
        ("backbone_config.window_block_indexes", Value::from_iter(window_layers)),
        ("backbone_config.hidden_act", json!("gelu")),
        ("backbone_config.layer_norm_eps", json!(1e-6)),
        ("backbone_config.qkv_bias", json!(true)),
        ("backbone_config.apply_layernorm", json!(true)),
        ("backbone_config.num_channels", json!(3)),
    ])?;
    let (width, patch_size) = (get_count("hidden_size", 768)?, get_count("patch_size", 14)?);
    Ok(VitConfig {
        width,
        head_width: width / get_count("num_attention_heads", 12)?.max(1),
        mlp_ratio: get_count("mlp_ratio", 4)?,
        swiglu: config.get("backbone_config.use_swiglu_ffn") == true,
        patch_size,
        positions: get_count("image_size", 224)? / patch_size.max(1),
        antialias: true,
        outputs,
        windows: get_count("num_windows", 4)?,
        ..VitConfig::default()
    })
}

//! transformers' `DeformableDetrForObjectDetection`.

use super::names::{NameTable, insert_module, take_module};
use super::{Family, Tensors};
use crate::config::{ModelConfig, SublayersConfig};
use crate::error::Result;
use crate::weights::transformers_config::ConfigFile;
use crate::weights::{pytorch, transformers_names};
use candle_core::{DType, Tensor};
use detr_core::Part;
use detr_transformer::Dimensions;
use serde_json::{Value, json};

const NAMES: NameTable = NameTable(&[
    ("model.input_proj.*.0", "projection.levels.*.conv"),
    ("model.input_proj.*.1", "projection.levels.*.norm"),
    ("model.level_embed", "encoder.levels.table"),
    ("model.*.layers.*.self_attn.sampling_offsets", "*.layers.*.self_attn.offsets"),
    ("model.*.layers.*.self_attn.attention_weights", "*.layers.*.self_attn.logits"),
    ("model.encoder.layers.*.self_attn.value_proj", "encoder.layers.*.self_attn.v_proj"),
    ("model.encoder.layers.*.self_attn.output_proj", "encoder.layers.*.self_attn.out_proj"),
    ("model.*.layers.*.self_attn_layer_norm", "*.layers.*.self_attn.norm"),
    ("model.*.layers.*.encoder_attn.sampling_offsets", "*.layers.*.cross_attn.offsets"),
    ("model.*.layers.*.encoder_attn.attention_weights", "*.layers.*.cross_attn.logits"),
    ("model.*.layers.*.encoder_attn.value_proj", "*.layers.*.cross_attn.v_proj"),
    ("model.*.layers.*.encoder_attn.output_proj", "*.layers.*.cross_attn.out_proj"),
    ("model.*.layers.*.encoder_attn_layer_norm", "*.layers.*.cross_attn.norm"),
    ("model.*.layers.*.fc1", "*.layers.*.ffn.fc1"),
    ("model.*.layers.*.fc2", "*.layers.*.ffn.fc2"),
    ("model.*.layers.*.final_layer_norm", "*.layers.*.ffn.norm"),
    ("model.reference_points", "decoder.reference"),
    ("model.enc_output", "decoder.groups.0.objectness.projection"),
    ("model.enc_output_norm", "decoder.groups.0.objectness.norm"),
    ("model.pos_trans", "decoder.selection.projection"),
    ("model.pos_trans_norm", "decoder.selection.norm"),
    ("model.decoder.layers.*.self_attn.o_proj", "decoder.layers.*.self_attn.out_proj"),
    ("model.decoder.layers.*.self_attn", "decoder.layers.*.self_attn"),
    ("model.*.layers.*.mlp", "*.layers.*.ffn"),
]);

/// Their one table, `[queries, 2 * width]`, and the two of which it is the concatenation.
const QUERY_TABLE: (&str, [&str; 2]) = (
    "model.query_position_embeddings.weight",
    ["decoder.groups.0.queries.table", "decoder.groups.0.content.table"],
);
/// The class head and the box head: their list of modules, the part of a name that follows the
/// index, and this project's module.
const HEADS: [(&str, &str, &str); 2] =
    [("class_embed", "", "class_head."), ("bbox_embed", "layers.", "box_head.")];
const OBJECTNESS_PREFIX: &str = "decoder.groups.0.objectness.";

pub struct DeformableDetr;

impl Family for DeformableDetr {
    fn get_model_type(&self) -> &'static str {
        "deformable_detr"
    }

    fn get_class_prefix(&self) -> &'static str {
        "DeformableDetr"
    }

    fn create_base_model(&self) -> ModelConfig {
        let attention = Part::new("deformable");
        ModelConfig {
            neck: Part::new("multi-scale"),
            position: Part::new("sine").with("centred", true),
            encoder: Part::new("transformer").with("level_embeddings", true),
            decoder: (Part::new("transformer").with("deformable", true))
                .with("scoring", "sigmoid")
                .with("final_norm", false),
            sublayers: SublayersConfig {
                encoder_self_attention: attention.clone(),
                cross_attention: attention,
                ..SublayersConfig::default()
            },
            ..ModelConfig::default()
        }
    }

    fn import_model(
        &self,
        config: &ConfigFile,
        mut tensors: Tensors,
    ) -> Result<(ModelConfig, Tensors)> {
        let get_count = |key, default| config.get_count(key, default);
        let (layer_count, heads) =
            (get_count("decoder_layers", 6)?, get_count("decoder_attention_heads", 8)?);
        let (is_two_stage, feed_forward) =
            (config.get("two_stage") == true, get_count("decoder_ffn_dim", 1024)?);
        config.require_values([
            ("activation_function", json!("relu")),
            ("position_embedding_type", json!("sine")),
            ("encoder_ffn_dim", json!(feed_forward)),
            ("num_channels", json!(3)),
        ])?;
        let backbone =
            tensors.extract_if(.., |name, _| name.starts_with("model.backbone.")).collect();
        let mut imported = pytorch::import_tensors(backbone, transformers_names::import_name)?;
        let has_shared_heads =
            import_heads(config, &mut tensors, layer_count, is_two_stage, &mut imported)?;
        if let Some(table) = tensors.remove(QUERY_TABLE.0) {
            for (name, half) in QUERY_TABLE.1.into_iter().zip(table.chunk(2, 1)?) {
                imported.insert(name.into(), half.force_contiguous()?);
            }
        }
        imported.extend(NAMES.import_tensors(tensors)?);

        let is_pointwise = |index: &i64| {
            let kernel = imported.get(&format!("projection.levels.{index}.conv.weight"));
            kernel.is_some_and(|kernel| kernel.dims().get(1) == Some(&1))
        };
        let input_count = (0..).take_while(is_pointwise).count() as i64;
        let encoder_heads = get_count("encoder_attention_heads", 8)?;
        let mut model = self.create_base_model();
        model.transformer = Dimensions {
            width: get_count("d_model", 256)? as usize,
            heads: heads as usize,
            feed_forward: feed_forward as usize,
            dropout: config.get("dropout").as_f64().unwrap_or(0.1),
            ..Dimensions::default()
        };
        model.backbone = pytorch::infer_backbone(config.path, &imported, config.is_dilated())?;
        config.check_backbone(&json!(model.backbone))?;
        model.neck = (model.neck.with("inputs", input_count))
            .with("extra_levels", get_count("num_feature_levels", 4)? - input_count);
        model.encoder = model.encoder.with("layers", get_count("encoder_layers", 6)?);
        let query_key = if is_two_stage { "two_stage_num_proposals" } else { "num_queries" };
        model.decoder = (model.decoder.with("layers", layer_count))
            .with("queries", get_count(query_key, 300)?)
            .with("refine_boxes", config.get("with_box_refine") == true)
            .with("shared_heads", has_shared_heads)
            .with("proposals", is_two_stage)
            .with("objectness", is_two_stage);
        let sublayers = &mut model.sublayers;
        sublayers.encoder_self_attention = (Part::new("deformable"))
            .with("points", get_count("encoder_n_points", 4)?)
            .with("heads", if encoder_heads == heads { 0 } else { encoder_heads });
        sublayers.cross_attention =
            Part::new("deformable").with("points", get_count("decoder_n_points", 4)?);
        Ok((model, imported))
    }

    fn export_model(&self, model: &Value, mut tensors: Tensors) -> Result<(Value, Tensors)> {
        let (dimensions, decoder, neck) =
            (&model["transformer"], &model["decoder"], &model["neck"]);
        let to_count = |value: &Value| value.as_i64().unwrap_or_default();
        let mut exported = Tensors::new();
        for (name, tensor) in tensors.extract_if(.., |name, _| name.starts_with("backbone.")) {
            exported.insert(
                transformers_names::export_name(&name, false),
                pytorch::export_tensor(&name, &tensor)?,
            );
        }
        export_heads(decoder, &mut tensors, &mut exported)?;
        if let [Some(positions), Some(content)] = QUERY_TABLE.1.map(|name| tensors.remove(name)) {
            exported.insert(QUERY_TABLE.0.into(), Tensor::cat(&[positions, content], 1)?);
        }
        // Only training uses the other groups of queries.
        tensors.retain(|name, _| {
            !name.starts_with("decoder.groups.") || name.starts_with(OBJECTNESS_PREFIX)
        });
        exported.extend(NAMES.export_tensors(tensors)?);

        let encoder_attention = &model["sublayers"]["encoder_self_attention"];
        let (is_dilated, input_count) =
            (model["backbone"]["dilated"] == true, to_count(&neck["inputs"]));
        let config = json!({
            "backbone_config": {
                "model_type": "timm_backbone",
                "backbone": format!("resnet{}", model["backbone"]["depth"]),
                "use_pretrained_backbone": false,
                "out_indices": Vec::from_iter(5 - input_count..5),
                "output_stride": is_dilated.then_some(16),
            },
            "dilation": is_dilated,
            "num_feature_levels": input_count + to_count(&neck["extra_levels"]),
            "d_model": dimensions["width"],
            "dropout": dimensions["dropout"],
            "encoder_layers": model["encoder"]["layers"],
            "decoder_layers": decoder["layers"],
            "encoder_attention_heads": if encoder_attention["heads"] == 0 { &dimensions["heads"] } else { &encoder_attention["heads"] },
            "decoder_attention_heads": dimensions["heads"],
            "encoder_ffn_dim": dimensions["feed_forward"],
            "decoder_ffn_dim": dimensions["feed_forward"],
            "encoder_n_points": encoder_attention["points"],
            "decoder_n_points": model["sublayers"]["cross_attention"]["points"],
            "num_queries": decoder["queries"],
            "two_stage_num_proposals": decoder["queries"],
            "two_stage": decoder["proposals"],
            // transformers has no second stage without refinement.
            "with_box_refine": decoder["refine_boxes"] == true || decoder["proposals"] == true,
        });
        Ok((config, exported))
    }
}

/// Moves the heads of each layer and of the first stage from `tensors` to `imported`, and returns
/// whether all layers have the same ones. transformers may save only one copy of tied heads.
fn import_heads(
    config: &ConfigFile,
    tensors: &mut Tensors,
    layer_count: i64,
    is_two_stage: bool,
    imported: &mut Tensors,
) -> Result<bool> {
    let mut layers: Vec<Tensors> = Vec::new();
    for index in 0..layer_count + i64::from(is_two_stage) {
        let mut heads = Tensors::new();
        for (list, infix, module) in HEADS {
            let [outer, inner] = ["", "model.decoder."]
                .map(|root| take_module(tensors, &format!("{root}{list}.{index}.{infix}")));
            if !outer.is_empty() && !inner.is_empty() && !are_equal(&outer, &inner)? {
                return Err(config.create_error(format!(
                    "the weights `{list}` and `model.decoder.{list}` must be tied, but they differ"
                )));
            }
            let mut head = if outer.is_empty() { inner } else { outer };
            if head.is_empty() {
                head = take_module(&mut layers.first().cloned().unwrap_or_default(), module);
            }
            insert_module(&mut heads, module, head);
        }
        layers.push(heads);
    }
    for (name, tensor) in layers.pop_if(|_| is_two_stage).unwrap_or_default() {
        // Only the first logit ranks the proposals.
        let tensor = if name.starts_with("class_head.") {
            tensor.narrow(0, 0, 1)?.force_contiguous()?
        } else {
            tensor
        };
        imported.insert(format!("{OBJECTNESS_PREFIX}{name}"), tensor);
    }
    let is_shared = layers.iter().try_fold(true, |is_shared, heads| {
        are_equal(heads, &layers[0]).map(|is_equal| is_shared && is_equal)
    })?;
    for (index, heads) in layers.into_iter().enumerate() {
        insert_module(
            imported,
            &if is_shared { "decoder.".into() } else { format!("decoder.layers.{index}.") },
            heads,
        );
    }
    Ok(is_shared)
}

/// The inverse of [`import_heads`]. It writes every copy of tied heads.
fn export_heads(decoder: &Value, tensors: &mut Tensors, exported: &mut Tensors) -> Result<()> {
    let is_two_stage = decoder["proposals"] == true;
    for (list, infix, module) in HEADS {
        let shared = take_module(tensors, &format!("decoder.{module}"));
        let take_layer = |index| match shared.is_empty() {
            true => take_module(tensors, &format!("decoder.layers.{index}.{module}")),
            false => shared.clone(),
        };
        let mut heads: Vec<_> =
            (0..decoder["layers"].as_u64().unwrap_or_default()).map(take_layer).collect();
        if is_two_stage {
            let mut first_stage = take_module(tensors, &format!("{OBJECTNESS_PREFIX}{module}"));
            for (name, tensor) in &mut first_stage {
                // The objectness logit is padded to the number of classes.
                let row_count = heads[0].get(name).map_or(Ok(0), |head| head.dim(0))?;
                *tensor = tensor.pad_with_zeros(0, 0, row_count.saturating_sub(tensor.dim(0)?))?;
            }
            heads.push(first_stage);
        }
        let is_in_decoder =
            is_two_stage || (list == "bbox_embed" && decoder["refine_boxes"] == true);
        for (index, head) in heads.into_iter().enumerate() {
            for root in [""].into_iter().chain(is_in_decoder.then_some("model.decoder.")) {
                insert_module(exported, &format!("{root}{list}.{index}.{infix}"), head.clone());
            }
        }
    }
    Ok(())
}

fn are_equal(a: &Tensors, b: &Tensors) -> Result<bool> {
    let list_values = |tensors: &Tensors| {
        let read = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
        tensors.values().map(read).collect::<candle_core::Result<Vec<_>>>()
    };
    Ok(a.keys().eq(b.keys()) && list_values(a)? == list_values(b)?)
}

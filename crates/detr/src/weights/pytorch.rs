//! What the PyTorch implementations of DETR share: their tensor layouts, and the inference of a
//! model's settings from its tensors.

use super::Weights;
use crate::blueprint::Blueprint;
use crate::coco_classes;
use crate::config::ModelConfig;
use crate::error::{Error, Result};
use candle_core::Tensor;
use detr_core::Part;
use detr_data::Task;
use detr_transformer::{Dimensions, NormPlacement};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

/// The settings that cannot be inferred from a model's tensors.
pub struct ExplicitSettings {
    pub heads: usize,
    pub dilated: bool,
}

/// Converts the tensors of a PyTorch DETR to the built-in parts: renames them, makes kernels
/// channels-last, and turns 1x1 convolutions outside the backbone into linear layers.
pub fn import_tensors(
    tensors: BTreeMap<String, Tensor>,
    rename: fn(&str) -> String,
) -> Result<BTreeMap<String, Tensor>> {
    let tensors =
        tensors.into_par_iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
    let convert = |(name, tensor): (String, Tensor)| {
        let tensor = match *tensor.dims() {
            [outputs, inputs, 1, 1] if !name.starts_with("backbone.") => {
                tensor.reshape((outputs, inputs))?
            }
            [_, _, _, _] => detr_nn::ops::to_channels_last(&tensor)?,
            _ => tensor,
        };
        Ok((name, tensor))
    };
    tensors.map(|(name, tensor)| (rename(&name), tensor)).map(convert).collect()
}

/// Splits each `in_proj_weight` and `in_proj_bias` of PyTorch's `MultiheadAttention` into those of
/// `q_proj`, `k_proj` and `v_proj`.
pub fn split_input_projections(
    mut tensors: BTreeMap<String, Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    for (name, tensor) in
        Vec::from_iter(tensors.extract_if(.., |name, _| name.contains("in_proj_")))
    {
        for (projection, rows) in ["q_proj.", "k_proj.", "v_proj."].iter().zip(tensor.chunk(3, 0)?)
        {
            tensors.insert(name.replace("in_proj_", projection), rows.force_contiguous()?);
        }
    }
    Ok(tensors)
}

/// Converts the parameter `name` back to PyTorch's layout: the inverse of [`import_tensors`].
pub fn export_tensor(name: &str, tensor: &Tensor) -> Result<Tensor> {
    let is_pointwise = name == "projection.weight" || name.ends_with("adapter.weight");
    Ok(match *tensor.dims() {
        [outputs, inputs] if is_pointwise => tensor.reshape((outputs, inputs, 1, 1))?,
        [_, _, _, _] => tensor.permute((0, 3, 1, 2))?.contiguous()?,
        _ => tensor.clone(),
    })
}

/// Returns the paper's mask head for a transformer of this `width`.
pub fn create_mask_head(width: usize) -> Part {
    Part::new("fpn")
        .with("channels", [2, 4, 8, 16].map(|divisor| (width / divisor) as i64).to_vec())
}

/// Infers the ResNet of `tensors`, which have this project's names and were read from `path`.
pub fn infer_backbone(
    path: &Path,
    tensors: &BTreeMap<String, Tensor>,
    dilated: bool,
) -> Result<Part> {
    let has_block =
        |index: &usize| tensors.contains_key(&format!("backbone.layer3.{index}.conv1.weight"));
    let is_bottleneck = tensors.contains_key("backbone.layer1.0.conv3.weight");
    let depth = match (is_bottleneck, (0..).take_while(has_block).count()) {
        (false, 2) => 18,
        (false, 6) => 34,
        (true, 6) => 50,
        (true, 23) => 101,
        _ => {
            let reason = "its backbone is not a ResNet-18, 34, 50 or 101";
            return Err(detr_data::Error::file(path, reason).into());
        }
    };
    Ok(Part::new("resnet").with("depth", depth).with("dilated", dilated))
}

/// Infers the blueprint of `tensors`, which have this project's names and were read from `path`.
pub fn infer_weights(
    path: &Path,
    tensors: BTreeMap<String, Tensor>,
    ExplicitSettings { heads, dilated }: ExplicitSettings,
) -> Result<Weights> {
    let has_tensor = |name: &str| tensors.contains_key(name);
    let get_dims = |name: &str| {
        tensors.get(name).and_then(|tensor| tensor.dims2().ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "{} does not hold a DETR: it has no matrix for `{name}`",
                path.display()
            ))
        })
    };
    let count_layers = |stack: &str| {
        (0..)
            .take_while(|index| has_tensor(&format!("{stack}.layers.{index}.ffn.fc1.weight")))
            .count() as i64
    };
    let (logit_count, width) = get_dims("decoder.class_head.weight")?;
    let mut model = ModelConfig {
        transformer: Dimensions {
            width,
            heads,
            feed_forward: get_dims("decoder.layers.0.ffn.fc1.weight")?.0,
            norm: if has_tensor("encoder.norm.weight") {
                NormPlacement::Pre
            } else {
                NormPlacement::Post
            },
            ..Dimensions::default()
        },
        backbone: infer_backbone(path, &tensors, dilated)?,
        position: Part::new(if has_tensor("position.rows.table") { "learned" } else { "sine" }),
        encoder: Part::new("transformer").with("layers", count_layers("encoder")),
        decoder: Part::new("transformer")
            .with("layers", count_layers("decoder"))
            .with("queries", get_dims("decoder.queries.table")?.0 as i64),
        masks: has_tensor("masks.exit.weight").then(|| create_mask_head(width)),
        ..ModelConfig::default()
    };
    super::descendants::infer_settings(&mut model, has_tensor);
    let has_no_object = !model.decoder.settings.contains_key("scoring");
    let categories =
        coco_classes::create_categories(logit_count.saturating_sub(has_no_object.into()));
    let task = match (categories.len(), &model.masks) {
        (coco_classes::PANOPTIC_CLASS_COUNT, Some(_)) => Task::Panoptic,
        (_, Some(_)) => Task::Instances,
        (_, None) => Task::Boxes,
    };
    Ok(Weights { blueprint: Blueprint { model, task, categories, ..Blueprint::coco() }, tensors })
}

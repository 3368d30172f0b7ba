//! The initial parameters of a training run.

use super::{TensorFile, Weights, check_load_report, locate};
use crate::blueprint::Blueprint;
use crate::config::PartConfigs;
use crate::error::{Error, Result};
use crate::finite::check_finite;
use crate::model::Detr;
use crate::parts::Parts;
use crate::prefixes::{BACKBONE, get_part_prefix};
use crate::settings::ChangedSetting;
use candle_core::Tensor;
use detr_backbone::BackboneConfig;
use detr_core::format_truncated_list;
use detr_data::match_classes;
use detr_nn::{LoadReport, Params, Transfer};
use std::collections::{BTreeMap, BTreeSet};

/// The source of a new run's parameters.
pub enum Initialisation {
    /// Random initialisation of every parameter.
    Scratch,
    /// The pretrained weights that the backbone's config names, if any; random for the other parts.
    PretrainedBackbone,
    /// A checkpoint's tensors, which must match the model exactly.
    Checkpoint(BTreeMap<String, Tensor>),
    /// A trained model, adapted to the new classes and number of queries. A setting that makes the
    /// new model another architecture is an error.
    TrainedModel {
        /// The trained model.
        weights: Box<Weights>,
        /// Whether the class head keeps the rows of classes with the same name.
        keep_classes: bool,
    },
    /// Like [`Initialisation::TrainedModel`], for another architecture: tensors of the same name and
    /// shape are copied, and the notes list the rest. A replaced backbone is initialised as under
    /// [`Initialisation::PretrainedBackbone`].
    AlteredModel {
        /// The trained model.
        weights: Box<Weights>,
        /// Whether the class head keeps the rows of classes with the same name.
        keep_classes: bool,
    },
}

/// A model that is ready to train.
pub struct InitialisedModel {
    /// The model, whose parameters are in the [`Params`] that it was built with.
    pub model: Detr,
    /// Messages for the user on which parameters were copied and which are new.
    pub notes: Vec<String>,
}

impl Initialisation {
    /// Builds the model with empty `params`. A tensor that should match and does not is an error.
    pub fn build(
        self,
        blueprint: &Blueprint,
        parts: &Parts,
        params: &Params,
    ) -> Result<InitialisedModel> {
        let build_model = |params: Params| blueprint.build(parts, params.builder());
        let backbone = parts.backbones.parse_config(&blueprint.model.backbone)?;
        match (self, backbone.pretrained()) {
            (Self::Scratch, _) | (Self::PretrainedBackbone, None) => {
                Ok(InitialisedModel { model: build_model(params.clone())?, notes: Vec::new() })
            }
            (Self::Checkpoint(tensors), _) => {
                let model = build_model(params.clone().with_values(tensors))?;
                check_load_report(&params.get_load_report())?;
                Ok(InitialisedModel { model, notes: Vec::new() })
            }
            (Self::PretrainedBackbone, Some(source)) => {
                let note = load_backbone(&*backbone, &source, params)?;
                let model = build_model(params.clone())?;
                let mut report = params.get_load_report();
                report.missing.retain(|name| get_part_prefix(name) == BACKBONE);
                check_load_report(&report)?;
                Ok(InitialisedModel { model, notes: vec![note] })
            }
            (Self::TrainedModel { weights, keep_classes }, _) => {
                let changes = blueprint.model.list_changes(&weights.blueprint.model, parts)?;
                if !changes.is_empty() {
                    return Err(Error::Invalid(format!(
                        "the weights are of another model: {}",
                        format_truncated_list(changes, 20)
                    )));
                }
                transfer_weights(*weights, keep_classes, blueprint, parts, params)
            }
            (Self::AlteredModel { weights, keep_classes }, _) => {
                transfer_weights(*weights, keep_classes, blueprint, parts, params)
            }
        }
    }
}

/// Loads the pretrained weights of `backbone` from `source` into `params`, and returns a note on it.
fn load_backbone(backbone: &dyn BackboneConfig, source: &str, params: &Params) -> Result<String> {
    let file = TensorFile::read(&locate::find_weight_file(source, false)?)?;
    check_finite(&file.tensors)?;
    let tensors = backbone.convert_pretrained(file.tensors)?.into_iter();
    let tensors = tensors.map(|(name, tensor)| (format!("{BACKBONE}.{name}"), tensor));
    params.clone().with_pytorch_values(tensors.collect());
    Ok(format!("the backbone starts from {source}"))
}

/// Builds `blueprint`, and initialises it from the tensors of `weights` that match it.
fn transfer_weights(
    weights: Weights,
    keep_classes: bool,
    blueprint: &Blueprint,
    parts: &Parts,
    params: &Params,
) -> Result<InitialisedModel> {
    // If the weights match their own blueprint, every later mismatch is due to a changed setting.
    weights.validate(parts)?;
    let Weights { blueprint: trained, mut tensors } = weights;
    let changes = blueprint.model.list_changes(&trained.model, parts)?;
    let mut notes: Vec<_> = changes.iter().map(ToString::to_string).collect();

    let (trained_configs, configs) =
        (trained.model.parse_parts(parts)?, blueprint.model.parse_parts(parts)?);
    let class_head: Vec<_> = tensors
        .extract_if(.., |name, _| trained_configs.get_transfer(name) == Transfer::RowsByClass)
        .collect();
    tensors.retain(|name, _| trained_configs.get_transfer(name) != Transfer::TrainingOnly);
    if changes.iter().any(ChangedSetting::replaces_backbone)
        && let Some(source) = configs.backbone.pretrained()
    {
        tensors.retain(|name, _| get_part_prefix(name) != BACKBONE);
        notes.push(load_backbone(&*configs.backbone, &source, params)?);
    }
    let model = blueprint.build(parts, params.clone().with_values(tensors).builder())?;
    notes.extend(copy_resized_tables(&configs, params)?);

    let sources = if keep_classes && !changes.iter().any(ChangedSetting::replaces_class_head) {
        match_classes(&blueprint.categories, &trained.categories)
    } else {
        Vec::new()
    };
    let copied_count = copy_class_rows(&class_head, &sources, trained.categories.len(), params)?;
    notes.push(format!(
        "the class head keeps {copied_count} of its {} classes, by name",
        blueprint.categories.len()
    ));
    Ok(InitialisedModel { model, notes })
}

/// Copies the leading rows of each embedding table whose row count changed. Returns notes on those,
/// and on every other tensor that did not match.
fn copy_resized_tables(configs: &PartConfigs, params: &Params) -> Result<Vec<String>> {
    let LoadReport { mut missing, mut mismatched, unexpected } = params.get_load_report();
    let (values, mut notes) = (params.values(), Vec::new());
    let tables = mismatched.extract_if(.., |(name, trained, shape)| {
        configs.get_transfer(name) == Transfer::LeadingRows
            && trained.dims().get(1..) == shape.dims().get(1..)
    });
    for (name, trained, shape) in tables {
        let (trained_count, row_count) = (trained.dim(0)?, shape.dim(0)?);
        let copied_count = trained_count.min(row_count);
        copy_rows(&trained.narrow(0, 0, copied_count)?, &values[&name], 0)?;
        notes.push(format!(
            "{name} has {row_count} rows, and keeps {copied_count} of the {trained_count} trained ones"
        ));
    }
    missing.retain(|name| configs.get_transfer(name) != Transfer::RowsByClass);
    let reshaped = mismatched.into_iter().map(|(name, ..)| name).collect();
    let groups = [("new", missing), ("new, in another shape", reshaped), ("not used", unexpected)];
    for (label, names) in groups.iter().filter(|(_, names)| !names.is_empty()) {
        notes.push(format!("{label}: {} ({} tensors)", list_modules(names, &values), names.len()));
    }
    Ok(notes)
}

/// Lists `names` by their shortest prefixes that no other parameter of the model shares.
fn list_modules(names: &[String], parameters: &BTreeMap<String, Tensor>) -> String {
    let listed: BTreeSet<_> = names.iter().collect();
    let others: Vec<_> = parameters.keys().filter(|name| !listed.contains(name)).collect();
    let shorten = |name: &String| {
        let mut prefixes = name.match_indices('.').map(|(index, _)| &name[..=index]);
        let prefix = prefixes.find(|prefix| !others.iter().any(|other| other.starts_with(prefix)));
        prefix.map_or(name.clone(), |prefix| format!("{prefix}*"))
    };
    format_truncated_list(names.iter().map(shorten).collect::<BTreeSet<_>>(), 50)
}

/// Copies row `sources[class]` of each `trained` tensor to row `class` of its parameter, and row
/// `no_object_row` to the row after those. Returns the number of classes copied.
fn copy_class_rows(
    trained: &[(String, Tensor)],
    sources: &[Option<usize>],
    no_object_row: usize,
    params: &Params,
) -> Result<usize> {
    let (values, mut copied_count) = (params.values(), 0);
    for (name, rows) in trained.iter().filter(|_| sources.iter().any(Option::is_some)) {
        let Some(head) =
            values.get(name).filter(|head| head.dims().get(1..) == rows.dims().get(1..))
        else {
            continue;
        };
        let all_sources = sources.iter().copied().chain([Some(no_object_row)]);
        for (row, source) in all_sources.enumerate().take(head.dim(0)?) {
            if let Some(source) = source.filter(|&source| source < rows.dims()[0]) {
                copy_rows(&rows.narrow(0, source, 1)?, head, row)?;
            }
        }
        copied_count = sources.iter().flatten().count();
    }
    Ok(copied_count)
}

/// Overwrites the rows of `destination` from `offset` on with `rows`.
fn copy_rows(rows: &Tensor, destination: &Tensor, offset: usize) -> Result<()> {
    let rows = rows.to_dtype(destination.dtype())?.to_device(destination.device())?;
    Ok(destination.slice_set(&rows.contiguous()?, 0, offset)?)
}

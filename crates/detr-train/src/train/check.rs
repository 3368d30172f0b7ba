//! Compares a device's optimised kernels with the reference implementations on the CPU.

use crate::recipe::Recipe;
use crate::train::batch::BatchLoader;
use crate::train::lab::Lab;
use crate::train::learner::Learner;
use anyhow::Result;
use candle_core::Device;
use detr_nn::check::{self, Comparison, RelativeErrors, Tolerance};
use detr_nn::ops::with_reference_implementations;
use detr_nn::runtime::{Precision, with_precision};
use serde::Serialize;

const STEP_COUNT: usize = 3;

/// The result of one comparison.
#[derive(Debug, Serialize)]
pub struct CheckResult {
    /// What was run.
    pub name: String,
    /// The relative error of an op's output, or the largest of the training steps' losses.
    pub forward: f64,
    /// The largest relative error of an op's gradients, or that of the first step's gradient norm.
    pub backward: f64,
    /// Whether both errors are within tolerance.
    pub ok: bool,
    /// The message of a call that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl CheckResult {
    fn new(
        name: &str,
        precision: Precision,
        errors: Result<RelativeErrors, String>,
        ok: bool,
    ) -> Self {
        let name = if precision == Precision::Exact {
            name.into()
        } else {
            format!("{name}, in {precision:?}")
        };
        let RelativeErrors { forward, backward } =
            errors.clone().unwrap_or(RelativeErrors { forward: f64::NAN, backward: f64::NAN });
        Self { name, forward, backward, ok, error: errors.err() }
    }
}

/// Compares every op, forward and backward, and the optimiser's step.
pub fn compare_ops(device: &Device, precision: Precision) -> Vec<CheckResult> {
    let to_check =
        |Comparison { name, errors, is_ok, .. }| CheckResult::new(&name, precision, errors, is_ok);
    check::compare_ops(device, precision, |_| true).into_iter().map(to_check).collect()
}

/// Compares a few training steps of the `shapes` model: with each ablation, a ResNet, each mask
/// head, and gradient checkpointing.
pub fn compare_training(lab: &Lab, device: &Device, precision: Precision) -> Vec<CheckResult> {
    // Random image sizes exercise padding, and dropout exercises its random masks.
    let common_settings = [
        "model.transformer.dropout=0.1",
        "train.augment=paper",
        "optimizer.rate=1e-5",
        "pictures.short_side=32",
    ];
    let resnet_settings = [
        "model.backbone.kind=resnet",
        "model.backbone.depth=18",
        "model.backbone.dilated=true",
        "model.transformer.norm=pre",
    ];
    let small_vit_settings =
        ["model.backbone={width=32,head_width=16,outputs=[1,2],positions=4,windows=2}"];
    let ablations = lab.ablations.iter().map(|(name, _)| {
        let settings = if name == "dinov2" { &small_vit_settings[..] } else { &[] };
        (name.as_str(), lab.recipe("shapes", &[name], &[&common_settings, settings].concat()))
    });
    let other_variants = [
        ("a pre-norm ResNet-18 DC5", "shapes", &resnet_settings[..]),
        ("attention masks", "shapes-panoptic", &["model.masks.maps=attention"]),
        ("box-guided masks", "shapes-panoptic", &["model.masks.maps=box"]),
        ("gradient checkpointing", "shapes", &["train.gradient_checkpointing=true"]),
        ("Muon", "shapes", &["optimizer.kind=muon"]),
    ];
    let recipes = ablations.chain(other_variants.map(|(name, recipe, settings)| {
        (name, lab.recipe(recipe, &[], &[&common_settings, settings].concat()))
    }));
    // Rounding may flip a ReLU, or with less precision a close match, after which the runs diverge.
    let tolerance = if precision == Precision::Exact {
        Tolerance { forward: 1e-2, backward: 1e-2 }
    } else {
        Tolerance { forward: 5e-2, backward: 0.3 }
    };
    let compare_recipe = |(name, recipe): (&str, Result<Recipe>)| {
        let errors = with_precision(precision, || compare_steps(lab, &recipe?, device));
        let ok = errors.as_ref().is_ok_and(|errors| errors.is_within(tolerance));
        CheckResult::new(
            &format!("{STEP_COUNT} steps of {name}"),
            precision,
            errors.map_err(|error| format!("{error:#}")),
            ok,
        )
    };
    recipes.map(compare_recipe).collect()
}

fn compare_steps(lab: &Lab, recipe: &Recipe, device: &Device) -> Result<RelativeErrors> {
    let dataset = lab.open_data(recipe)?.training()?.dataset;
    let run_steps = |device: &Device| -> Result<Vec<_>> {
        let mut learner = Learner::from_scratch(lab, recipe, dataset.categories(), device)?;
        let loader = BatchLoader::new(recipe, &lab.transforms, device)?;
        (0..STEP_COUNT)
            .map(|step| learner.step(&[loader.load(&*dataset, &[2 * step, 2 * step + 1], 0)?], 1.0))
            .collect()
    };
    let (actual, expected) =
        (run_steps(device)?, with_reference_implementations(|| run_steps(&Device::Cpu))?);
    let forward = actual
        .iter()
        .zip(&expected)
        .map(|(actual, expected)| (actual.loss / expected.loss - 1.0).abs())
        .fold(0.0, f64::max);
    Ok(RelativeErrors {
        forward,
        backward: (actual[0].gradient_norm / expected[0].gradient_norm - 1.0).abs(),
    })
}

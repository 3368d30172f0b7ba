//! Rejects a model or a batch that cannot fit in memory, before it is allocated.

mod estimate;
mod limit;

pub use limit::{read_memory_limit, read_resident_bytes};

use crate::recipe::Recipe;
use crate::train::lab::Lab;
use crate::train::learner::Learner;
use anyhow::{Error, Result, ensure};
use candle_core::{Device, Shape};
use detr::Initialisation;
use detr_data::Dataset;
use detr_nn::list_shapes;
use detr_nn::runtime::is_out_of_memory;
use estimate::estimate_step_bytes;
use indicatif::HumanBytes;

/// A weight, its gradient and two optimiser state tensors, as AdamW has, in f32.
const BYTES_PER_PARAMETER: f64 = 16.0;

/// Like [`Learner::new`], but rejects a model, or on a CPU a step over `dataset`, that needs more
/// memory than the process may use. A GPU reports its own limit with an error.
pub fn build_learner_within_limit(
    lab: &Lab,
    recipe: &Recipe,
    dataset: &dyn Dataset,
    initialization: Initialisation,
    device: &Device,
) -> Result<Learner> {
    let limit = read_memory_limit();
    let parameter_bytes = check_parameter_memory(lab, recipe, dataset.categories(), limit)?;
    let learner = Learner::new(lab, recipe, dataset.categories(), initialization, device)?;
    if device.is_cpu() {
        let query_count = recipe.model.count_training_queries(&lab.parts)?;
        // The probe's forward passes must not change batch normalisation statistics.
        let (required_bytes, size) = learner.params.preserve_buffers(|| {
            estimate_step_bytes(
                &learner.model,
                recipe,
                query_count,
                dataset,
                limit - parameter_bytes,
            )
        })?;
        let required_bytes = required_bytes + parameter_bytes;
        ensure!(
            required_bytes <= limit,
            "a training step on images of up to {size} needs about {}, but {} of memory is available; {}",
            HumanBytes(required_bytes as u64),
            HumanBytes(limit as u64),
            format_memory_advice(recipe)
        );
    }
    Ok(learner)
}

/// Returns the bytes that the parameters need in training, or an error if those exceed `limit`.
pub fn check_parameter_memory(
    lab: &Lab,
    recipe: &Recipe,
    categories: &[detr_core::Category],
    limit: f64,
) -> Result<f64> {
    // Any error of the model is reported when it is built with real parameters.
    let (_, shapes) = list_shapes(|vb| recipe.to_blueprint(categories).build(&lab.parts, vb));
    let count_values = |shape: &Shape| shape.dims().iter().map(|&dim| dim as f64).product::<f64>();
    let count: f64 = shapes.values().map(count_values).sum();
    let required_bytes = BYTES_PER_PARAMETER * count;
    ensure!(
        required_bytes <= limit,
        "the model's {count} parameters need {} to train, but {} of memory is available; \
         lower `model.transformer.width`, `model.transformer.feed_forward` or the `layers`",
        HumanBytes(required_bytes as u64),
        HumanBytes(limit as u64)
    );
    Ok(required_bytes)
}

/// Adds the batch size, the image size and the settings that save memory to an out-of-memory error.
pub fn explain_out_of_memory(error: Error, recipe: &Recipe) -> Error {
    if !is_out_of_memory(&error) {
        return error;
    }
    error.context(format!(
        "the GPU is out of memory, and any checkpoint is intact; {}",
        format_memory_advice(recipe)
    ))
}

fn format_memory_advice(recipe: &Recipe) -> String {
    let (train, short_side) = (&recipe.train, recipe.image_size.short_side);
    let suggestions = [
        (
            train.batch_size > 1,
            "lower `--batch-size` and raise `--set train.accumulate=N` by the same factor",
        ),
        (true, "lower `--image-size`"),
        (!train.bf16, "on a GPU use `--precision bf16`"),
        (!train.gradient_checkpointing, "use `--set train.gradient_checkpointing=true`"),
        (true, "lower `model.decoder.queries`"),
    ];
    let suggestions: Vec<_> =
        suggestions.iter().filter(|(applies, _)| *applies).map(|(_, text)| *text).collect();
    format!(
        "the batch size is {} and the image size is {short_side}, so {}",
        train.batch_size,
        suggestions.join(", or ")
    )
}

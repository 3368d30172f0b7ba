//! The memory of a training step on a CPU, extrapolated from forward passes on small images.

use super::limit::read_resident_bytes;
use crate::recipe::Recipe;
use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use detr::{Detr, Output};
use detr_core::{Seed, Size, Target};
use detr_data::{Dataset, DatasetStats};
use detr_nn::{FeatureMap, Pass, Query};
use rayon::prelude::*;

/// An input pixel in f32, for the current step and the prefetched one.
const INPUT_BYTES_PER_PIXEL: f64 = 24.0;
/// Upper bounds on activations. A step that fits within these is not measured.
const MAX_BYTES_PER_PIXEL: f64 = 4096.0;
const MAX_BYTES_PER_QUERY: f64 = 262_144.0;
/// The peak in the backward pass, relative to the activations that the forward pass keeps.
const BACKWARD_FACTOR: f64 = 1.15;
/// The sides of the two square probe images.
const PROBE_SIDES: [usize; 2] = [64, 128];
const PROBE_BATCH_SIZE: usize = 4;
/// The growth of the resident set over which a probe is averaged.
const PROBE_GROWTH_BYTES: f64 = 48e6;
const MAX_PROBE_PASS_COUNT: usize = 4096;

/// Estimates the bytes of a step on the largest image of `dataset`, whose size it also returns.
/// Activations are left out where they certainly fit in `limit`.
pub fn estimate_step_bytes(
    model: &Detr,
    recipe: &Recipe,
    query_count: usize,
    dataset: &dyn Dataset,
    limit: f64,
) -> (f64, Size) {
    let sizes = (0..dataset.len()).into_par_iter().map(|index| {
        recipe.model.input.compute_input_size(recipe.image_size, dataset.record(index).size)
    });
    let size = sizes.max_by_key(|size| size.area()).unwrap_or_default();
    let (pixel_count, train) = (size.area() as f64, &recipe.train);
    let [micro_batch_size, step_batch_size] = [1, train.accumulation_count]
        .map(|count| (count * train.batch_size).min(dataset.len()) as f64);
    let input_bytes = step_batch_size * pixel_count * INPUT_BYTES_PER_PIXEL;
    let max_activation_bytes =
        MAX_BYTES_PER_PIXEL * pixel_count + MAX_BYTES_PER_QUERY * query_count as f64;
    if input_bytes + micro_batch_size * max_activation_bytes <= limit {
        return (input_bytes, size);
    }
    let mask_count = model
        .mask_head
        .as_ref()
        .map_or(0, |_| DatasetStats::compute(dataset).object_count / dataset.len().max(1));
    // A model that fails on the probe images gets its error, if any, from the first step.
    let uses_checkpointing = train.gradient_checkpointing;
    let image_bytes = Probe { model, mask_count, uses_checkpointing, outputs: Vec::new() }
        .extrapolate_bytes(pixel_count)
        .unwrap_or(0.0);
    (input_bytes + BACKWARD_FACTOR * micro_batch_size * image_bytes, size)
}

/// Runs forward passes and keeps their graphs, so that the resident set grows by their activations.
struct Probe<'a> {
    model: &'a Detr,
    /// The number of masks per image.
    mask_count: usize,
    uses_checkpointing: bool,
    outputs: Vec<(Output, Option<Tensor>)>,
}

impl Probe<'_> {
    /// Returns the bytes of the activations of one image of `pixel_count` pixels. They are linear in the batch size and,
    /// since attention is tiled, in the pixel count.
    fn extrapolate_bytes(&mut self, pixel_count: f64) -> Result<f64> {
        let [small, large] = PROBE_SIDES;
        // The first passes consume the free memory that the allocator has cached.
        self.measure_pass_bytes(large, 1)?;
        let base_bytes = self.measure_pass_bytes(small, 1)?;
        let bytes_per_pixel = (self.measure_pass_bytes(large, 1)? - base_bytes)
            / (large.pow(2) - small.pow(2)) as f64;
        let small_image_bytes = (self.measure_pass_bytes(small, PROBE_BATCH_SIZE)? - base_bytes)
            / (PROBE_BATCH_SIZE - 1) as f64;
        Ok(small_image_bytes + bytes_per_pixel * (pixel_count - small.pow(2) as f64))
    }

    /// Returns the mean growth of the resident set for a pass over `batch_size` square images of `side` pixels.
    fn measure_pass_bytes(&mut self, side: usize, batch_size: usize) -> Result<f64> {
        let pixels = vec![128; 3 * side * side];
        let input = FeatureMap::from_pictures(
            &vec![(&pixels[..], Size::new(side, side)); batch_size],
            &Device::Cpu,
        )?;
        let to_query = |mask_index| Query { image: mask_index / self.mask_count, index: 0 };
        let queries: Vec<_> = (0..batch_size * self.mask_count).map(to_query).collect();
        let targets = vec![Target::default(); batch_size];
        let read_size = || read_resident_bytes().context("the resident set size is unknown");
        let (start, mut growth, mut pass_count) = (read_size()?, 0.0, 0);
        while growth < PROBE_GROWTH_BYTES && pass_count < MAX_PROBE_PASS_COUNT {
            let pass = Pass::training(Seed(0), &targets);
            let output = self
                .model
                .forward(&input, &mut pass.with_gradient_checkpointing(self.uses_checkpointing))?;
            let masks = (!queries.is_empty())
                .then(|| self.model.predict_masks(&output, &queries))
                .transpose()?;
            self.outputs.push((output, masks));
            (growth, pass_count) = (read_size()? - start, pass_count + 1);
        }
        Ok(growth / pass_count as f64)
    }
}

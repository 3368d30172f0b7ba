//! The order in which training images are visited.

use crate::process::ProcessGroup;
use crate::recipe::Recipe;
use anyhow::{Result, ensure};
use detr_core::Seed;
use rand::seq::SliceRandom;
use std::ops::Range;

/// Selects the images of each step, like PyTorch's `DistributedSampler`. A step's global batch
/// depends only on the seed and the step, and each rank takes one shard of it.
pub struct Sampler {
    /// The number of images in a step, over all ranks.
    pub global_batch_size: usize,
    /// The number of images in one forward pass.
    pub micro_batch_size: usize,
    pub steps_per_epoch: usize,
    /// This rank's offsets in the global batch.
    shard: Range<usize>,
    seed: Seed,
    /// The image indices in the order of `epoch`.
    permutation: Vec<usize>,
    epoch: Option<usize>,
}

impl Sampler {
    /// The global batch size is the recipe's, whatever the number of ranks. If the ranks cannot
    /// share its micro-batches equally, there are more and smaller ones. On a single rank, a data
    /// set that is smaller than the global batch is used whole.
    pub fn new(image_count: usize, recipe: &Recipe, process_group: &ProcessGroup) -> Result<Self> {
        let world_size = process_group.world_size;
        let requested_size = recipe.train.batch_size * recipe.train.count_micro_batches();
        let micro_batch_count = recipe.train.count_micro_batches().next_multiple_of(world_size);
        ensure!(
            requested_size.is_multiple_of(micro_batch_count),
            "this run's {requested_size} images per step cannot be shared equally among {world_size} ranks; use another number of ranks"
        );
        ensure!(
            world_size == 1 || image_count >= requested_size,
            "{image_count} images do not fill a step of {requested_size} on {world_size} ranks; use fewer ranks or a smaller `--batch-size`"
        );
        let global_batch_size = requested_size.min(image_count);
        Ok(Self {
            global_batch_size,
            micro_batch_size: requested_size / micro_batch_count,
            steps_per_epoch: recipe.count_steps_per_epoch(image_count),
            shard: process_group.get_shard(global_batch_size),
            seed: Seed(recipe.seed).named("order"),
            permutation: vec![0; image_count],
            epoch: None,
        })
    }

    /// Returns the epoch, from 0, and this rank's image indices for step `step_index`, from 0.
    pub fn sample_indices(&mut self, step_index: usize) -> (usize, Vec<usize>) {
        let epoch = step_index / self.steps_per_epoch;
        if self.epoch.replace(epoch) != Some(epoch) {
            self.permutation = (0..self.permutation.len()).collect();
            self.permutation.shuffle(&mut self.seed.fold_in(epoch as u64).create_rng());
        }
        let offset = step_index % self.steps_per_epoch * self.global_batch_size;
        (epoch, self.permutation[offset..][self.shard.clone()].to_vec())
    }
}

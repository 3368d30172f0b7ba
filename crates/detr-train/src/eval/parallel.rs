//! Runs inference on many images in parallel, across threads and across ranks.

use crate::process::console::Console;
use crate::process::{CancellationToken, ProcessGroup};
use anyhow::{Result, ensure};
use detr::Predictor;
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Calls `process_image` with each index in `0..image_count` on this process's threads, and returns
/// the results in index order. The input size of `predictor` limits the number of images in flight.
pub fn map_images<T: Send>(
    image_count: usize,
    predictor: &Predictor,
    console: Console,
    process_image: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    // The ops of one large image already use all threads, and its activations take much memory.
    let images_per_thread = ((1 << 20) / predictor.resize.short_side.pow(2)).clamp(1, 64);
    let chunk_size = rayon::current_num_threads().min(16) * images_per_thread;
    let mut progress = console.start_progress("image", 0, image_count);
    let mut results = Vec::new();
    while results.len() < image_count {
        let chunk = results.len()..image_count.min(results.len() + chunk_size);
        results.par_extend(chunk.clone().into_par_iter().map(&process_image));
        progress.advance(chunk.len(), String::new());
    }
    results
}

/// Shards the indices `0..image_count` across the ranks of `process_group` and calls `process_image`
/// with each. Every rank receives all results, in index order.
pub fn map_images_across_ranks<T: Send + Serialize + DeserializeOwned>(
    image_count: usize,
    predictor: &Predictor,
    process_group: &ProcessGroup,
    cancellation: &CancellationToken,
    console: Console,
    process_image: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    process_group.map_shards(image_count, |shard| {
        let process_offset = |offset| {
            ensure!(!cancellation.is_cancelled(), "interrupted");
            process_image(shard.start + offset)
        };
        map_images(shard.len(), predictor, console, process_offset).into_iter().collect()
    })
}

//! Training: batches, the training step, the training loop and the files of a run.

pub mod batch;
pub mod check;
pub mod checkpoint;
pub mod data;
pub mod feature_cache;
pub mod image_keys;
pub mod lab;
pub mod learner;
pub mod manifest;
mod matching_diagnostics;
pub mod memory;
pub mod prepare;
pub mod run_directory;
pub mod run_writer;
mod sampler;
pub mod size;
pub mod trainer;

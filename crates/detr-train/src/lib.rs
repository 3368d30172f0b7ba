//! Trains, evaluates and ablates DETR: recipes, the optimiser, the training loop and the command line.
//!
//! A [`Lab`] is the registry of every part, recipe, ablation and study. Register your own in it and
//! call [`Lab::run`] to get the whole command line for them. Or write your own training loop around
//! a [`Learner`], which is a model with its criterion and [`Optimizer`]:
//!
//! ```
//! use detr_train::detr::candle_core::Device;
//! use detr_train::{Batch, Lab, Learner, anyhow};
//!
//! let lab = Lab::default();
//! let recipe = lab.recipe("shapes", &["no-encoder"], &["model.decoder.queries=8"])?;
//! let scenes = lab.open_data(&recipe)?.training()?.dataset;
//! let mut learner = Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu)?;
//!
//! let batch = [Batch::load(&*scenes, &[0, 1, 2, 3], &recipe, 0, &Device::Cpu)?];
//! let losses = (0..30).map(|_| Ok(learner.step(&batch, 1.0)?.loss)).collect::<anyhow::Result<Vec<_>>>()?;
//! assert!(losses[29] < losses[0]);
//! # Ok::<(), anyhow::Error>(())
//! ```

// Each module imports only those above it.
mod process;

pub mod recipe;

pub mod optim;

mod eval;

mod report;

mod train;

mod study;

mod cli;

pub use cli::workloads;
pub use detr;
pub use optim::Optimizer;
pub use recipe::Recipe;
pub use study::{ComparisonMetric, Study};
pub use train::batch::{Batch, BatchLoader};
pub use train::check;
pub use train::lab::Lab;
pub use train::learner::{DivergenceError, Learner, StepMetrics};
pub use train::size::{ModelSize, PartSize};
pub use {anyhow, detr_data, detr_loss, detr_matcher};

#[cfg(doctest)]
#[path = "../tests/suite/manual/snippets.rs"]
mod manual;

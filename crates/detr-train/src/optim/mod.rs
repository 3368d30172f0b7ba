//! Optimisers: the [`Optimizer`] trait, the built-in [`AdamW`] and [`Muon`], and what all of them share.
//!
//! An optimiser declares its state tensors and computes one parameter's update. Learning-rate
//! groups, the schedule, gradient clipping, the weights' moving average and checkpoints are the
//! same for all. This is SGD with momentum:
//!
//! ```
//! use detr_train::detr::candle_core::{Result, Tensor};
//! use detr_train::optim::{Optimizer, Parameter, StepOptions, Update};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Sgd {
//!     momentum: f64,
//! }
//!
//! impl Optimizer for Sgd {
//!     fn create_state(&self, _: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
//!         Ok(vec![("velocity", weight.zeros_like()?)])
//!     }
//!
//!     fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update> {
//!         let gradient = (parameter.gradient + (parameter.weight * options.weight_decay)?)?;
//!         let velocity = ((&parameter.state[0] * self.momentum)? + gradient)?;
//!         let weight = (parameter.weight - (&velocity * parameter.learning_rate)?)?;
//!         Ok(Update { weight, state: vec![velocity] })
//!     }
//! }
//!
//! let mut lab = detr_train::Lab::default();
//! lab.optimizers.register::<Sgd>("sgd", |config| Box::new(config));
//! let recipe = lab.recipe("paper", &[], &["optimizer.kind=sgd", "optimizer.momentum=0.9"])?;
//! assert_eq!(recipe.optimizer.kind, "sgd");
//! # Ok::<(), detr_train::anyhow::Error>(())
//! ```

mod adamw;
mod model_optimizer;
mod muon;
mod optimizer;

pub use adamw::AdamW;
pub(crate) use model_optimizer::{ModelOptimizer, WEIGHT_KEY};
pub use muon::Muon;
pub use optimizer::{Optimizer, Parameter, StepOptions, Update};

use crate::recipe::DEFAULT_OPTIMIZER;
use detr_core::Registry;

/// Returns a registry of the built-in optimisers.
pub(crate) fn create_registry() -> Registry<dyn Optimizer> {
    let mut registry = Registry::<dyn Optimizer>::new("optimizer");
    registry.register::<AdamW>(DEFAULT_OPTIMIZER, |config| Box::new(config));
    registry.register::<Muon>("muon", |config| Box::new(config));
    registry
}

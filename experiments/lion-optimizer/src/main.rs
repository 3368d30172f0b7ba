//! Lion (Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms") as DETR's optimiser.
//!
//! `cargo run -p lion-optimizer -- --ablation lion`

use candle_core::{Result, Tensor, bail};
use detr_train::Lab;
use detr_train::optim::{Optimizer, Parameter, StepOptions, Update};
use serde::{Deserialize, Serialize};

/// The optimiser, whose fields are its settings in a recipe's `[optimizer]` table.
#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Lion {
    /// The weight of the momentum in the update's direction, and the momentum's decay rate.
    betas: [f64; 2],
}

impl Default for Lion {
    fn default() -> Self {
        Self { betas: [0.9, 0.99] }
    }
}

impl Optimizer for Lion {
    fn check_settings(&self) -> Result<()> {
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            bail!("`optimizer.betas` must be at least 0 and below 1, got {:?}", self.betas);
        }
        Ok(())
    }

    fn create_state(&self, _name: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
        Ok(vec![("momentum", weight.zeros_like()?)])
    }

    fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update> {
        let Parameter { weight, gradient, state, learning_rate, .. } = *parameter;
        let interpolate = |beta: f64| (&state[0] * beta)? + (gradient * (1.0 - beta))?;
        let direction = (interpolate(self.betas[0])?.sign()? + (weight * options.weight_decay)?)?;
        Ok(Update {
            weight: (weight - (direction * learning_rate)?)?,
            state: vec![interpolate(self.betas[1])?],
        })
    }
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    let mut lab = Lab::default();
    lab.optimizers.register::<Lion>("lion", |config| Box::new(config));
    // Lion's updates have a larger norm than AdamW's, so this is below the rate of `shapes`.
    let settings = ["optimizer.kind=lion", "optimizer.rate=2e-4", "optimizer.weight_decay=5e-4"];
    lab.add_ablation("lion", "Lion instead of AdamW, at a learning rate for `shapes`", &settings)?;
    Ok(lab.run())
}

#[cfg(test)]
mod tests;

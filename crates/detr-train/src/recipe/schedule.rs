//! The learning-rate schedule.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The `[schedule]` table. Its values are fractions of the run, so they scale with `--epochs` and `--steps`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schedule {
    /// The length of the linear warm-up at the start of the run.
    pub warmup: f64,
    /// The length of the linear decay to zero at the end of the run.
    pub decay: f64,
    /// The point at which the learning rates are divided by 10; 1 means never.
    pub drop_at: f64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { warmup: 0.0, decay: 0.0, drop_at: 1.0 }
    }
}

impl Schedule {
    /// Returns the factor on the learning rates in step `step_index`, from 0, of `step_count`.
    pub fn compute_factor(&self, step_index: usize, step_count: usize) -> f64 {
        let (step_index, step_count) = (step_index as f64, step_count as f64);
        let warmup_factor = (step_index + 1.0) / (self.warmup * step_count).max(1.0);
        let decay_factor = (step_count - step_index) / (self.decay * step_count).max(1.0);
        let drop_factor = if step_index >= (self.drop_at * step_count).round() { 0.1 } else { 1.0 };
        warmup_factor.min(decay_factor).min(1.0) * drop_factor
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        let Self { warmup, decay, drop_at } = *self;
        for (key, value) in [("warmup", warmup), ("decay", decay), ("drop_at", drop_at)] {
            ensure!(
                (0.0..=1.0).contains(&value),
                "`schedule.{key}` is a fraction of the run, and must be from 0 to 1, got {value}"
            );
        }
        Ok(())
    }
}

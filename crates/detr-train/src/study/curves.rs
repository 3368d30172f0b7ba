//! The learning curves of a variant, and whether they are still rising at their end.

use super::metric::Metric;
use super::outcome::Outcome;
use super::statistics::compute_mean;
use crate::report::metrics::{METRICS_FILE, MetricsLog};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The maximum number of points on a loss curve. Each is the mean of consecutive steps.
const MAX_LOSS_POINTS: usize = 60;

/// The fraction of a run's steps, at its end, over which [`Curves::compute_final_gain`] measures.
pub const FINAL_STEP_FRACTION: f64 = 0.1;
/// A curve is still rising if its final gain exceeds this fraction of its last value.
pub const MAX_RELATIVE_FINAL_GAIN: f64 = 0.02;

/// Training curves as `(step, value)`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curves {
    /// The mean loss of the runs that did not diverge.
    pub loss: Vec<(f64, f64)>,
    /// The mean of `score_by_seed`, in which a run scores 0 after it has diverged.
    pub score: Vec<(f64, f64)>,
    /// The table's metric on the validation split for each run, in percent.
    #[serde(default)]
    pub score_by_seed: Vec<Vec<(f64, f64)>>,
}

impl Curves {
    /// Reads the metrics logs of `outcomes`.
    pub fn read(outcomes: &[Outcome], metric: Metric) -> Result<Self> {
        let [mut losses, mut scores] = [(); 2].map(|()| BTreeMap::<usize, Vec<f64>>::new());
        let (mut score_by_seed, mut divergence_steps) = (Vec::new(), Vec::new());
        for outcome in outcomes {
            let log = MetricsLog::read(&outcome.run.directory)?;
            if let Some(line_number) = log.invalid_lines.first() {
                bail!(
                    "line {line_number} of {} is not a valid row; repair or delete that line",
                    outcome.run.directory.join(METRICS_FILE).display()
                );
            }
            let mut points = Vec::new();
            for (step, evaluation) in &log.evaluations {
                let percentage = metric.get_value(evaluation).map(|value| 100.0 * value);
                scores.entry(*step).or_default().extend(percentage);
                points.extend(percentage.map(|percentage| (*step as f64, percentage)));
            }
            score_by_seed.push(points);
            if outcome.scores.is_none() {
                divergence_steps.push(log.evaluations.last().map_or(0, |(step, _)| step + 1));
                continue;
            }
            let last_step = log.get_last_step().unwrap_or(1);
            let bin_width = last_step.div_ceil(MAX_LOSS_POINTS).max(1);
            for (step, loss) in log.losses {
                let bin_end = step.next_multiple_of(bin_width).min(last_step);
                losses.entry(bin_end).or_default().push(loss);
            }
        }
        for step in divergence_steps {
            scores.range_mut(step..).for_each(|(_, values)| values.push(0.0));
        }
        Ok(Self { loss: average_by_step(losses), score: average_by_step(scores), score_by_seed })
    }

    /// Returns the gain of `score` over the last [`FINAL_STEP_FRACTION`] of the steps, as a
    /// fraction, by linear interpolation. Returns `None` if no evaluation precedes those steps.
    pub fn compute_final_gain(&self) -> Option<f64> {
        let &(last_step, last_value) = self.score.last()?;
        let start_step = last_step - FINAL_STEP_FRACTION * last_step;
        let &[(step_a, a), (step_b, b)] =
            self.score.array_windows().rfind(|[(step, _), _]| *step <= start_step)?;
        let start_value = a + (b - a) * (start_step - step_a) / (step_b - step_a);
        Some((last_value - start_value) / 100.0)
    }

    /// Returns whether the final gain exceeds [`MAX_RELATIVE_FINAL_GAIN`], if it is known.
    pub fn is_rising(&self) -> Option<bool> {
        let &(_, last_value) = self.score.last()?;
        Some(self.compute_final_gain()? > MAX_RELATIVE_FINAL_GAIN * last_value / 100.0)
    }
}

fn average_by_step(values_by_step: BTreeMap<usize, Vec<f64>>) -> Vec<(f64, f64)> {
    let to_point = |(step, values): (usize, Vec<_>)| Some((step as f64, compute_mean(&values)?));
    values_by_step.into_iter().filter_map(to_point).collect()
}

#[cfg(test)]
mod tests {
    use super::Curves;

    /// Returns curves with an evaluation every 100 steps.
    fn build_curves(scores: &[f64]) -> Curves {
        let steps = (1..).map(|epoch| 100.0 * f64::from(epoch));
        Curves { score: steps.zip(scores.iter().copied()).collect(), ..Curves::default() }
    }

    #[test]
    fn final_gain_is_interpolated_over_last_tenth_of_steps() {
        // The learning rate drops before the last 2 of 20 epochs, so that jump does not count.
        let with_drop = [[35.0; 17].as_slice(), &[40.0, 40.3, 40.4]].concat();
        for (scores, gain, is_rising) in [
            (&[10.0, 20.0, 30.0, 40.0][..], 4.0, true),
            (&[40.0, 55.0, 59.0, 60.0], 0.4, false),
            (&[1.0, 2.0], 0.2, true),
            (&[60.0, 50.0], -2.0, false),
            (&[0.0, 0.0], 0.0, false),
            (&with_drop, 0.4, false),
        ] {
            let curves = build_curves(scores);
            let actual = 100.0 * curves.compute_final_gain().unwrap();
            assert!((actual - gain).abs() < 1e-9, "{scores:?}: {actual}");
            assert_eq!(curves.is_rising(), Some(is_rising), "{scores:?}");
        }
        assert_eq!([&[][..], &[50.0]].map(|scores| build_curves(scores).is_rising()), [None; 2]);
    }
}

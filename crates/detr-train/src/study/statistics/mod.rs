//! Means over seeds, and the confidence interval of their difference.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

const CONFIDENCE: f64 = 0.95;

/// The level of the paired and of Welch's interval when the narrower one is selected. At
/// [`CONFIDENCE`], the selection would cover only 93% for uncorrelated samples. This level is
/// calibrated by simulation to restore 95% there; correlated samples get up to 97%.
pub const CANDIDATE_CONFIDENCE: f64 = 0.965;

/// The number of seeds from which a study may stop on its intervals' widths. Such a stop favours
/// samples whose variance is small by chance: from 3 seeds, the coverage would fall to 91%.
pub const MIN_SEQUENTIAL_SEED_COUNT: usize = 5;

/// The values of one metric, each from the run with one seed.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub seeds: Vec<u64>,
    pub values: Vec<f64>,
}

/// The test that gave a confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// The one-sample t-test on the differences between runs with the same seed.
    PairedT,
    /// The two-sample t-test for unequal variances.
    WelchT,
}

/// The difference between the means of two samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Difference {
    /// `None` if either sample is empty.
    pub change: Option<f64>,
    /// The half-width of the 95% confidence interval of `change`, or `None` if either sample has
    /// fewer than two values.
    pub margin: Option<f64>,
    /// The test that gave `margin`.
    pub test: Option<Test>,
}

impl FromIterator<(u64, f64)> for Sample {
    fn from_iter<I: IntoIterator<Item = (u64, f64)>>(pairs: I) -> Self {
        let (seeds, values) = pairs.into_iter().unzip();
        Self { seeds, values }
    }
}

impl Sample {
    /// Returns the sample standard deviation, or `None` for fewer than two values.
    pub fn compute_standard_deviation(&self) -> Option<f64> {
        (self.values.len() > 1).then(|| self.values.iter().std_dev())
    }

    /// Returns this sample's mean minus that of `baseline`. If they have the same seeds, its
    /// interval is the narrower of the paired and Welch's; otherwise it is Welch's.
    pub fn compare_with(&self, baseline: &Self) -> Difference {
        let (a, b) = (&self.values[..], &baseline.values[..]);
        let change = compute_mean(a).zip(compute_mean(b)).map(|(a, b)| a - b);
        if a.len() < 2 || b.len() < 2 {
            return Difference { change, ..Difference::default() };
        }
        let (margin, test) = if self.seeds == baseline.seeds {
            let paired = compute_paired_margin(a, b, CANDIDATE_CONFIDENCE);
            let welch = compute_welch_margin(a, b, CANDIDATE_CONFIDENCE);
            if paired <= welch { (paired, Test::PairedT) } else { (welch, Test::WelchT) }
        } else {
            (compute_welch_margin(a, b, CONFIDENCE), Test::WelchT)
        };
        Difference { change, margin: Some(margin), test: Some(test) }
    }
}

/// Returns the mean, or `None` if `values` is empty.
pub fn compute_mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.mean())
}

/// Returns the half-width of the paired t interval. `a` and `b` have one length, of at least 2.
fn compute_paired_margin(a: &[f64], b: &[f64], confidence: f64) -> f64 {
    let (variance, size) = (a.iter().zip(b).map(|(a, b)| a - b).variance(), a.len() as f64);
    compute_t_margin(variance / size, size - 1.0, confidence)
}

/// Returns the half-width of Welch's interval. `a` and `b` each have at least 2 values.
fn compute_welch_margin(a: &[f64], b: &[f64], confidence: f64) -> f64 {
    // The variance of each sample's mean, and its size.
    let [(variance_a, size_a), (variance_b, size_b)] =
        [a, b].map(|values| (values.variance() / values.len() as f64, values.len() as f64));
    let variance = variance_a + variance_b;
    let degrees_of_freedom = variance.powi(2)
        / (variance_a.powi(2) / (size_a - 1.0) + variance_b.powi(2) / (size_b - 1.0));
    compute_t_margin(variance, degrees_of_freedom, confidence)
}

/// Returns the half-width of the two-sided t interval of an estimate with this `variance`.
fn compute_t_margin(variance: f64, degrees_of_freedom: f64, confidence: f64) -> f64 {
    // Welch's degrees of freedom are NaN only if the variance is zero.
    StudentsT::new(0.0, 1.0, degrees_of_freedom)
        .map_or(0.0, |t| t.inverse_cdf(0.5 + confidence / 2.0) * variance.max(0.0).sqrt())
}

#[cfg(test)]
mod tests;

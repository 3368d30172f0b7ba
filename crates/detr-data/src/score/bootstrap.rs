//! Paired bootstrap intervals for the difference between two sets of predictions on the same images.
//!
//! A resample draws as many images as the data has, with replacement, and scores both sets on them.
//! The interval is the central range of the resampled differences (the percentile method). It covers
//! the sampling of images, not that of training seeds.
//!
//! ```
//! use detr_data::score::{Found, bootstrap::Bootstrap};
//! use detr_data::{DatasetConfig, ScenesConfig, Task};
//!
//! let config = ScenesConfig { validation: 50, ..Default::default() };
//! let dataset = config.open(Task::Boxes)?.validation()?.dataset;
//! let detect_up_to = |max_count: usize| -> Vec<Vec<Found>> {
//!     let detect = |index| {
//!         let record = dataset.record(index);
//!         let objects = record.objects.iter().take(max_count);
//!         objects.map(|object| Found::boxed(object.class, 0.9, object.bbox)).collect()
//!     };
//!     (0..dataset.len()).map(detect).collect()
//! };
//! let (a, b) = (detect_up_to(1), detect_up_to(3));
//! let comparison = Bootstrap::default().compare_boxes(&*dataset, [&a, &b], 100)?;
//! assert!(comparison.ap.low > Some(0.0));
//! # Ok::<(), detr_data::Error>(())
//! ```

mod ap;
mod pq;
#[cfg(test)]
mod tests;
mod weighted_ap;

pub use ap::{ApComparison, ClassApComparison, ErrorComparison};
pub use pq::{ClassPqComparison, PqComparison, QualityComparison};

use crate::error::{Error, Result};
use detr_core::Seed;
use rand::RngExt;
use rayon::prelude::*;
use serde::Serialize;
use std::ops::RangeInclusive;

/// The valid values of [`Bootstrap::resample_count`].
pub const RESAMPLE_COUNTS: RangeInclusive<usize> = 100..=20_000;

/// The number of images with objects below which an interval is too narrow to resolve a difference.
pub const MIN_IMAGE_COUNT: usize = 20;

/// The settings of a paired bootstrap. Results depend on them, and not on the thread count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bootstrap {
    /// The number of resamples, within [`RESAMPLE_COUNTS`].
    #[serde(rename = "resamples")]
    pub resample_count: usize,
    /// The confidence level of each interval, as a fraction.
    pub confidence: f64,
    /// The seed of the resamples.
    pub seed: u64,
}

impl Default for Bootstrap {
    fn default() -> Self {
        Self { resample_count: 2000, confidence: 0.95, seed: 0 }
    }
}

/// One metric of the predictions A and B, as fractions. A value is `None` if the data has no object
/// that the metric counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Difference {
    /// The metric of A on all images.
    pub a: Option<f64>,
    /// The metric of B on all images.
    pub b: Option<f64>,
    /// `b` less `a`.
    pub difference: Option<f64>,
    /// The low end of the confidence interval of `difference`.
    pub low: Option<f64>,
    /// The high end of the confidence interval of `difference`.
    pub high: Option<f64>,
    /// The number of images with an object that the metric counts. It is not serialised.
    #[serde(skip)]
    pub image_count: usize,
}

impl Difference {
    /// Returns whether the interval excludes 0 and rests on at least [`MIN_IMAGE_COUNT`] images.
    pub fn is_resolved(&self) -> bool {
        let excludes_zero = self.low.zip(self.high).is_some_and(|(low, high)| low > 0.0 || high < 0.0);
        excludes_zero && self.image_count >= MIN_IMAGE_COUNT
    }
}

/// The values of a fixed list of metrics. One is `None` if it is undefined on the scored images.
type Metrics = Vec<Option<f64>>;

impl Bootstrap {
    /// Checks that the settings are in range, and that a resample lies beyond each end of an interval.
    pub fn check_settings(&self) -> Result<()> {
        let Self { resample_count, confidence, .. } = *self;
        let reason = if !RESAMPLE_COUNTS.contains(&resample_count) {
            let (min, max) = RESAMPLE_COUNTS.into_inner();
            format!("the number of resamples must be from {min} to {max}, got {resample_count}")
        } else if !(0.5..1.0).contains(&confidence) {
            format!("the confidence level must be at least 0.5 and below 1, got {confidence}")
        } else if resample_count < self.count_required_resamples() {
            let required_count = self.count_required_resamples();
            format!(
                "a confidence level of {confidence} needs at least {required_count} resamples, got {resample_count}"
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(reason))
    }

    fn count_required_resamples(&self) -> usize {
        (2.0 / (1.0 - self.confidence)).round() as usize
    }

    /// Returns how often resample `resample_index` draws each of `image_count` images.
    fn draw_weights(&self, resample_index: usize, image_count: usize) -> Vec<u32> {
        let mut rng = Seed(self.seed).named("bootstrap").fold_in(resample_index as u64).create_rng();
        let mut weights = vec![0; image_count];
        (0..image_count).for_each(|_| weights[rng.random_range(0..image_count)] += 1);
        weights
    }

    /// Returns the difference in each metric. `a` and `b` are the values on all `image_count` images,
    /// and `metric_image_counts` has each [`Difference::image_count`]. `score_resample` receives each
    /// image's multiplicity, and returns the metrics of A and of B.
    fn compute_differences(
        &self,
        image_count: usize,
        [a, b]: [Metrics; 2],
        metric_image_counts: &[usize],
        score_resample: impl Fn(&[u32]) -> [Metrics; 2] + Sync,
    ) -> Vec<Difference> {
        let subtract = |a: Option<f64>, b: Option<f64>| Some(b? - a?);
        let compute_resample = |resample_index| -> Metrics {
            let [a, b] = score_resample(&self.draw_weights(resample_index, image_count));
            a.into_iter().zip(b).map(|(a, b)| subtract(a, b)).collect()
        };
        let resamples: Vec<_> =
            (0..self.resample_count).into_par_iter().map(compute_resample).collect();
        let compute_difference = |metric: usize| {
            // A resample without any object that the metric counts has no value for it.
            let mut values: Vec<_> = resamples.iter().filter_map(|values| values[metric]).collect();
            values.sort_by(f64::total_cmp);
            let tail = (1.0 - self.confidence) / 2.0;
            Difference {
                a: a[metric],
                b: b[metric],
                difference: subtract(a[metric], b[metric]),
                low: compute_quantile(&values, tail),
                high: compute_quantile(&values, 1.0 - tail),
                image_count: metric_image_counts[metric],
            }
        };
        (0..a.len()).map(compute_difference).collect()
    }
}

/// Returns the quantile of `sorted_values` at rank `(count + 1) * probability`, counted from 1 and
/// interpolated. With this rank, an interval's expected coverage does not depend on the count.
fn compute_quantile(sorted_values: &[f64], probability: f64) -> Option<f64> {
    let last_index = sorted_values.len().checked_sub(1)? as f64;
    let position = ((last_index + 2.0) * probability - 1.0).clamp(0.0, last_index);
    let [below, above] = [position.floor(), position.ceil()].map(|index| sorted_values[index as usize]);
    Some(below + position.fract() * (above - below))
}

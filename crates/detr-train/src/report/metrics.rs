//! The reader of a run's metrics log.

use crate::eval::scores::Scores;
use anyhow::Result;
use detr_data::files;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

/// The log's file name in a run directory. Each line is a JSON object with a `step`: one with a
/// `loss` for each training step, and one with the fields of [`Scores`] for each evaluation.
pub const METRICS_FILE: &str = "metrics.jsonl";

/// The field `matching` of an evaluation's row: the matcher's assignments on a fixed sample of
/// training images.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MatchingMetrics {
    /// The fraction of objects whose query in the last decoder layer has changed since the previous
    /// evaluation (Li et al. 2022). `None` at the first one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instability: Option<f64>,
    /// The mean of `layer_agreements`. `None` for a decoder with one layer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer_agreement: Option<f64>,
    /// For each pair of consecutive decoder layers, the fraction of objects with the same query in both.
    pub layer_agreements: Vec<f64>,
    /// The number of queries that the last layer matches with no object of the sample.
    #[serde(rename = "unmatched_queries")]
    pub unmatched_query_count: usize,
    #[serde(rename = "queries")]
    pub query_count: usize,
    #[serde(rename = "images")]
    pub image_count: usize,
    #[serde(rename = "objects")]
    pub object_count: usize,
}

/// The rows of a metrics log, in file order.
#[derive(Debug, Default, PartialEq)]
pub struct MetricsLog {
    /// `(step, loss)` of each training step.
    pub losses: Vec<(usize, f64)>,
    /// `(step, value)` of each unweighted loss term, by its name.
    pub terms: BTreeMap<String, Vec<(usize, f64)>>,
    /// `(step, learning rate)`. Runs of earlier releases have none.
    pub learning_rates: Vec<(usize, f64)>,
    /// `(step, gradient norm before clipping)`.
    pub gradient_norms: Vec<(usize, f64)>,
    /// `(step, scores)` of each evaluation.
    pub evaluations: Vec<(usize, Scores)>,
    /// `(step, diagnostics)` of each evaluation that has them.
    pub matching: Vec<(usize, MatchingMetrics)>,
    /// The numbers of the lines that were skipped, from 1. A killed run may leave a truncated line.
    pub invalid_lines: Vec<usize>,
}

impl MetricsLog {
    /// Reads [`METRICS_FILE`] in `run_directory`.
    pub fn read(run_directory: &Path) -> Result<Self> {
        Ok(Self::parse(&files::read_text(&run_directory.join(METRICS_FILE))?))
    }

    /// Returns the last step that has a row.
    pub fn get_last_step(&self) -> Option<usize> {
        let last_evaluation = self.evaluations.last().map(|&(step, _)| step);
        self.losses.last().map(|&(step, _)| step).max(last_evaluation)
    }

    fn parse(text: &str) -> Self {
        let mut log = Self::default();
        for (line_number, line) in (1..).zip(text.lines()) {
            if log.add_row(line).is_err() {
                log.invalid_lines.push(line_number);
            }
        }
        log
    }

    fn add_row(&mut self, line: &str) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Row {
            step: usize,
            loss: Option<f64>,
            #[serde(default)]
            terms: BTreeMap<String, f64>,
            learning_rate: Option<f64>,
            gradient_norm: Option<f64>,
            matching: Option<MatchingMetrics>,
        }
        let Row { step, loss, terms, learning_rate, gradient_norm, matching } =
            serde_json::from_str(line)?;
        match loss {
            Some(loss) => self.losses.push((step, loss)),
            None => self.evaluations.push((step, serde_json::from_str(line)?)),
        }
        for (name, value) in terms {
            self.terms.entry(name).or_default().push((step, value));
        }
        self.learning_rates.extend(learning_rate.map(|rate| (step, rate)));
        self.gradient_norms.extend(gradient_norm.map(|norm| (step, norm)));
        self.matching.extend(matching.map(|metrics| (step, metrics)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separates_losses_evaluations_and_invalid_lines() {
        let log = MetricsLog::parse(concat!(
            "{\"step\":1,\"loss\":2.5,\"gradient_norm\":9.0}\n",
            "{\"step\":1,\"threshold\":0.25,\"matching\":{\"queries\":7}}\n",
            "{\"step\":2,\"loss\":1.5,\"terms\":{\"l1\":0.5},\"learning_rate\":0.125}\n",
            "{\"step\":3,\"lo",
        ));
        let expected = MetricsLog {
            losses: vec![(1, 2.5), (2, 1.5)],
            evaluations: vec![(1, Scores { threshold: Some(0.25), ..Scores::default() })],
            terms: [("l1".into(), vec![(2, 0.5)])].into(),
            learning_rates: vec![(2, 0.125)],
            gradient_norms: vec![(1, 9.0)],
            matching: vec![(1, MatchingMetrics { query_count: 7, ..Default::default() })],
            invalid_lines: vec![4],
        };
        assert_eq!(log, expected);
        assert_eq!(log.get_last_step(), Some(2));
        assert_eq!(MetricsLog::parse("").get_last_step(), None);
    }
}

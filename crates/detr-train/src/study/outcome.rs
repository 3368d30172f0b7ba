//! The results of a variant's finished runs.

use super::plan::Run;
use super::statistics::Sample;
use crate::eval::scores::Scores;
use crate::train::run_directory::SCORES_FILE;
use anyhow::Result;
use detr_data::files;

/// The result of one finished run.
pub struct Outcome<'a> {
    pub run: &'a Run,
    /// `None` if the run diverged.
    pub scores: Option<Scores>,
}

/// Reads the outcomes of those of `runs` that have `variant_index` and have finished.
pub fn read_outcomes(runs: &[Run], variant_index: usize) -> Result<Vec<Outcome<'_>>> {
    let runs = runs.iter().filter(|run| run.variant_index == variant_index && run.is_finished());
    runs.map(|run| {
        let read_scores = || files::read_json(&run.directory.join(SCORES_FILE));
        Ok(Outcome { run, scores: (!run.has_diverged()).then(read_scores).transpose()? })
    })
    .collect()
}

/// Returns the value of `get_value` for each of `outcomes` that has scores and such a value.
pub fn collect_values(outcomes: &[Outcome], get_value: impl Fn(&Scores) -> Option<f64>) -> Sample {
    let get_pair =
        |outcome: &Outcome| Some((outcome.run.seed, get_value(outcome.scores.as_ref()?)?));
    outcomes.iter().filter_map(get_pair).collect()
}

/// Like [`collect_values`], for an accuracy metric, in which a diverged run scores 0. The sample is
/// empty if the metric is undefined for a run, as APS is on data without small objects.
pub fn collect_metric(outcomes: &[Outcome], get_metric: impl Fn(&Scores) -> Option<f64>) -> Sample {
    let get_pair = |outcome: &Outcome| {
        Some((outcome.run.seed, outcome.scores.as_ref().map_or(Some(0.0), &get_metric)?))
    };
    outcomes.iter().map(get_pair).collect::<Option<_>>().unwrap_or_default()
}

//! The training curves of a run: every series of its metrics log, by step.

use super::metrics::{MatchingMetrics, MetricsLog};
use super::plot::{self, Line};
use crate::eval::scores::Scores;
use anyhow::Result;
use std::path::Path;

/// The maximum number of points of a series that has a value for each step.
const MAX_POINT_COUNT: usize = 200;

/// One logged quantity of a run.
pub struct Series {
    /// The quantity with its unit, such as `AP, %`. It is unique within a run.
    pub label: String,
    /// `(step, value)`. Values of single steps are averaged over consecutive steps.
    pub points: Vec<(f64, f64)>,
    /// The y axis of the plot that it shares with its neighbours in a run's report.
    axis_label: &'static str,
}

/// Returns the series of the run in `run_directory` that have a point.
pub fn read_series(run_directory: &Path) -> Result<Vec<Series>> {
    let log = MetricsLog::read(run_directory)?;
    let mut series = Vec::new();
    let mut add_series = |axis_label, label: &str, points| {
        series.push(Series { label: label.into(), points, axis_label });
    };
    add_series("training loss", "training loss", average_steps(&log.losses));

    let mut add_metric = |label, get_metric: fn(&Scores) -> Option<f64>| {
        add_series("validation metric", label, select_points(&log.evaluations, 100.0, get_metric));
    };
    add_metric("AP, %", |scores| scores.bbox.as_ref()?.ap);
    add_metric("AP50, %", |scores| scores.bbox.as_ref()?.ap50);
    add_metric("mask AP, %", |scores| scores.segm.as_ref()?.ap);
    add_metric("PQ, %", |scores| scores.panoptic.as_ref()?.all.pq);

    for (name, values) in &log.terms {
        add_series("unweighted loss term", &format!("{name} loss"), average_steps(values));
    }
    add_series("learning rate", "learning rate", average_steps(&log.learning_rates));
    add_series("gradient norm", "gradient norm", average_steps(&log.gradient_norms));

    let mut add_diagnostic =
        |axis_label, label, scale, get: fn(&MatchingMetrics) -> Option<f64>| {
            add_series(axis_label, label, select_points(&log.matching, scale, get));
        };
    add_diagnostic("matched objects", "matching instability, %", 100.0, |row| row.instability);
    add_diagnostic("matched objects", "layer agreement, %", 100.0, |row| row.layer_agreement);
    add_diagnostic("queries", "never-matched queries", 1.0, |row| {
        Some(row.unmatched_query_count as f64)
    });
    series.retain(|series| !series.points.is_empty());
    Ok(series)
}

/// Returns the plots of all series of the run in `run_directory`, as SVG.
pub fn plot_training_curves(run_directory: &Path) -> Result<Vec<String>> {
    let plot_group = |group: &[Series]| {
        let to_line =
            |series: &Series| Line { name: series.label.clone(), points: series.points.clone() };
        plot::plot_lines(&Vec::from_iter(group.iter().map(to_line)), "step", group[0].axis_label)
    };
    read_series(run_directory)?
        .chunk_by(|a, b| a.axis_label == b.axis_label)
        .map(plot_group)
        .collect()
}

/// Averages `(step, value)` pairs in at most [`MAX_POINT_COUNT`] chunks, each at its last step.
fn average_steps(values: &[(usize, f64)]) -> Vec<(f64, f64)> {
    let average_chunk = |chunk: &[(usize, f64)]| {
        let (last_step, _) = chunk[chunk.len() - 1];
        (last_step as f64, chunk.iter().map(|(_, value)| value).sum::<f64>() / chunk.len() as f64)
    };
    values.chunks(values.len().div_ceil(MAX_POINT_COUNT).max(1)).map(average_chunk).collect()
}

/// Returns `(step, scale * value)` for each of `rows` from which `get_value` returns a value.
fn select_points<T>(
    rows: &[(usize, T)],
    scale: f64,
    get_value: fn(&T) -> Option<f64>,
) -> Vec<(f64, f64)> {
    rows.iter().filter_map(|(step, row)| Some((*step as f64, scale * get_value(row)?))).collect()
}

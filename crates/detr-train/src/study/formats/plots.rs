//! The SVG plots of a study's HTML report.

use crate::report::plot::{self, Interval, Line};
use crate::study::curves::Curves;
use crate::study::report::{ReportRow, StudyTable};
use anyhow::Result;

impl StudyTable {
    /// Plots each row's difference from the baseline, with its confidence interval.
    pub(super) fn plot_differences(&self) -> Result<String> {
        let build_interval = |row: &ReportRow| Interval {
            name: row.name.clone(),
            value: row.change.map(|change| 100.0 * change),
            bounds: (row.change.zip(row.margin))
                .map(|(change, margin)| [100.0 * (change - margin), 100.0 * (change + margin)]),
            is_resolved: row.is_resolved == Some(true),
        };
        let intervals = Vec::from_iter(self.rows.iter().skip(1).map(build_interval));
        plot::plot_intervals(&intervals, &self.format_change_label())
    }

    /// Plots the validation metric and the loss, each with the mean curves of all rows.
    pub(super) fn plot_mean_curves(&self) -> Result<[String; 2]> {
        let plot_curve = |get_points: fn(&Curves) -> &[(f64, f64)], y_label: &str| {
            let lines = self.rows.iter().map(|row| build_line(row, get_points(&row.curves)));
            plot::plot_lines(&Vec::from_iter(lines), "step", y_label)
        };
        Ok([
            plot_curve(|curves| &curves.score, &self.format_curve_label())?,
            plot_curve(|curves| &curves.loss, "training loss")?,
        ])
    }

    /// Returns a plot for each evaluated row but the baseline: the validation metric of that row
    /// and of the baseline, as the mean and for each seed.
    pub(super) fn plot_seed_curves(&self) -> Result<Vec<String>> {
        let plot_row = |row: &ReportRow| {
            let rows = [&self.rows[0], row];
            let lines = rows.map(|row| build_line(row, &row.curves.score));
            let samples = rows.map(|row| row.curves.score_by_seed.clone());
            plot::plot_means(&lines, &samples, "step", &self.format_curve_label())
        };
        let rows = self.rows.iter().skip(1).filter(|row| !row.curves.score.is_empty());
        rows.map(plot_row).collect()
    }

    fn format_curve_label(&self) -> String {
        format!("validation {}", self.metric.get_label())
    }
}

fn build_line(row: &ReportRow, points: &[(f64, f64)]) -> Line {
    Line { name: row.name.clone(), points: points.to_vec() }
}

//! The unescaped text of a study's tables, which the terminal, Markdown, LaTeX and HTML share.

use crate::process::console::{format_count, format_percentage};
use crate::study::error_types::{ComparedMean, ErrorSummary};
use crate::study::report::{ReportRow, StudyTable};
use crate::study::statistics::Test;

impl StudyTable {
    pub(super) fn format_title(&self) -> String {
        if self.description.is_empty() {
            self.name.clone()
        } else {
            format!("{}: {}", self.name, self.description)
        }
    }

    pub(super) fn format_change_label(&self) -> String {
        format!("Δ{} (95%)", self.metric.get_label())
    }

    pub(super) fn format_header(&self) -> Vec<String> {
        let (label, is_box_metric) = (self.metric.get_label(), self.metric.is_for_boxes());
        let prefix = if is_box_metric { "" } else { "box " };
        let mut header = vec!["ablation".into(), "parameters".into(), "GFLOPs".into()];
        header.extend((!is_box_metric).then(|| label.into()));
        header.extend(["AP", "AP50", "APS", "APM", "APL"].map(|name| format!("{prefix}{name}")));
        header.extend([self.format_change_label(), "test".into(), "effect".into()]);
        if self.timed {
            header.extend(["training, s".into(), "evaluation, ms per image".into()]);
        } else {
            header.push(format!("paper's {prefix}ΔAP"));
        }
        header
    }

    /// Returns the cells of each row. A row that does not have `seed_count` runs states its own count.
    pub(super) fn format_rows(&self, seed_count: usize) -> Vec<Vec<String>> {
        (0..self.rows.len()).map(|row_index| self.format_row(row_index, seed_count)).collect()
    }

    fn format_row(&self, row_index: usize, seed_count: usize) -> Vec<String> {
        let row = &self.rows[row_index];
        let mut gflops = format!("{:.*}", if row.gflops < 1.0 { 4 } else { 1 }, row.gflops);
        if row.is_gflops_partial {
            gflops += " (partial)";
        }
        let mut change = format_difference(row.change, row.margin, 100.0);
        if row.ap_by_seed.len() != seed_count {
            change += &format!(" ({} seeds)", row.ap_by_seed.len());
        }
        let mut cells = vec![row.name.clone(), format_count(row.parameters), gflops];
        cells.extend((!self.metric.is_for_boxes()).then(|| format_percentage(row.score)));
        cells.extend(row.list_box_metrics().map(format_percentage));
        let test = row.test.map_or("", |test| match test {
            Test::PairedT => "paired t",
            Test::WelchT => "Welch's t",
        });
        cells.extend([change, test.into(), row.format_effect(row_index == 0)]);
        if self.timed {
            let durations = [
                row.training_seconds.map(|seconds| format!("{seconds:.0}")),
                row.scoring_seconds.map(|seconds| format!("{:.2}", 1e3 * seconds)),
            ];
            cells.extend(durations.map(Option::unwrap_or_default));
        } else {
            cells.push(format_difference(row.paper_change, None, 100.0));
        }
        cells
    }

    /// Returns the header of a table of error types, or `None` if no row has any.
    pub(super) fn format_error_header(&self) -> Option<Vec<String>> {
        let row = self.rows.iter().find(|row| !row.errors.is_empty())?;
        let names = row.errors.iter().map(|summary| summary.name.as_str());
        Some(["ablation", "runs"].into_iter().chain(names).map(String::from).collect())
    }

    /// Returns the cells under [`Self::format_error_header`]: each error type's `get_value` and its
    /// difference from the baseline's, multiplied by `scale`.
    pub(super) fn format_error_rows(
        &self,
        get_value: fn(&ErrorSummary) -> ComparedMean,
        scale: f64,
    ) -> Vec<Vec<String>> {
        let format_cell = |ComparedMean { mean, difference }| {
            let mean = format!("{:.1}", scale * mean);
            match format_difference(difference.change, difference.margin, scale) {
                change if change.is_empty() => mean,
                change => format!("{mean} ({change})"),
            }
        };
        let column_count = self.format_error_header().map_or(0, |header| header.len());
        let format_row = |row: &ReportRow| {
            let run_count = row.errors.first().map_or(0, |summary| summary.run_count);
            let mut cells = vec![row.name.clone(), run_count.to_string()];
            cells.extend(row.errors.iter().map(get_value).map(format_cell));
            cells.resize(column_count, "n/a".into());
            cells
        };
        self.rows.iter().map(format_row).collect()
    }
}

impl ReportRow {
    /// Returns box AP, AP50, APS, APM and APL.
    pub(super) fn list_box_metrics(&self) -> [Option<f64>; 5] {
        [self.ap, self.ap50, self.ap_small, self.ap_medium, self.ap_large]
    }

    /// Formats whether its effect is resolved, followed by the warnings about its runs.
    fn format_effect(&self, is_baseline: bool) -> String {
        let verdict = match (self.is_resolved, self.bound) {
            (Some(true), _) => Some("resolved".into()),
            // A bound is rounded up, so that it still holds.
            (_, Some(bound)) => {
                Some(format!("unresolved, within ±{:.1}", (1e3 * bound - 1e-9).ceil().abs() / 10.0))
            }
            _ => self.change.map(|_| "unresolved, needs 2 seeds".into()),
        };
        let diverged_count = self.diverged_seeds.len();
        let divergence = (diverged_count > 0).then(|| format!("{diverged_count} diverged"));
        let rise = (is_baseline && self.is_rising == Some(true)).then(|| "still rising".into());
        Vec::<String>::from_iter([verdict, divergence, rise].into_iter().flatten()).join("; ")
    }
}

/// Formats `change` with its sign, and its `margin` if it has one, both multiplied by `scale`.
fn format_difference(change: Option<f64>, margin: Option<f64>, scale: f64) -> String {
    let margin = margin.map_or(String::new(), |margin| format!(" ± {:.1}", scale * margin));
    change.map_or(String::new(), |change| format!("{:+.1}{margin}", scale * change))
}

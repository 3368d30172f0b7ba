//! The unescaped sentences that explain a study's tables, which all text formats share.

use crate::process::console::format_percentage;
use crate::study::curves::{FINAL_STEP_FRACTION, MAX_RELATIVE_FINAL_GAIN};
use crate::study::report::{ReportRow, StudyReport, StudyTable};
use crate::study::statistics::CANDIDATE_CONFIDENCE;

impl StudyReport {
    /// Describes how the tables' values and intervals are computed.
    pub(super) fn format_method(&self) -> String {
        format!(
            "Recipe {}. Each metric is that of the last checkpoint, averaged over {} seeds. Δ is the difference from the baseline, \
             ± the half-width of its 95% confidence interval. Where a row has the baseline's seeds, that is the narrower of the \
             paired t interval and Welch's, each taken at {:.1}% to allow for the selection; otherwise it is Welch's. \
             An effect is resolved if its interval excludes zero, with no adjustment for the number of rows. \
             The paper's ΔAP is on COCO.",
            self.recipe,
            self.seed_count,
            100.0 * CANDIDATE_CONFIDENCE
        )
    }
}

impl StudyTable {
    /// Returns sentences on the baseline's spread and convergence, and on the diverged runs.
    pub(super) fn format_notes(&self) -> Vec<String> {
        let Some(baseline) = self.rows.first() else { return Vec::new() };
        let label = self.metric.get_label();
        let spread = baseline.score_deviation.map(|deviation| {
            let deviation = format_percentage(Some(deviation));
            format!("The baseline's standard deviation over seeds is {deviation} {label}.")
        });
        let convergence = baseline.score.map(|_| describe_convergence(baseline, label));
        let divergences = self.rows.iter().filter_map(describe_divergence);
        spread.into_iter().chain(convergence).chain(divergences).collect()
    }
}

fn describe_convergence(baseline: &ReportRow, label: &str) -> String {
    let Some(gain) = baseline.final_gain else {
        return "The baseline has too few evaluations to show whether it is still rising.".into();
    };
    let (verdict, comparison, caveat) = match baseline.is_rising {
        Some(true) => (
            "is still rising",
            "more than",
            " A final decay of the learning rate adds to this gain. Differences may reflect the speed of learning, and change in longer runs.",
        ),
        _ => ("has levelled off", "at most", ""),
    };
    format!(
        "The baseline {verdict}: over the last {:.0}% of the steps, interpolated between evaluations, its mean changes by {:+.2} {label}, \
         a gain of {comparison} {:.0}% of its final value.{caveat}",
        100.0 * FINAL_STEP_FRACTION,
        100.0 * gain,
        100.0 * MAX_RELATIVE_FINAL_GAIN
    )
}

fn describe_divergence(row: &ReportRow) -> Option<String> {
    let seeds = Vec::from_iter(row.diverged_seeds.iter().map(u64::to_string));
    (!seeds.is_empty()).then(|| {
        format!(
            "The row {} diverged with {} {}. A diverged run scores 0 in the mean and in the interval, which is then only approximate.",
            row.name,
            if seeds.len() == 1 { "seed" } else { "seeds" },
            seeds.join(", ")
        )
    })
}

//! The CSV report: one record for each row of each study, with metrics in percent.

use crate::process::console::{escape_formula, format_csv};
use crate::study::report::{ReportRow, StudyReport, StudyTable};
use anyhow::Result;

/// The column names, separated by spaces. Users' scripts read these, so new columns go last.
const COLUMNS: &str = "ablation study parameters gflops ap ap50 ap_small ap_medium ap_large \
    ap_change ap_change_low ap_change_high paper_ap_change ap_by_seed training_seconds \
    scoring_seconds metric score change change_low change_high score_by_seed is_gflops_partial \
    score_deviation test is_resolved bound diverged_seeds final_gain is_rising";

pub fn render_csv(report: &StudyReport) -> Result<String> {
    let records = (report.studies.iter())
        .flat_map(|study| study.rows.iter().map(move |row| build_record(study, row)));
    format_csv(&Vec::from_iter(COLUMNS.split(' ')), records)
}

/// Returns the fields of `row`, in the order of [`COLUMNS`].
fn build_record(study: &StudyTable, row: &ReportRow) -> Vec<String> {
    let format_seconds =
        |seconds: Option<f64>| seconds.map_or(String::new(), |seconds| format!("{seconds:.5}"));
    let format_flag = |flag: Option<bool>| flag.map_or(String::new(), |flag| flag.to_string());
    let mut record = vec![escape_formula(&row.name), escape_formula(&study.name)];
    record.extend([row.parameters.to_string(), format!("{:.5}", row.gflops)]);
    record.extend(row.list_box_metrics().map(format_metric));
    record.extend(format_interval(row.ap_change, row.ap_margin));
    record.extend([format_metric(row.paper_change), join_metrics(&row.ap_by_seed)]);
    record.extend([row.training_seconds, row.scoring_seconds].map(format_seconds));
    record.extend([format_variant_name(study.metric), format_metric(row.score)]);
    record.extend(format_interval(row.change, row.margin));
    record.extend([join_metrics(&row.score_by_seed), row.is_gflops_partial.to_string()]);
    record.extend([format_metric(row.score_deviation), format_variant_name(row.test)]);
    record.extend([format_flag(row.is_resolved), format_metric(row.bound)]);
    record.push(Vec::from_iter(row.diverged_seeds.iter().map(u64::to_string)).join(" "));
    record.extend([format_metric(row.final_gain), format_flag(row.is_rising)]);
    record
}

/// Returns the name that an enum's `variant` has in JSON, or an empty string for `None`.
fn format_variant_name(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

fn format_metric(fraction: Option<f64>) -> String {
    fraction.map_or(String::new(), |fraction| format!("{:.2}", 100.0 * fraction))
}

/// Formats `change` and the lower and upper bounds of its confidence interval.
fn format_interval(change: Option<f64>, margin: Option<f64>) -> [String; 3] {
    let compute_bound = |sign: f64| Some(change? + sign * margin?);
    [change, compute_bound(-1.0), compute_bound(1.0)].map(format_metric)
}

fn join_metrics(fractions: &[f64]) -> String {
    fractions.iter().map(|&fraction| format_metric(Some(fraction))).collect::<Vec<_>>().join(" ")
}

//! The result of a zero ablation sweep: a table, and a heat map over branches and layers.

use super::REPORT_FILE;
use crate::eval::scores::Scores;
use crate::process::console::{format_csv, format_table};
use anyhow::Result;
use detr_data::score::{ApScores, ErrorType};
use detr_data::{Split, files};
use minijinja::{Environment, Value, context};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The name of the row of the intact model.
pub const BASELINE_NAME: &str = "none";
/// The files that [`ZeroAblationReport::write`] writes.
pub const REPORT_FILES: [&str; 3] = [REPORT_FILE, "report.csv", "report.json"];

/// The heading of each column in the terminal and in HTML, and its name in CSV. In HTML and CSV,
/// the AP50 gain of each error type follows.
const COLUMNS: [(&str, &str); 8] = [
    ("site", "site"),
    ("AP", "ap"),
    ("change", "ap_change"),
    ("AP50", "ap50"),
    ("AP75", "ap75"),
    ("APS", "ap_small"),
    ("APM", "ap_medium"),
    ("APL", "ap_large"),
];
/// The smallest change of AP that gets the strongest colour, so that noise stays pale.
const MIN_COLOUR_SCALE: f64 = 0.05;

/// The box metrics of one model under several ablations. `--json` has these fields.
#[derive(Serialize)]
pub struct ZeroAblationReport {
    weights: String,
    split: String,
    image_count: usize,
    /// The first is the intact model.
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    /// One site's pattern, or several with commas between them.
    site: String,
    /// This row's AP less that of the first row, as a fraction.
    ap_change: Option<f64>,
    /// The result file of `--save-detections`.
    #[serde(skip_serializing_if = "Option::is_none")]
    detections: Option<String>,
    #[serde(flatten)]
    scores: Scores,
}

impl ZeroAblationReport {
    pub fn new(weights: &str, split: &Split) -> Self {
        let (weights, image_count) = (weights.into(), split.dataset.len());
        Self { weights, split: split.name.clone(), image_count, rows: Vec::new() }
    }

    /// Adds the row of the patterns `site`. The first row must be that of the intact model.
    pub fn add_row(&mut self, site: String, scores: Scores, detections_path: Option<PathBuf>) {
        let get_ap = |scores: &Scores| scores.bbox.as_ref()?.ap;
        let baseline = get_ap(self.rows.first().map_or(&scores, |row| &row.scores));
        let ap_change = get_ap(&scores).zip(baseline).map(|(ap, baseline)| ap - baseline);
        let detections = detections_path.map(|path| path.display().to_string());
        self.rows.push(Row { site, ap_change, detections, scores: scores.without_class_metrics() });
    }

    /// Formats the table for the terminal.
    pub fn format_table(&self) -> String {
        let rows = self.format_rows(1, "n/a").into_iter().map(|row| row[..COLUMNS.len()].into());
        format_table(&COLUMNS.map(|(heading, _)| heading), rows)
    }

    /// Writes [`REPORT_FILES`] in `output_directory`.
    pub fn write(&self, output_directory: &Path) -> Result<()> {
        let context = context! {
            weights => &self.weights,
            split => &self.split,
            image_count => self.image_count,
            heat_maps => self.build_heat_maps(),
            header => COLUMNS.map(|(heading, _)| heading),
            error_types => ErrorType::ALL.map(ErrorType::as_str),
            style => Value::from_safe_string(include_str!("report.css").into()),
            rows => self.format_rows(1, "n/a"),
        };
        let template = include_str!("zero_ablation.html");
        let html = Environment::new().render_named_str(REPORT_FILE, template, context)?;
        let gain_names = ErrorType::ALL.map(|error| format!("{}_ap50_gain", error.as_str()));
        let names =
            COLUMNS.iter().map(|&(_, name)| name).chain(gain_names.iter().map(String::as_str));
        let csv = format_csv(&Vec::from_iter(names), self.format_rows(2, ""))?;
        let json = serde_json::to_string_pretty(self)?;
        for (name, contents) in REPORT_FILES.iter().zip([html, csv, json]) {
            files::write(&output_directory.join(name), contents)?;
        }
        Ok(())
    }

    /// Formats each row's columns, with metrics in percent, and `placeholder` for an undefined one.
    fn format_rows(&self, decimal_count: usize, placeholder: &str) -> Vec<Vec<String>> {
        let format_metric = |metric: Option<f64>| {
            metric
                .map_or(placeholder.into(), |metric| format!("{:.decimal_count$}", 100.0 * metric))
        };
        let format_row = |row: &Row| {
            let ApScores { ap, ap50, ap75, ap_small, ap_medium, ap_large, errors, .. } =
                row.scores.bbox.clone().unwrap_or_default();
            let metrics = [ap, row.ap_change, ap50, ap75, ap_small, ap_medium, ap_large];
            let gains = ErrorType::ALL.map(|error| Some(errors?.get(error).ap50_gain));
            let cells = metrics.into_iter().chain(gains).map(format_metric);
            [row.site.clone()].into_iter().chain(cells).collect()
        };
        self.rows.iter().map(format_row).collect()
    }

    /// Returns a heat map of the branches, and one of the heads of each kind of attention. A row of
    /// several patterns is in none.
    fn build_heat_maps(&self) -> Vec<Value> {
        let mut heat_maps: Vec<HeatMap> = Vec::new();
        for row in self.rows.iter().filter(|row| !row.site.contains(',')) {
            let (title, label, layer) = match Vec::from_iter(row.site.split('.'))[..] {
                [stack, layer, module] => ("Branches".into(), format!("{stack} {module}"), layer),
                [stack, layer, module, _, head] => {
                    (format!("Heads of {stack} {module}"), format!("head {head}"), layer)
                }
                _ => continue,
            };
            let index = heat_maps.iter().position(|map| map.title == title).unwrap_or_else(|| {
                heat_maps.push(HeatMap { title, ..HeatMap::default() });
                heat_maps.len() - 1
            });
            heat_maps[index].insert_cell(label, layer.parse().ok(), row);
        }
        heat_maps.iter().map(HeatMap::build_context).collect()
    }
}

/// A grid of changes of AP, with a column for each layer.
#[derive(Default)]
struct HeatMap<'a> {
    title: String,
    /// The labels of the grid's rows, in order of first use.
    labels: Vec<String>,
    /// Indexed by label, and by layer or `None` for all layers.
    cells: BTreeMap<(String, Option<usize>), &'a Row>,
}

impl<'a> HeatMap<'a> {
    fn insert_cell(&mut self, label: String, layer: Option<usize>, row: &'a Row) {
        if !self.labels.contains(&label) {
            self.labels.push(label.clone());
        }
        self.cells.insert((label, layer), row);
    }

    fn build_context(&self) -> Value {
        let changes = self.cells.values().filter_map(|row| row.ap_change);
        let scale = changes.map(f64::abs).fold(MIN_COLOUR_SCALE, f64::max);
        let layers = BTreeSet::from_iter(self.cells.keys().map(|&(_, layer)| layer));
        let build_cell = |label: &String, layer: Option<usize>| {
            let row = self.cells.get(&(label.clone(), layer))?;
            let change = row.ap_change?;
            Some(context! {
                site => &row.site,
                change => format!("{:+.1}", 100.0 * change),
                is_gain => change > 0.0,
                // The square root keeps single layers visible beside the far larger effect of `*`.
                opacity => format!("{:.2}", 0.85 * (change.abs() / scale).sqrt()),
            })
        };
        let build_row = |label| {
            let cells = layers.iter().map(|&layer| build_cell(label, layer));
            context! { label, cells => Vec::from_iter(cells) }
        };
        context! {
            title => &self.title,
            layers => &layers,
            rows => Vec::from_iter(self.labels.iter().map(build_row)),
        }
    }
}

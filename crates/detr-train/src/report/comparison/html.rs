//! The HTML page of a comparison.

use super::tables::{Section, Table};
use super::{ComparisonReport, get_letter};
use crate::report::REPORT_FILE;
use crate::report::curves::read_series;
use crate::report::plot::{self, Interval, Line};
use anyhow::Result;
use detr_data::score::bootstrap::Difference;
use minijinja::{Environment, Value, context};

impl From<Table> for Value {
    fn from(Table { header, rows }: Table) -> Self {
        context! { header, rows }
    }
}

impl ComparisonReport<'_> {
    /// Returns the self-contained page.
    pub fn render_html(&self) -> Result<String> {
        let build_section_context = |section: Section| {
            let [summary, classes] = self.build_metric_tables(&section);
            let x_label = format!("{} - A, percentage points", section.letter);
            Ok(context! {
                kind => section.kind,
                letter => section.letter,
                summary,
                summary_plot => plot_differences(&section.summary, &x_label)?,
                classes,
                class_plot => plot_differences(&section.classes, &x_label)?,
                errors => section.errors,
            })
        };
        let sections: Result<Vec<_>> = self.list_sections().into_iter().map(build_section_context).collect();
        let candidates = self.candidates.iter().enumerate().map(|(index, candidate)| {
            context! { letter => get_letter(index), source => &candidate.source }
        });
        let context = context! {
            candidates => Vec::from_iter(candidates),
            split => &self.split.name,
            image_count => self.split.dataset.len(),
            notes => self.describe_intervals().join(" "),
            recipes => self.build_recipe_table(),
            sections => sections?,
            curves => self.plot_curves()?,
        };
        Ok(Environment::new().render_named_str(REPORT_FILE, include_str!("page.html"), context)?)
    }

    /// Returns a plot for each series that any run has logged, with a line for each run.
    fn plot_curves(&self) -> Result<Vec<Value>> {
        let mut plots: Vec<(String, Vec<Line>)> = Vec::new();
        // Every plot has a line for every candidate, so that each has one colour throughout.
        let create_empty_lines = || {
            let names = (self.candidates.iter().enumerate())
                .map(|(index, candidate)| format!("{}: {}", get_letter(index), candidate.source));
            names.map(|name| Line { name, points: Vec::new() }).collect()
        };
        for (index, candidate) in self.candidates.iter().enumerate() {
            let Some(run_directory) = &candidate.run_directory else { continue };
            for series in read_series(run_directory)? {
                let position = plots.iter().position(|(label, _)| *label == series.label);
                let (_, lines) = match position {
                    Some(position) => &mut plots[position],
                    None => plots.push_mut((series.label, create_empty_lines())),
                };
                lines[index].points = series.points;
            }
        }
        let plot_series = |(label, lines): &(String, Vec<Line>)| {
            Ok(Value::from_safe_string(plot::plot_lines(lines, "step", label)?))
        };
        plots.iter().map(plot_series).collect()
    }
}

fn plot_differences(metrics: &[(String, Difference)], x_label: &str) -> Result<Value> {
    let intervals = metrics.iter().map(|(name, metric)| Interval {
        name: name.clone(),
        value: metric.difference.map(|difference| 100.0 * difference),
        bounds: metric.low.zip(metric.high).map(|(low, high)| [100.0 * low, 100.0 * high]),
        is_resolved: metric.is_resolved(),
    });
    Ok(Value::from_safe_string(plot::plot_intervals(&Vec::from_iter(intervals), x_label)?))
}

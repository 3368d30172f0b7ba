//! Output for people and for TensorBoard: the HTML report of an evaluation, plots and drawn images.

pub mod comparison;
pub mod curves;
mod diagnostics;
pub mod draw;
mod error_analysis;
pub mod metrics;
pub mod plot;
pub mod tensorboard;
pub mod zero_ablation;

use crate::eval::scores::Scores;
use crate::process::console::format_percentage;
use anyhow::Result;
use detr_data::score::{ClassAp, ErrorAnalysis};
use detr_data::{ObjectDistribution, Split, files};
use minijinja::{Environment, Value, context};
use std::path::Path;

/// The report's file name, in a run directory or in the output directory of `eval`.
pub const REPORT_FILE: &str = "report.html";

/// The contents of a self-contained HTML page about one evaluation.
pub struct EvaluationReport<'a> {
    /// Names the weights or the result file that was evaluated.
    pub title: String,
    pub split: &'a Split,
    pub scores: &'a Scores,
    /// `None` if no boxes were evaluated.
    pub error_analysis: Option<&'a ErrorAnalysis>,
    /// The run that produced the weights. Its metrics log gives the training curves.
    pub run_directory: Option<&'a Path>,
}

impl EvaluationReport<'_> {
    /// Writes [`REPORT_FILE`] in `output_directory`.
    pub fn write(&self, output_directory: &Path) -> Result<()> {
        let (scores, dataset) = (self.scores, &*self.split.dataset);
        let class_counts =
            dataset.categories().iter().zip(ObjectDistribution::compute(dataset).counts_by_class);
        let thing_counts = class_counts.filter(|(class, _)| class.is_thing);
        let build_class_context = |(class, (_, object_count)): (&ClassAp, _)| {
            let curve = (!class.precisions.is_empty())
                .then(|| plot::plot_precision_recall(&class.precisions));
            Ok(context! {
                name => &class.label,
                object_count,
                ap => format_percentage(class.ap),
                ap50 => format_percentage(class.ap50),
                curve => curve.transpose()?.map(Value::from_safe_string),
            })
        };
        let classes =
            scores.bbox.as_ref().or(scores.segm.as_ref()).map_or(&[][..], |ap| &ap.classes);
        let classes = classes.iter().zip(thing_counts).map(build_class_context);
        let curves = self.run_directory.map(curves::plot_training_curves).transpose()?;
        let errors =
            self.error_analysis.map(|analysis| error_analysis::build_context(analysis, dataset));
        let context = context! {
            style => Value::from_safe_string(include_str!("report.css").into()),
            title => &self.title,
            split => &self.split.name,
            image_count => dataset.len(),
            tables => scores.build_summary_tables(),
            curves => Vec::from_iter(curves.into_iter().flatten().map(Value::from_safe_string)),
            iou_type => if scores.bbox.is_some() { "boxes" } else { "masks" },
            classes => classes.collect::<Result<Vec<_>>>()?,
            diagnostics => diagnostics::build_context(scores, dataset)?,
            errors => errors.transpose()?,
        };
        let template = include_str!("report.html");
        let html = Environment::new().render_named_str(REPORT_FILE, template, context)?;
        Ok(files::write(&output_directory.join(REPORT_FILE), html)?)
    }
}

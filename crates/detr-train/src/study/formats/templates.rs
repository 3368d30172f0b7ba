//! The Markdown, LaTeX and HTML reports, rendered with minijinja. Every expression is auto-escaped.

use crate::study::report::{StudyReport, StudyTable};
use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Value, context};
use std::fmt::Write;

pub fn render_markdown(report: &StudyReport) -> Result<String> {
    render_escaped(include_str!("report.md.jinja"), escape_markdown, report)
}

pub fn render_latex(report: &StudyReport) -> Result<String> {
    render_escaped(include_str!("report.tex.jinja"), escape_latex, report)
}

pub fn render_html(report: &StudyReport) -> Result<String> {
    let details = report.studies.iter().map(build_details_context).collect::<Result<Vec<_>>>()?;
    let context = context! { details, recipe_toml => &report.recipe_toml, ..build_context(report) };
    Ok(Environment::new().render_named_str("report.html", include_str!("report.html"), context)?)
}

/// Renders `template`. In the value of each expression, a character is replaced by its escape
/// sequence if `escape` returns one. A control character becomes a space, so that a row stays on one line.
fn render_escaped(
    template: &str,
    escape: fn(char) -> Option<String>,
    report: &StudyReport,
) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
    environment.set_formatter(move |output, _, value| {
        for character in value.to_string().chars() {
            match escape(character) {
                Some(sequence) => output.write_str(&sequence)?,
                None => output.write_char(if character.is_control() { ' ' } else { character })?,
            }
        }
        Ok(())
    });
    Ok(environment.render_str(template, build_context(report))?)
}

fn escape_markdown(character: char) -> Option<String> {
    match character {
        '<' => Some("&lt;".into()),
        _ => r"\`*_[]>|&#~$!".contains(character).then(|| format!("\\{character}")),
    }
}

fn escape_latex(character: char) -> Option<String> {
    match character {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => Some(format!("\\{character}")),
        '\\' => Some("\\textbackslash{}".into()),
        '~' | '^' => Some(format!("\\{character}{{}}")),
        '<' | '>' | '|' | '[' | '*' => Some(format!("${character}$")),
        'Δ' => Some("$\\Delta$".into()),
        '±' => Some("$\\pm$".into()),
        _ => None,
    }
}

/// Returns the variables that all three templates use.
fn build_context(report: &StudyReport) -> Value {
    let build_study_context = |study: &StudyTable| {
        context! {
            title => study.format_title(),
            header => study.format_header(),
            rows => study.format_rows(report.seed_count),
            notes => study.format_notes(),
        }
    };
    let studies = Vec::from_iter(report.studies.iter().map(build_study_context));
    context! { method => report.format_method(), studies }
}

/// Returns the variables of the plots and the error tables of `study`, which only the HTML has.
fn build_details_context(study: &StudyTable) -> Result<Value> {
    let mark_safe =
        |svgs: Vec<String>| Vec::from_iter(svgs.into_iter().map(Value::from_safe_string));
    Ok(context! {
        difference_plot => Value::from_safe_string(study.plot_differences()?),
        mean_plots => mark_safe(study.plot_mean_curves()?.into()),
        seed_plots => mark_safe(study.plot_seed_curves()?),
        iou_type => if study.metric.is_for_masks() { "masks" } else { "boxes" },
        error_header => study.format_error_header(),
        error_gains => study.format_error_rows(|summary| summary.ap50_gain, 100.0),
        error_counts => study.format_error_rows(|summary| summary.count, 1.0),
    })
}

//! Console output: messages, tables and progress. With `--json`, only the result goes to standard output.

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;
use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::time::{Duration, Instant};

/// The output mode of a command.
#[derive(Clone, Copy)]
pub enum Console {
    Text,
    Json,
    /// The mode of all ranks but the main one.
    Silent,
}

impl Console {
    /// Prints a line. A write error is ignored, so that a closed pipe does not end a run.
    pub fn log_message(self, text: impl Display) {
        let text = replace_control_characters(&text.to_string());
        let _ = match self {
            Self::Text => writeln!(stdout(), "{text}"),
            Self::Json => writeln!(stderr(), "{text}"),
            Self::Silent => Ok(()),
        };
    }

    /// Prints a command's result: `value` as JSON, or else the text that `format_text` returns.
    pub fn print_result(
        self,
        value: &impl Serialize,
        format_text: impl FnOnce() -> String,
    ) -> Result<()> {
        let text = match self {
            Self::Text => replace_control_characters(&format_text()),
            Self::Json => serde_json::to_string(value)?,
            Self::Silent => return Ok(()),
        };
        match writeln!(stdout(), "{text}") {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Replaces control characters, so that a label or a file name cannot inject terminal escape sequences.
pub fn replace_control_characters(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// Formats a table whose first column is left-aligned text, and whose others are right-aligned numbers.
pub fn format_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

/// Formats a table as CSV. Users' text in `rows` must have passed through [`escape_formula`].
pub fn format_csv(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Prefixes an apostrophe to `text` if a spreadsheet would evaluate it as a formula.
pub fn escape_formula(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text.into()
    }
}

/// Formats a fraction as a percentage with one decimal, as the paper prints AP.
pub fn format_percentage(fraction: Option<f64>) -> String {
    fraction.map_or("n/a".into(), |fraction| format!("{:.1}", 100.0 * fraction))
}

/// Formats a count with thousands separators: `41,302,368`.
pub fn format_count(count: usize) -> String {
    indicatif::HumanCount(count as u64).to_string()
}

/// The time between progress lines when standard error is not a terminal.
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(15);

/// A progress bar on a terminal, and otherwise an occasional line.
pub struct Progress {
    bar: ProgressBar,
    /// `None` if the console is silent.
    last_line_time: Option<Instant>,
}

impl Console {
    /// Starts reporting progress, with `completed` of `total` items of `unit` already done.
    pub fn start_progress(self, unit: &'static str, completed: usize, total: usize) -> Progress {
        let template = "{prefix} {pos}/{len} {wide_bar} {msg}  {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(total as u64)
            .with_style(style)
            .with_prefix(unit)
            .with_position(completed as u64);
        bar.reset_eta();
        let is_visible = !matches!(self, Self::Silent);
        if !is_visible {
            bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
        Progress { bar, last_line_time: is_visible.then(Instant::now) }
    }
}

impl Progress {
    /// Records `count` more completed items, and shows `message` beside the bar.
    pub fn advance(&mut self, count: usize, message: String) {
        self.bar.inc(count as u64);
        if self.bar.is_hidden()
            && self.last_line_time.is_some_and(|last| last.elapsed() > PROGRESS_LINE_INTERVAL)
        {
            self.last_line_time = Some(Instant::now());
            let (unit, completed, total) =
                (self.bar.prefix(), self.bar.position(), self.bar.length().unwrap_or(0));
            let _ = writeln!(
                stderr(),
                "{unit} {completed}/{total}  {message}  {} left",
                HumanDuration(self.bar.eta())
            );
        }
        self.bar.set_message(message);
    }

    /// Hides the bar while `work` prints.
    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.bar.suspend(work)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

//! Renders a study report as text, Markdown, CSV, LaTeX and HTML. Each format escapes user input.

mod csv;
mod notes;
mod plots;
mod table;
mod templates;

use super::archive::update_archive;
use super::directory::{REPORT_FILES, lock_study};
use super::report::{StudyReport, StudyTable};
use crate::process::console::format_table;
use anyhow::Result;
use detr_data::files;
use std::path::Path;

impl StudyReport {
    /// Writes `report.md`, `.csv`, `.tex` and `.html` in `output_directory`. They also include the
    /// studies that were reported there earlier.
    pub fn write(&self, output_directory: &Path) -> Result<()> {
        let _lock = lock_study(output_directory)?;
        let merged = Self {
            recipe: self.recipe.clone(),
            seed_count: self.seed_count,
            studies: update_archive(output_directory, &self.studies)?,
            recipe_toml: self.recipe_toml.clone(),
        };
        let documents = [
            templates::render_markdown(&merged)?,
            csv::render_csv(&merged)?,
            templates::render_latex(&merged)?,
            templates::render_html(&merged)?,
        ];
        for (name, document) in REPORT_FILES.iter().zip(documents) {
            files::write(&output_directory.join(name), document)?;
        }
        Ok(())
    }

    /// Formats the tables for the terminal.
    pub fn format_tables(&self) -> String {
        let format_study = |study: &StudyTable| {
            let header = study.format_header();
            let header = Vec::from_iter(header.iter().map(String::as_str));
            let table = format_table(&header, study.format_rows(self.seed_count));
            let notes = String::from_iter(study.format_notes().into_iter().map(|note| note + "\n"));
            format!("\n{}\n{table}\n{notes}", study.format_title())
        };
        self.studies.iter().map(format_study).collect()
    }
}

#[cfg(test)]
mod tests;

//! The studies that are registered in a [`Lab`].

use super::config::Study;
use crate::train::lab::{Lab, find_entry_or_file};
use anyhow::Result;
use toml::Table;

impl Lab {
    /// Registers the study `name` for `ablate`, with one row for each of `ablations`.
    pub fn add_study(&mut self, name: &str, description: &str, ablations: &[&str]) {
        let study = Table::from_iter([
            ("description".into(), description.into()),
            ("ablations".into(), ablations.to_vec().into()),
        ]);
        self.studies.retain(|(registered, _)| registered != name);
        self.studies.push((name.into(), study));
    }

    /// Returns the registered study `name`, or else reads the study file at that path.
    pub(crate) fn find_study(&self, name: &str) -> Result<Study> {
        find_entry_or_file(&self.studies, "study", name)
    }
}

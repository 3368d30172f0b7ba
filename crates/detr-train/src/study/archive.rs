//! `studies.json`: the tables of all studies that were reported in one output directory.

use super::curves::Curves;
use super::directory::{REPORT_FILES, RUNS_DIRECTORY};
use super::report::StudyTable;
use super::statistics::{Difference, Test};
use anyhow::{Result, ensure};
use detr_data::files;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The version of the archive's format.
const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Archive {
    format: u32,
    /// Each table with the curves of its rows, which a table's own serialisation omits.
    studies: Vec<(StudyTable, Vec<Curves>)>,
}

/// Adds `tables` to the archive in `output_directory`, replacing stored tables with the same names,
/// and returns all its tables. The caller must hold the study's lock.
pub fn update_archive(output_directory: &Path, tables: &[StudyTable]) -> Result<Vec<StudyTable>> {
    let path = output_directory.join(RUNS_DIRECTORY).join("studies.json");
    let archive = match path.exists() {
        true => files::read_json(&path)?,
        false => back_up_format_1_report(output_directory).map(|()| Archive::default())?,
    };
    let Archive { format, mut studies } = archive;
    ensure!(
        format <= FORMAT_VERSION,
        "{} has format {format}, but this release reads formats up to {FORMAT_VERSION}; upgrade it",
        path.display()
    );
    studies.retain(|(stored, _)| tables.iter().all(|table| table.name != stored.name));
    let list_curves =
        |table: &StudyTable| table.rows.iter().map(|row| row.curves.clone()).collect();
    studies.extend(tables.iter().map(|table| (table.clone(), list_curves(table))));
    let archive = Archive { format: FORMAT_VERSION, studies };
    files::write(&path, serde_json::to_string(&archive)?)?;

    let restore_table = |(mut table, curves): (StudyTable, Vec<Curves>)| {
        for (row, curves) in table.rows.iter_mut().zip(curves) {
            // Tables that predate these fields have Welch's intervals.
            let test = row.test.or(row.margin.and(Some(Test::WelchT)));
            row.set_difference(Difference { change: row.change, margin: row.margin, test });
            row.set_curves(curves);
        }
        table
    };
    Ok(archive.studies.into_iter().map(restore_table).collect())
}

/// Renames the files of a format-1 report, which has no archive from which to restore its tables.
fn back_up_format_1_report(output_directory: &Path) -> Result<()> {
    for name in REPORT_FILES {
        let path = output_directory.join(name);
        if path.exists() {
            std::fs::rename(path, output_directory.join(format!("format-1-{name}")))?;
        }
    }
    Ok(())
}

//! The `export` command.

use super::context::Context;
use super::output_directory::OutputDirectoryLock;
use crate::train::run_directory::create_numbered_directory;
use anyhow::Result;
use detr::Weights;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id, a run directory or a file
    #[arg(long, value_name = "HUB_ID|PATH")]
    weights: String,
    /// The directory for transformers' from_pretrained [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
}

pub fn run(args: Args, Context { lab, console, .. }: &Context) -> Result<()> {
    let weights = Weights::load(&args.weights)?;
    let directory =
        args.output_directory.map_or_else(|| create_numbered_directory("export"), Ok)?;
    let _lock = OutputDirectoryLock::acquire(&directory, &Weights::EXPORT_FILE_NAMES)?;
    weights.export(&directory, &lab.parts)?;
    let path = directory.display().to_string();
    console.print_result(&serde_json::json!({ "folder": path }), || format!("exported to {path}"))
}

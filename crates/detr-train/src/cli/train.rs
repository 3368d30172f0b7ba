//! The `train` command.

use super::context::Context;
use super::options::RecipeArgs;
use super::signals::install_signal_handler;
use crate::process::console::Console;
use crate::process::{CancellationToken, ProcessGroup};
use crate::recipe::Recipe;
use crate::train::run_directory::RECIPE_FILE;
use crate::train::trainer::TrainerBuilder;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

#[derive(clap::Args, Default, PartialEq)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// The run directory [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Resume the run in this directory; add --data if its data has moved
    #[arg(long, value_name = "DIR", conflicts_with = "output_directory")]
    resume: Option<PathBuf>,
    /// Keep a frozen backbone's features in this directory, to share them with other runs [default: in memory, until the run ends]
    #[arg(long = "feature-cache", value_name = "DIR")]
    feature_cache_directory: Option<PathBuf>,
    /// Save and stop when standard input closes, so that no run outlives the `ablate` that started it
    #[arg(long, hide = true)]
    pub supervised: bool,
}

impl Args {
    /// Returns whether the run's steps may use bf16, without reading its data or weights.
    pub fn may_use_bf16(&self, context: &Context) -> Result<bool> {
        match self.get_resumed_directory()? {
            Some(directory) => Ok(context.lab.read_run_recipe(directory, &[])?.train.bf16),
            None => self.recipe.to_draft(context)?.may_use_bf16(context.lab),
        }
    }

    fn get_resumed_directory(&self) -> Result<Option<&Path>> {
        if let Some(directory) = &self.resume {
            ensure!(
                directory.join(RECIPE_FILE).is_file(),
                "{} is not a run directory: it has no {RECIPE_FILE}",
                directory.display()
            );
        }
        Ok(self.resume.as_deref())
    }
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    match context.launch {
        Some(launch) if launch.has_other_ranks() => {
            ProcessGroup::run_distributed(&context.device, |group| run_rank(args, context, group))
        }
        _ => run_rank(args, context, ProcessGroup::SINGLE_PROCESS),
    }
}

fn run_rank(args: Args, context: &Context, process_group: ProcessGroup) -> Result<()> {
    let console = if process_group.is_main_rank() { context.console } else { Console::Silent };
    let on_recipe_resolved = |recipe: &Recipe| {
        let bf16_request = context.global_args.get_bf16_request();
        ensure!(
            args.resume.is_none() || bf16_request.is_none_or(|bf16| bf16 == recipe.train.bf16),
            "`--resume` keeps the run's own precision; omit `--precision`"
        );
        console.log_message(format!(
            "recipe {}, seed {}, {}",
            recipe.format_title(),
            recipe.seed,
            context.describe_hardware_with(recipe.train.bf16)
        ));
        Ok(())
    };
    let cancellation = CancellationToken::default();
    let builder = TrainerBuilder {
        lab: context.lab,
        device: &context.device,
        process_group,
        console,
        cancellation: cancellation.clone(),
        feature_cache_directory: args.feature_cache_directory.as_deref(),
        on_recipe_resolved: &on_recipe_resolved,
    };
    let trainer = match args.get_resumed_directory()? {
        None => {
            builder.start_run(args.recipe.to_draft(context)?, args.output_directory.as_deref())?
        }
        Some(directory) => builder.resume_run(directory, &args.recipe.to_resume_edits()?)?,
    };
    install_signal_handler(cancellation.clone())?;
    if args.supervised {
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            cancellation.cancel();
        });
    }
    let scores = trainer.run()?;
    console.print_result(&scores, || format!("\n{}", scores.format_tables()))
}

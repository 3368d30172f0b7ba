//! The command line. Each command has a file with its arguments and its implementation.

mod ablate;
mod attention;
mod bench;
mod check;
mod compare;
mod context;
mod eval;
mod export;
mod inspect;
mod instance_grid;
mod options;
mod output_directory;
mod predict;
mod signals;
mod split;
mod train;
pub mod workloads;
mod zero_ablate;

use crate::process::console::{Console, replace_control_characters};
use crate::process::group::{self, Launch};
use crate::train::lab::Lab;
use anyhow::{Error, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use context::{Context, GlobalArgs};
use detr_nn::runtime::{self, Precision};
use std::ffi::OsString;
use std::process::ExitCode;
use toml::{Table, Value};

/// Train, evaluate and ablate DETR. Without a command, it trains.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    train_args: train::Args,
    #[command(flatten)]
    global_args: GlobalArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model, or resume a run
    Train(train::Args),
    /// Evaluate weights or a file of detections on labelled images
    Eval(eval::Args),
    /// Compare two models or files of detections, with bootstrap intervals over the images
    Compare(compare::Args),
    /// Detect the objects in images
    Predict(predict::Args),
    /// Count a recipe's parameters and GFLOPs, and a data set's images and objects
    Inspect(inspect::Args),
    /// Run ablation studies over several seeds, and write their tables
    Ablate(ablate::Args),
    /// Evaluate trained weights with each attention and FFN branch set to zero in turn
    ZeroAblate(zero_ablate::Args),
    /// Count the objects that a model misses in grids of 1 to 100 copies of one object
    InstanceGrid(instance_grid::Args),
    /// Draw attention maps, and the distribution of each query's boxes
    Attention(attention::Args),
    /// Write a directory that the transformers library loads
    Export(export::Args),
    /// Compare every op and a few training steps on this device with the reference implementations
    Check,
    /// Time a training step, a forward pass and the matcher
    Bench(bench::Args),
}

impl Command {
    /// Returns the precision at which GPU kernels must pass their check before the command runs.
    /// It is `None` for a command that runs no model on the GPU, or that tests the kernels as they are.
    fn get_precision_to_check(&self, context: &Context) -> Result<Option<Precision>> {
        Ok(match self {
            _ if context.device.is_cpu() => None,
            Self::Train(args) if args.may_use_bf16(context)? => Some(Precision::Bf16),
            Self::Inspect(_) | Self::Export(_) | Self::Check | Self::Bench(_) => None,
            _ => Some(runtime::get_precision()),
        })
    }

    fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Train(args) => train::run(args, context),
            Self::Eval(args) => eval::run(args, context),
            Self::Compare(args) => compare::run(args, context),
            Self::Predict(args) => predict::run(args, context),
            Self::Inspect(args) => inspect::run(args, context),
            Self::Ablate(args) => ablate::run(args, context),
            Self::ZeroAblate(args) => zero_ablate::run(args, context),
            Self::InstanceGrid(args) => instance_grid::run(args, context),
            Self::Attention(args) => attention::run(args, context),
            Self::Export(args) => export::run(args, context),
            Self::Check => check::run(context),
            Self::Bench(args) => bench::run(args, context),
        }
    }
}

impl Lab {
    /// Parses the process's arguments and runs that command. Call it from `main`, before any thread is started.
    pub fn run(self) -> ExitCode {
        self.run_with_arguments(std::env::args_os())
    }

    /// Like [`Lab::run`], with these `arguments`, of which the first is the program's name.
    /// A process may call it once, because it sets up the thread pool and the signal handler.
    pub fn run_with_arguments(
        self,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> ExitCode {
        match run_command(&self, parse_arguments(&self, arguments.into_iter().map(Into::into))) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                print_error(&error);
                group::abort();
                ExitCode::FAILURE
            }
        }
    }
}

/// Exits the process on invalid arguments, and after `--help`.
fn parse_arguments(lab: &Lab, arguments: impl Iterator<Item = OsString>) -> Cli {
    let catalog = format_catalog(lab);
    let add_catalog = |command: clap::Command| command.after_help(&catalog);
    let command = ["train", "inspect", "ablate"]
        .into_iter()
        .fold(add_catalog(Cli::command()), |command, name| {
            command.mut_subcommand(name, add_catalog)
        });
    Cli::from_arg_matches(&command.get_matches_from(arguments)).unwrap_or_else(|error| error.exit())
}

fn run_command(lab: &Lab, Cli { command, train_args, global_args }: Cli) -> Result<()> {
    ensure!(
        command.is_none() || train_args == train::Args::default(),
        "a command's options come after its name"
    );
    let command = command.unwrap_or(Command::Train(train_args));
    let launch =
        Launch::detect().filter(|_| matches!(&command, Command::Train(args) if !args.supervised));
    let granted_thread_count = launch.and_then(Launch::set_core_affinity);
    runtime::use_threads(global_args.threads.map(usize::from).or(granted_thread_count))?;
    runtime::run_on_thread_pool(|| {
        let device = global_args.open_device(launch.map_or(0, |launch| launch.local_rank))?;
        let console = if global_args.json { Console::Json } else { Console::Text };
        let context = Context { lab, global_args, launch, device, console };
        if context.is_bf16_requested() && !runtime::supports_bf16(&context.device)? {
            console.log_message(match context.device.is_cpu() {
                true => "bf16 needs a processor with AVX512-BF16, so this one uses f32",
                false => {
                    "bf16 needs a GPU of compute capability 8.0 or later, so this one uses f32"
                }
            });
        }
        // In training, `--precision` is an edit to the recipe, which a later `--set` overrides.
        if context.is_bf16_requested() && !matches!(command, Command::Train(_)) {
            runtime::use_bf16();
        }
        if let Some(precision) = command.get_precision_to_check(&context)? {
            runtime::with_precision(precision, || check::check_gpu_on_first_use(&context))?;
        }
        command.run(&context)
    })
}

fn print_error(error: &Error) {
    // With RUST_BACKTRACE set, candle adds a backtrace to its messages.
    let message = format!("{error:#}");
    let message = message.split("\n   0: ").next().unwrap_or(&message).trim_end();
    eprintln!("error: {}", replace_control_characters(message));
    // An error of training already has this advice.
    if runtime::is_out_of_memory(error) && !message.contains("`--image-size`") {
        eprintln!("the GPU is out of memory: lower `--image-size`, or use `--precision bf16`");
    }
}

/// Lists the names and descriptions of the recipes, ablations and studies, for `--help`.
fn format_catalog(lab: &Lab) -> String {
    let format_line = |name: &str, description: &str| format!("  {name:<16} {description}\n");
    let format_tables = |entries: &[(String, Table)]| -> String {
        let lines = entries.iter().map(|(name, table)| {
            format_line(name, table.get("description").and_then(Value::as_str).unwrap_or_default())
        });
        lines.collect()
    };
    let ablations =
        lab.ablations.iter().map(|(name, ablation)| format_line(name, &ablation.description));
    format!(
        "Recipes:\n{}\nAblations:\n{}\nStudies:\n{}\n",
        format_tables(&lab.recipes),
        ablations.collect::<String>(),
        format_tables(&lab.studies)
    )
}

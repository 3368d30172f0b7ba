//! The `ablate` command.

use super::context::Context;
use super::options::RecipeArgs;
use super::signals::install_signal_handler;
use crate::process::CancellationToken;
use crate::process::console::Console;
use crate::study::{
    MIN_SEQUENTIAL_SEED_COUNT, Plan, Run, StudyReport, WorkerPool, keep_format_1_settings,
};
use crate::train::run_directory::create_numbered_directory;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

const DEFAULT_SEED_COUNT: usize = 3;
/// The default of `--seeds` with `--resolve`.
const DEFAULT_MAX_SEED_COUNT: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Studies by name, or study files. Without --recipe, they run on the first one's own recipe, or without --data on shapes-study
    #[arg(value_name = "STUDY", required = true)]
    studies: Vec<String>,
    /// The number of runs per row, with consecutive seeds that start at the recipe's [default: 3; with --resolve, at most 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    seeds: Option<u16>,
    /// Start with 5 seeds, and add more until every interval's half-width is under this many AP points, or --seeds is reached
    #[arg(long = "resolve", value_name = "AP", value_parser = parse_margin, allow_negative_numbers = true, conflicts_with = "shard")]
    target_margin: Option<f64>,
    /// The directory for the runs and the report. Give it again to resume [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// The number of concurrent runs [default: as many as suit the model's size]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Train only every Nth run, starting at index I (from 0), as one task of a job array
    #[arg(long, value_name = "I/N", value_parser = parse_shard, requires = "output_directory")]
    shard: Option<(usize, usize)>,
    #[command(flatten)]
    recipe: RecipeArgs,
}

fn parse_shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text
        .split_once('/')
        .and_then(|(index, count)| Some((index.parse().ok()?, count.parse().ok()?)));
    numbers.filter(|(index, count)| index < count).ok_or("expected I/N with I below N, such as 0/4")
}

fn parse_margin(text: &str) -> Result<f64, &'static str> {
    let points = text.parse().ok().filter(|points| 0.0 < *points && *points <= 100.0);
    points.ok_or("expected a half-width in AP points, above 0 and at most 100")
}

fn build_plan(args: &Args, context: &Context) -> Result<Plan> {
    let Context { lab, device, .. } = context;
    // A built-in study's recipe is for generated scenes, so `--data` takes precedence over it.
    let is_built_in = lab.studies.iter().any(|(name, _)| *name == args.studies[0]);
    let study_recipe = lab
        .find_study(&args.studies[0])?
        .recipe
        .filter(|_| !is_built_in || args.recipe.data.is_none());
    let default_recipe = args.recipe.choose_default_recipe("shapes-study", true)?;
    let mut baseline = args
        .recipe
        .to_draft_with_default(context, study_recipe.as_deref().unwrap_or(default_recipe))?;
    args.output_directory
        .iter()
        .for_each(|directory| keep_format_1_settings(lab, directory, &mut baseline));
    Plan::new(lab, baseline, &args.studies, device)
}

/// Creates `seed_count` runs of each variant in `directory`, and logs their description.
fn create_runs(
    plan: &Plan,
    directory: &Path,
    seed_count: usize,
    context: &Context,
) -> Result<Vec<Run>> {
    let runs = plan.create_runs(context.lab, directory, seed_count)?;
    context.console.log_message(format!(
        "recipe {}, {}: {} runs in {}",
        plan.variants[0].recipe.format_title(),
        context.describe_hardware_with(plan.variants[0].recipe.train.bf16),
        runs.len(),
        directory.display()
    ));
    let unverified_count = plan.check_inputs(&runs)?;
    if unverified_count > 0 {
        context.console.log_message(format!("{unverified_count} runs have format 1, which does not record their data; they count only if it is unchanged"));
    }
    Ok(runs)
}

/// Returns whether `--resolve` adds a seed after `report`, and logs the reason. The decision reads
/// only the intervals' widths, because stopping on significance would bias the differences.
fn needs_another_seed(
    report: &StudyReport,
    target_margin: f64,
    max_seed_count: usize,
    console: Console,
) -> bool {
    let Some(margin) = report.get_max_margin().map(|fraction| 100.0 * fraction) else {
        console.log_message("no row has an interval, so `--resolve` adds no seed");
        return false;
    };
    let (needs_seed, decision) = if margin < target_margin {
        (false, format!("under {target_margin}"))
    } else if report.seed_count < max_seed_count {
        (true, format!("not under {target_margin}; adding a seed"))
    } else {
        (false, format!("not under {target_margin}; raise `--seeds` to continue"))
    };
    console.log_message(format!(
        "with {} seeds, the largest half-width is {margin:.2}, which is {decision}",
        report.seed_count
    ));
    needs_seed
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let Context { lab, console, global_args, device, .. } = context;
    let plan = build_plan(&args, context)?;
    let directory = args.output_directory.map_or_else(|| create_numbered_directory("study"), Ok)?;
    let (default_seed_count, min_seed_count) = match args.target_margin {
        Some(_) => (
            DEFAULT_MAX_SEED_COUNT,
            plan.count_finished_seeds(&directory).max(MIN_SEQUENTIAL_SEED_COUNT),
        ),
        None => (DEFAULT_SEED_COUNT, usize::MAX),
    };
    let max_seed_count = args.seeds.map_or(default_seed_count, usize::from);
    let mut runs = create_runs(&plan, &directory, min_seed_count.min(max_seed_count), context)?;

    let (shard_index, shard_count) = args.shard.unwrap_or((0, 1));
    let workers = WorkerPool::new(
        &global_args.device,
        device,
        args.jobs.map(usize::from),
        plan.variants[0].size.gflops,
        &directory,
    );
    let cancellation = CancellationToken::default();
    install_signal_handler(cancellation.clone())?;
    let (report, failures) = loop {
        let shard_runs: Vec<_> = runs.iter().skip(shard_index).step_by(shard_count).collect();
        let failures = workers.train_runs(&shard_runs, *console, &cancellation)?;

        plan.check_inputs(&runs)?;
        let unfinished_count = runs.iter().filter(|run| !run.is_finished()).count();
        let report = StudyReport::new(&plan, &runs, lab)?;
        // Until every task has finished, a report could be overwritten by an older one.
        if unfinished_count <= failures.len() {
            report.write(&directory)?;
            console.log_message(format!(
                "the report is {}, also as .md, .csv and .tex",
                directory.join("report.html").display()
            ));
        } else {
            console.log_message(format!(
                "{unfinished_count} runs are left to other tasks; the last to finish writes the report"
            ));
        }
        let needs_seed = |target| needs_another_seed(&report, target, max_seed_count, *console);
        if unfinished_count > 0 || !args.target_margin.is_some_and(needs_seed) {
            break (report, failures);
        }
        runs = create_runs(&plan, &directory, report.seed_count + 1, context)?;
    };
    console.print_result(&report, || report.format_tables())?;
    ensure!(
        failures.is_empty(),
        "{} runs failed, and the same command retries them:\n  {}",
        failures.len(),
        failures.join("\n  ")
    );
    Ok(())
}

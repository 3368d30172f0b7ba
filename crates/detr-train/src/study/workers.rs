//! Trains a study's runs concurrently, each in its own child process.

use super::directory::RUNS_DIRECTORY;
use super::plan::{DIVERGENCE_FILE, Run};
use crate::eval::scores::Scores;
use crate::process::CancellationToken;
use crate::process::console::Console;
use crate::report::metrics::METRICS_FILE;
use crate::train::feature_cache;
use crate::train::learner::DivergenceError;
use crate::train::run_directory::SCORES_FILE;
use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use detr_data::files;
use std::collections::VecDeque;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The file in a run directory that receives the child's standard output and standard error.
const OUTPUT_FILE: &str = "output.log";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A model with fewer GFLOPs per image than this saturates neither a GPU nor two cores.
const SMALL_MODEL_GFLOPS: f64 = 1.0;
/// The maximum number of runs of a small model that share a GPU. Each also needs two cores.
const MAX_JOBS_PER_GPU: usize = 4;

/// The slots in which runs train concurrently.
pub struct WorkerPool {
    /// The `--device` argument of each slot.
    devices: Vec<String>,
    /// The number of threads that the slots share.
    thread_count: usize,
    /// Where the runs share the features of a frozen backbone. Dropping the pool deletes it.
    feature_cache_directory: PathBuf,
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        feature_cache::remove_directory(&self.feature_cache_directory);
    }
}

/// A run that is being trained.
struct Job<'a> {
    run: &'a Run,
    child: Child,
    /// Keeps other `ablate` processes from starting the same run.
    _lock: File,
}

impl WorkerPool {
    /// `device_name` is the `--device` argument, and `device` what it resolved to. Without a
    /// `job_count`, the number of slots depends on `gflops`, the model's GFLOPs per image.
    pub fn new(
        device_name: &str,
        device: &Device,
        job_count: Option<usize>,
        gflops: f64,
        output_directory: &Path,
    ) -> Self {
        let thread_count = rayon::current_num_threads();
        let is_small_model = gflops < SMALL_MODEL_GFLOPS;
        let mut devices = vec![device_name.to_owned()];
        let default_job_count = if device.is_cpu() {
            // A small model has its best throughput with one thread per run. A large one scales well
            // across threads, and each run needs gigabytes of memory.
            if is_small_model { thread_count } else { thread_count.div_ceil(8) }
        } else {
            if !device_name.starts_with("cuda:") {
                devices = (0..detr_nn::runtime::count_gpus())
                    .map(|ordinal| format!("cuda:{ordinal}"))
                    .collect();
            }
            let jobs_per_gpu = (thread_count / 2 / devices.len().max(1)).clamp(1, MAX_JOBS_PER_GPU);
            devices.len() * if is_small_model { jobs_per_gpu } else { 1 }
        };
        let job_count = job_count.unwrap_or(default_job_count);
        Self {
            devices: devices.into_iter().cycle().take(job_count).collect(),
            thread_count,
            feature_cache_directory: output_directory
                .join(RUNS_DIRECTORY)
                .join(feature_cache::DIRECTORY_NAME),
        }
    }

    /// Trains each of `runs` that is unfinished and not locked by another process. Returns an error
    /// message for each run that failed. A divergence is a result, not a failure.
    pub fn train_runs(
        &self,
        runs: &[&Run],
        console: Console,
        cancellation: &CancellationToken,
    ) -> Result<Vec<String>> {
        let mut queue: VecDeque<_> =
            runs.iter().copied().filter(|run| !run.is_finished()).collect();
        let mut progress = console.start_progress("run", runs.len() - queue.len(), runs.len());
        let job_count = self.devices.len().min(queue.len()).max(1);
        let threads_per_job = (self.thread_count / job_count).max(1);
        let mut slots: Vec<Option<Job>> = self.devices.iter().map(|_| None).collect();
        let mut failures = Vec::new();
        while !queue.is_empty() || slots.iter().any(Option::is_some) {
            if cancellation.is_cancelled() {
                // A supervised run saves a checkpoint and exits when its standard input closes.
                slots.iter_mut().flatten().for_each(|job| drop(job.child.stdin.take()));
                slots.iter_mut().flatten().try_for_each(|job| job.child.wait().map(drop))?;
                bail!(
                    "interrupted; the runs are saved, and the same command with this study's `--out` resumes them"
                );
            }
            for (slot, device) in slots.iter_mut().zip(&self.devices) {
                if let Some(job) = slot.take_if(|job| !matches!(job.child.try_wait(), Ok(None))) {
                    let directory = job.run.directory.display();
                    match finish_run(job.run) {
                        Ok(summary) => progress
                            .suspend(|| console.log_message(format!("{directory}: {summary}"))),
                        Err(error) => failures.push(format!("{directory}: {error:#}")),
                    }
                    progress.advance(1, String::new());
                }
                while let Some(run) = queue.pop_front_if(|_| slot.is_none()) {
                    *slot = spawn_job(run, device, threads_per_job, &self.feature_cache_directory)?;
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(failures)
    }
}

/// Starts or resumes `run` in a child process. Returns `None` if another process has locked or
/// finished it.
fn spawn_job<'a>(
    run: &'a Run,
    device: &str,
    thread_count: usize,
    feature_cache_directory: &Path,
) -> Result<Option<Job<'a>>> {
    let open_file = |name| File::options().create(true).append(true).open(run.directory.join(name));
    // A file lock is released when its process exits, so a killed process leaves no stale lock.
    let lock = open_file("claim.lock")
        .with_context(|| format!("could not write in {}", run.directory.display()))?;
    if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) || run.is_finished() {
        return Ok(None);
    }
    // The child of a process that was just killed may still be saving. It holds this lock until it exits.
    let _ = open_file(METRICS_FILE)?.lock();
    let child = Command::new(std::env::current_exe()?)
        .args(["train", "--supervised", "--resume"])
        .arg(&run.directory)
        .args(["--device", device, "--threads", &thread_count.to_string()])
        .arg("--feature-cache")
        .arg(feature_cache_directory)
        .stdin(Stdio::piped())
        .stdout(open_file(OUTPUT_FILE)?)
        .stderr(open_file(OUTPUT_FILE)?)
        .spawn()
        .with_context(|| format!("could not start the run in {}", run.directory.display()))?;
    Ok(Some(Job { run, child, _lock: lock }))
}

/// Returns a summary of `run`, whose process has exited, and marks it if it has diverged. Returns
/// its error if it failed for another reason.
fn finish_run(run: &Run) -> Result<String> {
    if let Ok(scores) = files::read_json::<Scores>(&run.directory.join(SCORES_FILE)) {
        return Ok(scores.format_summary());
    }
    let message = read_error_message(run);
    ensure!(is_divergence_message(&message), message);
    files::write(&run.directory.join(DIVERGENCE_FILE), format!("{message}\n"))?;
    Ok(format!("diverged, and scores 0; delete its {DIVERGENCE_FILE} to retry it: {message}"))
}

/// Returns whether a child's error `message` reports a loss, gradient, matching cost, output or
/// weight that is not finite.
fn is_divergence_message(message: &str) -> bool {
    let remove_digits = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    let errors = [
        DivergenceError.to_string(),
        detr_matcher::Error::NotFinite { object: 0, query: 0 }.to_string(),
        detr::Error::NonFinite(String::new()).to_string(),
    ];
    errors.iter().any(|error| remove_digits(message).contains(&remove_digits(error)))
}

/// Returns the error message that the latest attempt of the failed `run` printed.
fn read_error_message(run: &Run) -> String {
    let output = files::read_text(&run.directory.join(OUTPUT_FILE)).unwrap_or_default();
    // Every attempt starts by printing its recipe.
    let latest_output = output.rsplit("\nrecipe ").next().unwrap_or_default();
    match latest_output.rsplit_once("error: ") {
        Some((_, message)) => message.trim().into(),
        None => format!("the process was killed; see its {OUTPUT_FILE}"),
    }
}

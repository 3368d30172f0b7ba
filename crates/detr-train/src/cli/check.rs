//! The `check` command, and the check of a GPU's kernels on first use.

use super::context::Context;
use crate::process::console::format_table;
use crate::train::check::{self, CheckResult};
use crate::train::run_directory::slugify;
use anyhow::{Result, ensure};
use detr_data::files;
use detr_nn::check::disable_faulty_ops;
use detr_nn::runtime::{self, GpuOp, Precision};
use std::path::{Path, PathBuf};

pub fn run(context: &Context) -> Result<()> {
    let Context { lab, device, console, .. } = context;
    console.log_message(format!(
        "{}, against the reference implementations on the CPU",
        context.describe_hardware()
    ));
    let mut checks = Vec::new();
    for precision in list_precisions(context) {
        checks.extend(check::compare_ops(device, precision));
        checks.extend(check::compare_training(lab, device, precision));
    }
    console.print_result(
        &serde_json::json!({ "ok": checks.iter().all(|check| check.ok), "checks": checks }),
        || {
            let format_row = |CheckResult { name, forward, backward, ok, error }: &CheckResult| {
                vec![
                    name.clone(),
                    format!("{forward:.1e}"),
                    format!("{backward:.1e}"),
                    if *ok {
                        "ok".into()
                    } else {
                        format!("FAILED {}", error.as_deref().unwrap_or_default())
                    },
                ]
            };
            format_table(
                &["relative error of", "forward", "backward", ""],
                checks.iter().map(format_row),
            )
        },
    )?;
    ensure_all_passed(&checks)
}

/// Checks the ops, the first time that this build runs on this model of GPU at this precision, and
/// replaces those that fail with their reference implementations.
pub fn check_gpu_on_first_use(context: &Context) -> Result<()> {
    let Context { device, console, .. } = context;
    let Some(gpu_name) = runtime::get_gpu_name(device) else { return Ok(()) };
    let cache_path = get_cache_path(&gpu_name);
    let failed_ops: Vec<GpuOp> =
        match cache_path.as_ref().and_then(|path| files::read_json(path).ok()) {
            Some(failed_ops) => failed_ops,
            None => {
                console
                    .log_message(format!("checking this build's kernels on the {gpu_name}, once"));
                let failed_ops = disable_faulty_ops(device, &list_precisions(context))?;
                // Without a writable cache, the check runs each time.
                let _ = cache_path.map(|path| write_cache(&path, &failed_ops));
                failed_ops
            }
        };
    for op in failed_ops {
        runtime::disable_gpu_op(device, op)?;
        console.log_message(format!(
            "the GPU kernels of {op:?} fail their check, so its slower reference implementation runs instead; `check` shows the errors"
        ));
    }
    Ok(())
}

fn write_cache(path: &Path, failed_ops: &[GpuOp]) -> Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    Ok(files::write(path, serde_json::to_vec(failed_ops)?)?)
}

/// Returns the path of the cache file that lists the ops that failed on `gpu_name`.
fn get_cache_path(gpu_name: &str) -> Option<PathBuf> {
    let cache_directory = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let binary = std::env::current_exe().ok()?.metadata().ok()?;
    let build_time = binary.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos();
    Some(cache_directory.join("detr-rust/checked").join(format!(
        "{}-{:?}-{}-{build_time}.json",
        slugify(gpu_name),
        runtime::get_precision(),
        binary.len()
    )))
}

/// Returns exact f32, which exposes logic errors, and the precisions at which the device will run.
fn list_precisions(context: &Context) -> Vec<Precision> {
    [Precision::Exact]
        .into_iter()
        .chain(context.device.is_cuda().then_some(Precision::Tf32))
        // Under bf16, the heads and the evaluation of a run still use f32.
        .chain((runtime::get_precision() == Precision::Bf16).then_some(Precision::Bf16))
        .collect()
}

fn ensure_all_passed(checks: &[CheckResult]) -> Result<()> {
    let failed: Vec<_> =
        checks.iter().filter(|check| !check.ok).map(|check| check.name.as_str()).collect();
    ensure!(
        failed.is_empty(),
        "these disagree with their reference implementations: {}",
        failed.join("; ")
    );
    Ok(())
}

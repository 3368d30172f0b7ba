//! The `bench` command.

use super::context::Context;
use super::workloads::{self, RANDOM_BATCH_COUNT, WORKLOADS};
use crate::process::console::format_table;
use anyhow::Result;
use detr_nn::profile::{OpTime, time_ops};
use detr_nn::runtime::{GpuUsage, measure_gpu_usage};
use serde::Serialize;
use std::time::{Duration, Instant};

/// A short workload is repeated until this much time has passed.
const MIN_DURATION: Duration = Duration::from_millis(700);
/// A GPU plans its convolutions in the third repeat.
const WARM_UP_COUNT: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: everything]
    #[arg(value_name = "WORKLOAD", value_parser = WORKLOADS.map(|(name, help)| clap::builder::PossibleValue::new(name).help(help)))]
    workloads: Vec<String>,
    /// Weights for DETR-R50 [default: seeded ones]
    #[arg(long, value_name = "HUB_ID|PATH")]
    weights: Option<String>,
    /// The minimum number of timed repeats, after three to warm up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Also report the time and GFLOP/s of each op and shape on the CPU, from one more repeat
    #[arg(long)]
    ops: bool,
    /// The short side of the images, which are then 4:3 [default: the workload's own]
    #[arg(long, value_name = "SHORT_SIDE", value_parser = clap::value_parser!(u16).range(1..=4096))]
    image_size: Option<u16>,
    /// The number of images in a batch [default: the workload's own]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    batch_size: Option<u16>,
    /// Give every second image of a batch portrait orientation, so that all are padded
    #[arg(long)]
    mixed: bool,
    /// Give each training step new image sizes, as the paper's augmentation does, and report the mean
    #[arg(long, conflicts_with_all = ["image_size", "mixed"])]
    random_sizes: bool,
    /// Only count what a GPU would do, in the emulation; the times are meaningless
    #[cfg(feature = "emulated-gpu")]
    #[arg(long)]
    emulate_gpu: bool,
    /// Any key of the workload's recipe, such as model.backbone.depth=18; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The data set that `augment` reads
    #[arg(long, value_name = "PATH")]
    data: Option<std::path::PathBuf>,
}

#[derive(Serialize)]
struct Timing {
    name: String,
    /// The median, or with random sizes the mean.
    seconds: f64,
    #[serde(rename = "fastest")]
    min_seconds: f64,
    #[serde(rename = "repeats")]
    repeat_count: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ops: Vec<OpTime>,
    /// The mean counts of a repeat, and the peak memory of all.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<GpuUsage>,
}

impl Timing {
    fn format_row(&self) -> Vec<String> {
        let format_time = |seconds| format!("{:.1?}", Duration::from_secs_f64(seconds));
        let mut row = vec![
            self.name.clone(),
            format_time(self.seconds),
            format_time(self.min_seconds),
            self.repeat_count.to_string(),
        ];
        if let Some(usage) = self.gpu {
            row.extend(
                [usage.launch_count, usage.candle_op_count, usage.synchronisation_count]
                    .map(|count| count.to_string()),
            );
            row.extend(
                [usage.uploaded_bytes as f64 / 1e6, usage.peak_bytes as f64 / 1e9]
                    .map(|size| format!("{size:.2}")),
            );
        }
        row
    }

    fn format_op_table(&self) -> String {
        let format_row = |OpTime { name, calls, seconds, multiply_adds }: &OpTime| {
            let gflops_per_second = 2e-9 * *multiply_adds as f64 / seconds;
            vec![
                name.clone(),
                calls.to_string(),
                format!("{:.2}", 1e3 * seconds),
                format!("{gflops_per_second:.0}"),
            ]
        };
        format_table(&[&self.name, "calls", "ms", "GFLOP/s"], self.ops.iter().map(format_row))
            + "\n\n"
    }
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    #[cfg(feature = "emulated-gpu")]
    if args.emulate_gpu {
        let emulation = detr_nn::runtime::Emulation { is_dry_run: true, ..Default::default() };
        return emulation.run(|| run_workloads(&args, context));
    }
    run_workloads(&args, context)
}

fn run_workloads(args: &Args, context: &Context) -> Result<()> {
    context.console.log_message(context.describe_hardware());
    let all_names = WORKLOADS
        .iter()
        .map(|&(name, _)| name)
        .filter(|&name| name != "augment" || args.data.is_some());
    let names: Vec<_> = match args.workloads.is_empty() {
        true => all_names.collect(),
        false => args.workloads.iter().map(String::as_str).collect(),
    };
    let timings = names
        .into_iter()
        .map(|name| time_workload(name, args, context))
        .collect::<Result<Vec<_>>>()?;
    context.console.print_result(
        &serde_json::json!({ "hardware": context.describe_hardware(), "workloads": timings }),
        || {
            let ops: String =
                timings.iter().filter(|_| args.ops).map(Timing::format_op_table).collect();
            let mut header = vec![
                "workload",
                if args.random_sizes { "mean" } else { "median" },
                "fastest",
                "repeats",
            ];
            if timings.iter().any(|timing| timing.gpu.is_some()) {
                header.extend([
                    "launches",
                    "candle ops",
                    "synchronisations",
                    "uploaded, MB",
                    "peak memory, GB",
                ]);
            }
            ops + &format_table(&header, timings.iter().map(Timing::format_row))
        },
    )
}

fn time_workload(name: &str, args: &Args, Context { device, .. }: &Context) -> Result<Timing> {
    let options = workloads::WorkloadOptions {
        weights: args.weights.clone(),
        short_side: args.image_size.map(usize::from),
        batch_size: args.batch_size.map(usize::from),
        has_mixed_orientations: args.mixed,
        has_random_sizes: args.random_sizes,
        settings: args.set.clone(),
        data: args.data.clone(),
    };
    let mut workload = options.prepare(name, device)?;
    let mut time_repeat = || {
        let start = Instant::now();
        workload().and_then(|()| Ok(device.synchronize()?)).map(|()| start.elapsed().as_secs_f64())
    };
    (0..WARM_UP_COUNT).try_for_each(|_| time_repeat().map(drop))?;
    // With random sizes, no timed step repeats the shapes of an earlier one.
    let (min_repeat_count, min_time) = match args.random_sizes {
        true => (RANDOM_BATCH_COUNT - WARM_UP_COUNT, Duration::ZERO),
        false => (args.repeats as usize, MIN_DURATION),
    };
    let (start, mut times) = (Instant::now(), Vec::new());
    let (result, total_usage) = measure_gpu_usage(device, || -> Result<()> {
        while times.len() < min_repeat_count || start.elapsed() < min_time {
            times.push(time_repeat()?);
        }
        Ok(())
    })?;
    result?;
    let ops = args.ops.then(|| time_ops(time_repeat)).map(|(result, ops)| result.map(|_| ops));
    times.sort_by(f64::total_cmp);
    let mean = times.iter().sum::<f64>() / times.len() as f64;
    Ok(Timing {
        name: name.into(),
        ops: ops.transpose()?.unwrap_or_default(),
        gpu: total_usage.map(|usage| usage.average_over(times.len())),
        seconds: if args.random_sizes { mean } else { times[times.len() / 2] },
        min_seconds: times[0],
        repeat_count: times.len(),
    })
}

//! The global options, and what every command works with.

use crate::process::console::Console;
use crate::process::group::Launch;
use crate::train::lab::Lab;
use anyhow::{Context as _, Result, ensure};
use candle_core::{Device, DeviceLocation};
use detr::{Predictor, Weights};
use detr_nn::runtime;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: String,
    /// The precision of matrix multiplications and convolutions [default: f32, or in training steps the recipe's]
    #[arg(long, global = true, value_parser = ["f32", "bf16"])]
    pub precision: Option<String>,
    /// The number of threads [default: one per core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Print one JSON value on standard output, and everything else on standard error
    #[arg(long, global = true)]
    pub json: bool,
}

impl GlobalArgs {
    /// Returns whether `--precision` is bf16, or `None` if it was not given.
    pub fn get_bf16_request(&self) -> Option<bool> {
        self.precision.as_ref().map(|precision| precision == "bf16")
    }

    /// Opens `--device`. Without an ordinal, `local_rank` selects the GPU.
    pub fn open_device(&self, local_rank: usize) -> Result<Device> {
        // A scheduler may expose only one GPU to each rank.
        let (gpu_count, name) = (runtime::count_gpus(), self.device.as_str());
        let ordinal = match name {
            "auto" if gpu_count > 0 => local_rank % gpu_count,
            "auto" | "cpu" => return Ok(Device::Cpu),
            "cuda" => local_rank % gpu_count.max(1),
            _ => (name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()))
                .with_context(|| {
                    format!("unknown device `{name}`; expected one of: auto, cpu, cuda, cuda:N")
                })?,
        };
        ensure!(
            cfg!(feature = "cuda"),
            "this build has no CUDA; build with `--features cuda`, or use `--device cpu`"
        );
        ensure!(
            ordinal < gpu_count,
            "there is no GPU {ordinal}: the driver reports {gpu_count}; check CUDA_VISIBLE_DEVICES, or use `--device cpu`"
        );
        runtime::open_gpu(ordinal)
            .with_context(|| format!("could not open GPU {ordinal}; `--device cpu` needs none"))
    }
}

/// The environment of a command.
pub struct Context<'a> {
    pub lab: &'a Lab,
    pub global_args: GlobalArgs,
    /// Set if `mpirun` or `srun` started this training run.
    pub launch: Option<Launch>,
    pub device: Device,
    pub console: Console,
}

impl Context<'_> {
    /// Returns whether `--precision bf16` was given.
    pub fn is_bf16_requested(&self) -> bool {
        self.global_args.get_bf16_request() == Some(true)
    }

    /// Describes the device, the threads and the precision that `--precision` results in.
    pub fn describe_hardware(&self) -> String {
        self.describe_hardware_with(self.is_bf16_requested())
    }

    /// Like [`Context::describe_hardware`], for a recipe that may set `train.bf16`.
    pub fn describe_hardware_with(&self, is_bf16_requested: bool) -> String {
        if let DeviceLocation::Cuda { gpu_id } = self.device.location() {
            let precision = match (runtime::supports_bf16(&self.device), is_bf16_requested) {
                (Ok(true), true) => "bf16",
                (Ok(true), false) => "f32 with TF32 matrix multiplications",
                _ => "f32",
            };
            let name = runtime::get_gpu_name(&self.device).unwrap_or_default();
            return format!("device cuda:{gpu_id} ({name}), precision {precision}");
        }
        let precision = if is_bf16_requested && runtime::has_bf16() { "bf16" } else { "f32" };
        let (thread_count, instructions) =
            (rayon::current_num_threads(), runtime::get_instruction_set());
        format!("device cpu ({thread_count} threads, {instructions:?}), precision {precision}")
    }

    /// Loads the weights `source` for inference. `short_side` overrides their image size.
    pub fn load_predictor(&self, source: &str, short_side: Option<u32>) -> Result<Predictor> {
        let mut predictor = Predictor::new(Weights::load(source)?, &self.lab.parts, &self.device)?;
        if let Some(short_side) = short_side {
            predictor.resize = predictor.resize.with_short_side(short_side as usize).check()?;
        }
        Ok(predictor)
    }
}

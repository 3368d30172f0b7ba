//! Compiles the GPU kernels: with nvcc for the feature `cuda`, and for the host for `emulated-gpu`.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/gpu/kernels");
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        compile_for_gpu();
    }
    #[cfg(feature = "emulated-gpu")]
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .flag("-fno-strict-aliasing")
        .flag("-Wno-unknown-pragmas")
        .file("src/gpu/kernels/emulation.cpp")
        .compile("emulated_kernels");
}

/// Builds machine code for one compute capability, and PTX that later GPUs compile when they load it.
fn compile_for_gpu() {
    println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
    println!("cargo::rerun-if-env-changed=NVCC");
    let capability = env::var("CUDA_COMPUTE_CAP").ok().or_else(query_compute_capability).expect(
        "nvidia-smi shows no GPU, so set CUDA_COMPUTE_CAP to the target's compute capability, such as 90",
    );
    let output =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("kernels.fatbin");
    let status = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()))
        .args(["--fatbin", "--std=c++17", "--Werror=all-warnings", "src/gpu/kernels/kernels.cu"])
        .arg(format!("--gpu-architecture=sm_{}", capability.replace('.', "")))
        .arg("--output-file")
        .arg(output)
        .status()
        .expect("the feature `cuda` needs nvcc, on the PATH or in NVCC");
    assert!(status.success(), "nvcc failed for compute capability {capability}");
}

/// Returns that of the first GPU, such as `9.0`.
fn query_compute_capability() -> Option<String> {
    let arguments = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let output = Command::new("nvidia-smi").args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    text.lines().next().map(str::to_owned)
}

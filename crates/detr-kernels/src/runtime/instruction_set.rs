//! Run-time detection of the processor's SIMD instructions.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use std::sync::LazyLock;

/// The family of SIMD instructions that the CPU kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// x86-64 with AVX-512.
    Avx512,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// The compilation target's baseline.
    Baseline,
}

static DETECTED: LazyLock<(Level, InstructionSet)> = LazyLock::new(|| {
    let level = Level::new();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = level.as_avx2() {
        let is_limited = std::env::var_os("DETR_SIMD").is_some_and(|limit| limit == "avx2");
        return match level.as_avx512() {
            Some(_) if !is_limited => (level, InstructionSet::Avx512),
            _ => (avx2.level(), InstructionSet::Avx2),
        };
    }
    let is_arm = cfg!(target_arch = "aarch64");
    (level, if is_arm { InstructionSet::Neon } else { InstructionSet::Baseline })
});

/// Returns the widest instruction set of this processor. To test the AVX2 kernels on a processor
/// with AVX-512, set `DETR_SIMD=avx2`.
pub fn get_instruction_set() -> InstructionSet {
    DETECTED.1
}

/// Returns the same instruction set in the form that `fearless_simd` dispatches on.
pub fn get_simd_level() -> Level {
    DETECTED.0
}

/// Returns whether this processor has AVX512-BF16, which the bf16 GEMM needs.
pub fn has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    if get_instruction_set() == InstructionSet::Avx512 {
        return is_x86_feature_detected!("avx512bf16");
    }
    false
}

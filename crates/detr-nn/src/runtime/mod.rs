//! Threads, memory, the instruction set, the precision and GPUs.

mod gpus;
mod transfer;

pub use detr_kernels::runtime::{
    Aligned, InstructionSet, Precision, get_instruction_set, get_precision, has_bf16, map_file,
    pin_to_core_shard, run_on_thread_pool, use_bf16, with_precision,
};
pub use gpus::*;
pub use transfer::{Download, download, upload};

use candle_core::{Error, Result};

/// Sets the size of the process's thread pools; `None` means one thread for every core that the
/// process may use.
///
/// Call it once, at the start of `main`. Without it, rayon's defaults apply.
#[doc(alias = "set_num_threads")]
pub fn use_threads(thread_count: Option<usize>) -> Result<()> {
    detr_kernels::runtime::init_thread_pool(thread_count).map_err(Error::wrap)
}

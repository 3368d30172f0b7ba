//! The process's threads, memory, instruction set and precision.

mod affinity;
mod allocator;
mod instruction_set;
mod mapping;
mod precision;
mod threads;

pub use affinity::pin_to_core_shard;
pub use allocator::Aligned;
pub use instruction_set::{InstructionSet, get_instruction_set, has_bf16};
pub use mapping::map_file;
pub use precision::{Precision, get_precision, use_bf16, with_precision};
pub use threads::{init_thread_pool, run_on_thread_pool};

pub(crate) use allocator::retain_freed_memory;
pub(crate) use instruction_set::get_simd_level;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays valid if a thread panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

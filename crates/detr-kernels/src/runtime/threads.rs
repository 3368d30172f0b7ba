//! The global thread pool.

use super::allocator::retain_freed_memory;
use rayon::{ThreadPoolBuildError, ThreadPoolBuilder};

/// candle traverses and frees its graph recursively.
const STACK_BYTES: usize = 64 << 20;

/// Starts rayon's global pool with `thread_count` threads; `None` means one for every core that the
/// process may use. If no other thread has started yet, this configures candle's pools too.
///
/// # Errors
///
/// If the global pool has already started.
#[expect(unsafe_code, reason = "candle reads its thread counts only from the environment")]
pub fn init_thread_pool(thread_count: Option<usize>) -> Result<(), ThreadPoolBuildError> {
    let thread_count =
        thread_count.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    if is_single_threaded() {
        // SAFETY: no other thread exists that could read the environment meanwhile.
        unsafe {
            // Without this, each of candle's matmuls queries the system's core count.
            std::env::set_var("RAYON_NUM_THREADS", thread_count.to_string());
            // candle's second pool busy-waits, and would compete with the first for the cores.
            std::env::set_var("CANDLE_NUM_THREADS", "1");
        }
    }
    retain_freed_memory();
    ThreadPoolBuilder::new().num_threads(thread_count).stack_size(STACK_BYTES).build_global()
}

fn is_single_threaded() -> bool {
    std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// Runs `body` on a thread of the pool, where a kernel spawns its tasks without a system call.
/// Wrap a whole training step in it: small models then run much faster.
pub fn run_on_thread_pool<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    retain_freed_memory();
    rayon::scope(|_| body())
}

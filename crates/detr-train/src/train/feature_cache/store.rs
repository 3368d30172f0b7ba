//! The entries of a cache: in memory while that is ample, and otherwise in a directory.

use super::directory::CacheDirectory;
use crate::process::console::Console;
use crate::train::memory::{read_memory_limit, read_resident_bytes};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};

/// Entries stay in memory while the process uses less than this fraction of what it may.
const MAX_MEMORY_FRACTION: f64 = 0.25;

/// A map from keys to bytes that may drop any entry.
pub struct Store {
    pub directory: OnceLock<CacheDirectory>,
    memory: Mutex<HashMap<u64, Arc<Vec<u8>>>>,
    uses_memory: bool,
    console: Console,
    /// Guards the message about the first entry that is dropped.
    drop_warning: Once,
}

impl Store {
    /// Returns an empty store without a directory.
    pub fn new(uses_memory: bool, console: Console) -> Self {
        let (directory, memory) = Default::default();
        Self { directory, memory, uses_memory, console, drop_warning: Once::new() }
    }

    pub fn read_entry(&self, key: u64) -> Option<Arc<Vec<u8>>> {
        let bytes = self.lock_memory().get(&key).cloned();
        bytes.or_else(|| self.directory.get()?.read_entry(key).map(Arc::new))
    }

    /// Stores `bytes` if there is space. A failure is only logged, since the entry can be recomputed.
    pub fn write_entry(&self, key: u64, bytes: Vec<u8>) {
        let is_ample = |resident_bytes| resident_bytes < MAX_MEMORY_FRACTION * read_memory_limit();
        if self.uses_memory && read_resident_bytes().is_some_and(is_ample) {
            self.lock_memory().insert(key, bytes.into());
        } else if let Some(directory) = self.directory.get()
            && let Err(error) = directory.write_entry(key, &bytes)
        {
            self.drop_warning.call_once(|| {
                self.console.log_message(format!(
                    "some features are not cached, and will be recomputed: {error:#}"
                ))
            });
        }
    }

    fn lock_memory(&self) -> MutexGuard<'_, HashMap<u64, Arc<Vec<u8>>>> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! Cache entries as files, which any number of processes may read and write concurrently.

use crate::train::run_directory::create_directory;
use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use std::fs::{self, DirEntry};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// The end of the name of every entry, and of every temporary file that becomes one.
const FILE_SUFFIX: &str = ".detr-features";
/// The disk space that is left for checkpoints and for other programs.
const MIN_FREE_BYTES: u64 = 4 << 30;
/// A process recounts the directory each time it has written `max_bytes` divided by this, to
/// notice the writes of other processes.
const RECOUNT_DIVISOR: u64 = 64;

/// A directory with a file for each entry: its bytes, and then a checksum of the key and the bytes.
pub struct CacheDirectory {
    path: PathBuf,
    max_bytes: u64,
    /// Whether dropping it removes the directory.
    is_temporary: bool,
    /// `None` before the first write.
    usage: Mutex<Option<Usage>>,
}

struct Usage {
    /// The size of all entries when they were last counted.
    counted_bytes: u64,
    /// What this process has written since.
    written_bytes: u64,
}

impl CacheDirectory {
    /// The first write creates `path`. No entry is added that would take it above `max_bytes`.
    pub fn new(path: &Path, max_bytes: u64) -> Self {
        Self { path: path.into(), max_bytes, is_temporary: false, usage: Mutex::default() }
    }

    /// Like [`CacheDirectory::new`], for a directory that is removed on drop.
    pub fn new_temporary(path: &Path, max_bytes: u64) -> Self {
        Self { path: path.into(), max_bytes, is_temporary: true, usage: Mutex::default() }
    }

    /// Returns `None` if the entry is absent, unreadable, truncated or corrupt.
    pub fn read_entry(&self, key: u64) -> Option<Vec<u8>> {
        let mut bytes = fs::read(self.get_entry_path(key)).ok()?;
        let (payload, checksum) = bytes.split_last_chunk()?;
        let length = (*checksum == compute_checksum(key, payload)).then_some(payload.len())?;
        bytes.truncate(length);
        Some(bytes)
    }

    /// Adds or replaces an entry atomically. There is no `fsync`: the checksum detects a lost write.
    pub fn write_entry(&self, key: u64, payload: &[u8]) -> Result<()> {
        let checksum = compute_checksum(key, payload);
        self.reserve_bytes((payload.len() + checksum.len()) as u64)?;
        let write_file = || {
            let mut file = tempfile::Builder::new().suffix(FILE_SUFFIX).tempfile_in(&self.path)?;
            file.write_all(payload)?;
            file.write_all(&checksum)?;
            anyhow::Ok(file.into_temp_path().persist(self.get_entry_path(key))?)
        };
        write_file().with_context(|| format!("could not write in {}", self.path.display()))
    }

    /// Creates the directory, and accounts for `byte_count` more bytes. Fails if they do not fit.
    fn reserve_bytes(&self, byte_count: u64) -> Result<()> {
        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        usage.take_if(|usage| usage.written_bytes > self.max_bytes / RECOUNT_DIVISOR);
        let usage = usage.get_or_insert_with(|| {
            let sizes = list_files(&self.path).filter_map(|file| Some(file.metadata().ok()?.len()));
            Usage { counted_bytes: sizes.sum(), written_bytes: 0 }
        });
        ensure!(
            usage.counted_bytes + usage.written_bytes + byte_count <= self.max_bytes,
            "{} has reached `train.feature_cache_gib`, {}",
            self.path.display(),
            HumanBytes(self.max_bytes)
        );
        create_directory(&self.path)?;
        ensure!(
            read_free_bytes(&self.path).is_none_or(|free| free >= MIN_FREE_BYTES + byte_count),
            "the disk of {} has less than {} free",
            self.path.display(),
            HumanBytes(MIN_FREE_BYTES)
        );
        usage.written_bytes += byte_count;
        Ok(())
    }

    fn get_entry_path(&self, key: u64) -> PathBuf {
        self.path.join(format!("{key:016x}{FILE_SUFFIX}"))
    }
}

impl Drop for CacheDirectory {
    fn drop(&mut self) {
        if self.is_temporary {
            remove_directory(&self.path);
        }
    }
}

/// Deletes the cache entries in `path`, and then `path` if it is empty. Errors are ignored. A process
/// that still uses the directory recomputes its entries.
pub fn remove_directory(path: &Path) {
    for file in list_files(path) {
        let _ = fs::remove_file(file.path());
    }
    let _ = fs::remove_dir(path);
}

/// Lists the files in `path` that belong to the cache.
fn list_files(path: &Path) -> impl Iterator<Item = DirEntry> {
    let files = fs::read_dir(path).into_iter().flatten().flatten();
    files.filter(|file| file.file_name().to_string_lossy().ends_with(FILE_SUFFIX))
}

fn compute_checksum(key: u64, payload: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(&key.to_le_bytes()), payload).to_le_bytes()
}

/// Returns the space that is available on the file system of `path`, where the platform reports it.
fn read_free_bytes(path: &Path) -> Option<u64> {
    cfg_select! {
        unix => rustix::fs::statvfs(path).ok().map(|stats| stats.f_bavail.saturating_mul(stats.f_frsize)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_corrupt_and_renamed_entries_are_misses() -> Result<()> {
        let root = tempfile::tempdir()?;
        let directory = CacheDirectory::new(root.path(), 1000);
        directory.write_entry(1, b"payload")?;
        assert_eq!(directory.read_entry(1).as_deref(), Some(&b"payload"[..]));
        let bytes = fs::read(directory.get_entry_path(1))?;
        let corrupt = [b"q", &bytes[1..]].concat();
        for (key, contents) in [(1, &bytes[..9]), (1, &[]), (1, &corrupt), (2, &bytes)] {
            fs::write(directory.get_entry_path(key), contents)?;
            assert_eq!(directory.read_entry(key), None);
        }
        Ok(())
    }

    #[test]
    fn limit_counts_entries_of_other_processes() {
        let root = tempfile::tempdir().unwrap();
        let directories = [(); 2].map(|()| CacheDirectory::new(root.path(), 500));
        let is_written =
            |&key: &u64| directories[key as usize % 2].write_entry(key, &[0; 96]).is_ok();
        assert_eq!(Vec::from_iter((0..9).filter(is_written)), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn temporary_directory_removes_only_its_entries() -> Result<()> {
        let root = tempfile::tempdir()?;
        let path = root.path().join("cache");
        CacheDirectory::new_temporary(&path, 1000).write_entry(1, b"payload")?;
        assert!(!path.exists());

        fs::write(root.path().join("notes.txt"), "")?;
        CacheDirectory::new_temporary(root.path(), 1000).write_entry(1, b"payload")?;
        assert_eq!(detr_data::files::list_entries(root.path())?, [root.path().join("notes.txt")]);
        Ok(())
    }
}

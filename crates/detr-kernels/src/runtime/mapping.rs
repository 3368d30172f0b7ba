//! Memory-mapped files.

use std::ops::Deref;
use std::path::Path;

/// Maps the file at `path` into memory, which saves a copy of it.
///
/// Drop the map soon: if another process truncates the file meanwhile, this one receives `SIGBUS`.
#[expect(unsafe_code, reason = "the compiler cannot know that no process changes the file")]
pub fn map_file(path: &Path) -> std::io::Result<impl Deref<Target = [u8]> + use<>> {
    let file = std::fs::File::open(path)?;
    // SAFETY: this project and the Hub's cache replace files by renaming, and never write in place.
    unsafe { memmap2::Mmap::map(&file) }
}

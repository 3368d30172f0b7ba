//! Reading text files in any Unicode encoding, and writing files atomically.

use crate::error::{Error, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use std::fs;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

/// The maximum size of a text file: 16 GiB.
pub const MAX_TEXT_BYTES: u64 = 16 << 30;

/// Returns the entries of `directory` sorted by name, without hidden entries and `__MACOSX`.
pub fn list_entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let result = directory.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let mut entries = result.map_err(|error| Error::file(directory, error))?;
    entries.retain(|entry| {
        !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.file_name() != "__MACOSX"
    });
    entries.sort_by_cached_key(fs::DirEntry::file_name);
    Ok(entries.iter().map(fs::DirEntry::path).collect())
}

/// Whether the extension of `file` is one of `extensions`, in any letter case.
pub(crate) fn has_extension(file: &Path, extensions: &[&str]) -> bool {
    let Some(actual) = file.extension() else { return false };
    extensions.iter().any(|expected| actual.eq_ignore_ascii_case(expected))
}

/// Opens a text file, transcoded to UTF-8 from the encoding of its byte-order mark.
fn open_text(path: &Path) -> Result<impl Read + use<>> {
    if path.metadata().is_ok_and(|file| file.len() > MAX_TEXT_BYTES) {
        return Err(Error::file(path, "is larger than the limit of 16 GiB"));
    }
    let file = fs::File::open(path).map_err(|error| Error::file(path, error))?;
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file))
}

/// Reads a text file: UTF-8, or the encoding of its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    io::read_to_string(open_text(path)?).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => Error::file(path, "is not UTF-8 text; save it as UTF-8"),
        _ => Error::file(path, error),
    })
}

/// Returns the non-blank lines of `text`, trimmed, each with its line number from 1.
pub(crate) fn split_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(lines.map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// Reads the first `byte_count` bytes of a text file, with invalid sequences replaced.
pub(crate) fn read_prefix(path: &Path, byte_count: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = open_text(path)?.take(byte_count).read_to_end(&mut bytes);
    read.map_err(|error| Error::file(path, error))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Parses a JSON file as a stream, since it may have several gigabytes. An error names the
/// field, the line and the column.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let open_reader = || Ok(BufReader::with_capacity(1 << 16, open_text(path)?));
    serde_json::from_reader(open_reader()?).or_else(|error| {
        // Tracking the field slows parsing, so only a file that has failed is parsed with it.
        let mut deserializer = serde_json::Deserializer::from_reader(open_reader()?);
        let field_error = serde_path_to_error::deserialize::<_, T>(&mut deserializer).err();
        let field =
            field_error.map(|field_error| field_error.path().to_string()).unwrap_or_default();
        // `serde_path_to_error` writes the root as `.`, and a key that it could not read as `?`.
        let field = match field.trim_end_matches(['.', '?']) {
            "" => String::new(),
            field => format!("`{field}`: "),
        };
        Err(match error.is_data() || error.is_io() {
            true => Error::file(path, format!("{field}{error}")),
            false => Error::file(
                path,
                format!("is not valid JSON (UTF-8, without NaN or Infinity): {field}{error}"),
            ),
        })
    })
}

/// Whether the top-level value of a JSON file is an array.
pub(crate) fn is_json_array(path: &Path) -> Result<bool> {
    let mut bytes = BufReader::new(open_text(path)?).bytes().map_while(Result::ok);
    Ok(bytes.find(|byte| !byte.is_ascii_whitespace()) == Some(b'['))
}

/// Calls `write` with a temporary path, and then renames that file to `path`. After a crash or a
/// write error, the previous contents of `path` are intact.
pub fn replace_atomically<E: std::fmt::Display>(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<()> {
    // A directory also contains any temporary files of `write`, which a killed process would leak.
    let directory = path.with_added_extension("partial");
    let temporary_path = directory.join("file");
    let write_and_rename = || -> Result<(), Box<dyn std::error::Error>> {
        fs::create_dir_all(&directory)?;
        let permissions = fs::File::create(&temporary_path)?.metadata()?.permissions();
        write(&temporary_path).map_err(|error| error.to_string())?;
        // Some writers replace the file with one that only its owner can read.
        let _ = fs::set_permissions(&temporary_path, permissions);
        fs::OpenOptions::new().write(true).open(&temporary_path)?.sync_all()?;
        Ok(fs::rename(&temporary_path, path)?)
    };
    let result = write_and_rename();
    let _ = fs::remove_dir_all(&directory);
    result.map_err(|reason| Error::file(path, format!("could not be written: {reason}")))
}

/// Writes `contents` to `path` with [`replace_atomically`].
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace_atomically(path, |temporary_path| fs::write(temporary_path, contents))
}

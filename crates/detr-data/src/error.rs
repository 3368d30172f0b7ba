//! The crate's error type.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// An error in reading, writing, transforming or scoring data.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An error that one file caused.
    #[error("{}: {reason}", path.display())]
    File {
        /// The path of the file.
        path: PathBuf,
        /// The description of the error.
        reason: String,
    },
    /// An invalid argument, or an error in the data set as a whole.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Creates an [`Error::File`].
    pub fn file(path: &Path, reason: impl Display) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }

    /// Creates an [`Error::Invalid`].
    pub fn invalid(reason: impl Display) -> Self {
        Self::Invalid(reason.to_string())
    }
}

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

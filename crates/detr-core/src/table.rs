//! Deserialisation of TOML tables, with errors that name the key.

use serde::de::DeserializeOwned;

/// A TOML table that does not deserialise into the requested type.
#[derive(Debug, thiserror::Error)]
#[error("`{key}`: {message}")]
pub struct TableError {
    /// The dotted path of the invalid value, or `.` for the table itself.
    pub key: String,
    /// The deserialiser's message.
    pub message: String,
}

/// Deserialises `table` into a `T`.
pub fn deserialize_table<T: DeserializeOwned>(table: toml::Table) -> Result<T, TableError> {
    serde_path_to_error::deserialize(table).map_err(|error| TableError {
        key: error.path().to_string(),
        message: error.inner().message().to_owned(),
    })
}

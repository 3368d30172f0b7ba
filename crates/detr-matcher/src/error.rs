//! The matcher's errors.

/// An error in matching queries with objects.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A cost is NaN or infinite, as when training has diverged.
    #[error("the matching cost of object {object} and query {query} is not finite")]
    NotFinite {
        /// The row index in the cost matrix.
        object: usize,
        /// The column index in the cost matrix.
        query: usize,
    },
    /// The shapes of the inputs disagree, or a class index is out of range.
    #[error("{0}")]
    Mismatch(String),
}

//! The checks that a public function runs before its kernel.

/// The arguments of a kernel are invalid, or their sizes disagree. The message names them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ArgumentError(pub(crate) String);

/// The result of a kernel.
pub type Result<T> = std::result::Result<T, ArgumentError>;

/// Returns an [`ArgumentError`] with the formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::ArgumentError(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Returns the element count of the buffer `name`. It must be positive and fit in an f32 slice.
pub(crate) fn count_elements(name: &str, shape: &[usize]) -> Result<usize> {
    let count = shape.iter().fold(1usize, |count, &length| count.saturating_mul(length));
    ensure!(count > 0, "`{name}` must not be empty, got shape {shape:?}");
    ensure!(count <= isize::MAX as usize / size_of::<f32>(), "`{name}` is too large: {shape:?}");
    Ok(count)
}

/// Checks that the buffer `name`, which has `length` elements, has the non-empty `shape`.
pub(crate) fn check_length(name: &str, length: usize, shape: &[usize]) -> Result<()> {
    let expected = count_elements(name, shape)?;
    ensure!(length == expected, "`{name}` has {length} elements, but its shape is {shape:?}");
    Ok(())
}

/// Returns the row count of the buffer `name`, which must hold one or more whole rows.
pub(crate) fn count_rows(name: &str, length: usize, row_length: usize) -> Result<usize> {
    ensure!(
        length > 0 && length.is_multiple_of(row_length),
        "the length of `{name}` must be a positive multiple of {row_length}, got {length}"
    );
    Ok(length / row_length)
}

//! Two-dimensional sizes.

use std::fmt;

/// The size of an image or a feature map.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Size {
    /// The number of columns.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

impl Size {
    /// Takes the width first, unlike a tensor shape.
    pub const fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    /// Returns width times height.
    pub const fn area(self) -> usize {
        self.width * self.height
    }

    /// Returns the larger width and the larger height.
    pub fn elementwise_max(self, other: Self) -> Self {
        Self::new(self.width.max(other.width), self.height.max(other.height))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

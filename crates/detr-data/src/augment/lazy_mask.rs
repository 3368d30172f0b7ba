//! A mask whose flips, crops and resizes are composed before any pixel is computed.

use detr_core::{Mask, Rle, Size};
use std::borrow::Cow;

/// The mask of an object during augmentation.
///
/// Flips, crops and resizes only update an index for each row and column, so the mask is resampled
/// once. For any other geometry, transform [`LazyMask::to_mask`] and convert it back with `into`.
#[derive(Clone, Debug)]
pub struct LazyMask {
    source: Source,
    /// The source column of each column.
    columns: Vec<usize>,
    /// The source row of each row.
    rows: Vec<usize>,
    /// Whether a transform may have removed the object while part of its box remained.
    may_be_cropped: bool,
}

#[derive(Clone, Debug)]
enum Source {
    Encoded(Rle),
    Decoded(Mask),
}

impl LazyMask {
    pub(super) fn from_rle(rle: Rle) -> Self {
        Self::new(rle.size, Source::Encoded(rle), false)
    }

    fn new(size: Size, source: Source, may_be_cropped: bool) -> Self {
        let (columns, rows) = ((0..size.width).collect(), (0..size.height).collect());
        Self { source, columns, rows, may_be_cropped }
    }

    /// Returns the current size, which must be that of the image.
    pub fn size(&self) -> Size {
        Size::new(self.columns.len(), self.rows.len())
    }

    /// Computes the pixels at the current size, by nearest-neighbour sampling.
    pub fn to_mask(&self) -> Mask {
        let source = match &self.source {
            Source::Encoded(rle) => Cow::Owned(rle.to_mask()),
            Source::Decoded(mask) => Cow::Borrowed(mask),
        };
        let source = &*source;
        Mask::from_fn(self.size(), |x, y| source.is_foreground(self.columns[x], self.rows[y]))
    }

    /// Computes the pixels, or returns `None` if the object was cropped away.
    pub(super) fn to_visible_mask(&self) -> Option<Mask> {
        Some(self.to_mask()).filter(|mask| !self.may_be_cropped || mask.pixels.contains(&1))
    }

    /// Returns whether the mask has `size`, and its source has one value for each pixel.
    pub(super) fn is_valid(&self, size: Size) -> bool {
        let is_malformed =
            matches!(&self.source, Source::Decoded(mask) if mask.pixels.len() != mask.size.area());
        self.size() == size && !is_malformed
    }

    pub(super) fn flip_horizontally(&mut self) {
        self.columns.reverse();
    }

    pub(super) fn resize(&mut self, size: Size) {
        let resample = |indices: &[usize], length: usize| {
            (0..length).map(|index| indices[index * indices.len() / length]).collect()
        };
        self.columns = resample(&self.columns, size.width);
        self.rows = resample(&self.rows, size.height);
    }

    pub(super) fn crop(&mut self, left: usize, top: usize, size: Size) {
        self.columns = self.columns[left..][..size.width].to_vec();
        self.rows = self.rows[top..][..size.height].to_vec();
        self.may_be_cropped = true;
    }
}

/// An object whose mask is replaced by an empty one is left out of the sample's target.
impl From<Mask> for LazyMask {
    fn from(mask: Mask) -> Self {
        Self::new(mask.size, Source::Decoded(mask), true)
    }
}

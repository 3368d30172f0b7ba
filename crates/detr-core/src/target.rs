//! Training targets, and their assignment to queries.

use crate::boxes::Centered;
use crate::mask::Mask;

/// The ground truth of one image. Each list has one entry per object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    /// Class indices.
    pub classes: Vec<usize>,
    /// Boxes, normalised by the size of the unpadded image.
    pub boxes: Vec<Centered>,
    /// Masks of the image's size; empty when masks are not trained. An object without a
    /// segmentation has a zero-sized mask, and is trained on its class and box alone.
    pub masks: Vec<Mask>,
}

impl Target {
    /// Returns a target without masks.
    pub fn new(classes: Vec<usize>, boxes: Vec<Centered>) -> Self {
        Self { classes, boxes, masks: Vec::new() }
    }

    /// Returns the number of objects.
    pub fn len(&self) -> usize {
        self.classes.len()
    }

    /// Returns whether the image has no objects.
    pub fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }
}

/// A query and the ground-truth object that it is matched with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    /// The index of the query.
    pub query: usize,
    /// The index of the object in its [`Target`].
    pub object: usize,
}

/// The matched pairs of one image, by ascending object index.
pub type Assignment = Vec<Pair>;

//! The trait of the configs that a recipe's `data` table selects.

use crate::dataset::Task;
use crate::error::Result;
use crate::splits::Splits;
use detr_core::Size;
use std::path::Path;

/// The config of a data set. Only [`DatasetConfig::open`] is required.
pub trait DatasetConfig {
    /// Reads the annotations that `task` needs, and returns all splits.
    fn open(&self, task: Task) -> Result<Splits>;

    /// Returns the keys of the settings that are file system paths. A run stores them as absolute
    /// paths, and they may change when it is resumed.
    fn list_path_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Returns the path of the data, or `None` if the data is not on disk. The path is empty if it
    /// is required but has not been set.
    fn get_root_path(&self) -> Option<&Path> {
        None
    }

    /// Returns the size of a typical image, without reading the data. A model's FLOPs are counted
    /// at this aspect ratio.
    fn get_typical_image_size(&self) -> Size {
        Size::new(640, 480)
    }
}

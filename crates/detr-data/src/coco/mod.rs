//! COCO's formats: annotation files for boxes, instances and panoptic segments, and result files.

mod discover;
mod image_ids;
mod json;
pub(crate) mod panoptic;
mod results;
mod segmentation;

pub(crate) use discover::read_splits;
pub use panoptic::{PanopticWriter, SegmentJson};
pub use results::{Results, read_results, write_results};
pub use segmentation::RleJson;

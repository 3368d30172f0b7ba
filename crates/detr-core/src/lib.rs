//! DETR's basic types: boxes, sizes, targets, detections, seeded randomness and the registry of
//! replaceable parts. This crate depends on no tensor library.
//!
//! ```
//! use detr_core::{Centered, Corners};
//!
//! let left = Corners::from_xywh([0.0, 0.0, 2.0, 2.0]);
//! let right = Corners::from(Centered { cx: 2.0, cy: 1.0, w: 2.0, h: 2.0 });
//! assert_eq!(left.iou(&right), 1.0 / 3.0);
//! ```

mod boxes;
mod category;
mod detection;
mod exp;
mod format;
mod mask;
mod nms;
mod registry;
mod seed;
mod size;
mod table;
mod target;

pub use boxes::{Centered, Corners};
pub use category::{Category, Id};
pub use detection::{Detection, Scoring};
pub use exp::approximate_exp;
pub use format::format_truncated_list;
pub use mask::{Mask, Rle, Segment, SegmentMap};
pub use nms::{apply_nms, apply_nms_across_views};
pub use registry::{Part, PartError, Registry};
pub use seed::Seed;
pub use size::Size;
pub use table::{TableError, deserialize_table};
pub use target::{Assignment, Pair, Target};

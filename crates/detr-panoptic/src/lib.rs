//! DETR's mask head, and the post-processing of its logits into instance masks and panoptic
//! segmentations.
//!
//! The head processes each query independently. Running it only for the matched or confident queries
//! therefore gives the same masks as running it for all, in a fraction of the time and memory.
//!
//! ```
//! use detr_panoptic::candle_core::{Device, Tensor};
//! use detr_panoptic::detr_core::{Category, Size};
//!
//! # fn main() -> detr_panoptic::candle_core::Result<()> {
//! // The mask logits of two confident queries: a cat on the left and one on the right.
//! let logits = Tensor::new(&[[[5f32, -5.0]], [[-5.0, 5.0]]], &Device::Cpu)?;
//! let frame = detr_panoptic::Frame::unpadded(Size::new(8, 4), Size::new(8, 4));
//! let map = detr_panoptic::merge(&logits, &[0, 0], &[Category::thing(1, "cat")], frame)?;
//! assert_eq!(map.ids[..8], [1, 1, 1, 1, 2, 2, 2, 2]);
//! # Ok(()) }
//! ```

mod attention_maps;
mod box_maps;
mod fpn;
mod head;
mod postprocess;

pub use attention_maps::AttentionMaps;
pub use fpn::{FpnConfig, Maps};
pub use head::{MaskHead, MaskHeadConfig, MaskInputs};
pub use postprocess::{Frame, PANOPTIC_THRESHOLD, compute_instance_masks, merge};
pub use {candle_core, candle_nn, detr_core, detr_nn};

use detr_core::Registry;

/// Returns a registry with the built-in mask head, `fpn`.
pub fn registry() -> Registry<dyn MaskHeadConfig> {
    let mut registry = Registry::<dyn MaskHeadConfig>::new("mask head");
    registry.register::<FpnConfig>("fpn", |config| Box::new(config));
    registry
}

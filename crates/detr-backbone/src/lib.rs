//! DETR's backbones, which map images to feature maps, and its necks, which map those to the
//! transformer's input.
//!
//! ```
//! use detr_backbone::candle_core::Device;
//! use detr_backbone::{BackboneConfig, ResNetConfig};
//! use detr_backbone::detr_core::{Seed, Size};
//! use detr_backbone::detr_nn::{FeatureMap, Params, Pass};
//!
//! # fn main() -> detr_backbone::candle_core::Result<()> {
//! let params = Params::new(Seed(0), &Device::Cpu);
//! let resnet = ResNetConfig { depth: 18, ..Default::default() }.build(params.builder())?;
//!
//! let size = Size::new(96, 64);
//! let images = FeatureMap::from_pictures(&[(&vec![128; 3 * size.area()], size)], &Device::Cpu)?;
//! let levels = resnet.forward(&images, &mut Pass::inference())?;
//! assert_eq!(levels[3].values.dims(), [1, 2, 3, 512]);
//! # Ok(()) }
//! ```

mod backbone;
mod c2f;
mod multi_scale;
mod neck;
mod projection;
mod resnet;
mod small;
mod vit;

pub use backbone::{Backbone, BackboneConfig};
pub use c2f::C2fConfig;
pub use multi_scale::MultiScaleConfig;
pub use neck::{Neck, NeckConfig};
pub use projection::ProjectionConfig;
pub use resnet::ResNetConfig;
pub use small::SmallConfig;
pub use vit::VitConfig;
pub use {candle_core, candle_nn, detr_core, detr_nn};

use detr_core::Registry;

/// Returns a registry of the built-in backbones: `resnet`, `small` and `vit`.
pub fn create_backbone_registry() -> Registry<dyn BackboneConfig> {
    let mut registry = Registry::<dyn BackboneConfig>::new("backbone");
    registry.register::<ResNetConfig>("resnet", |config| Box::new(config));
    registry.register::<SmallConfig>("small", |config| Box::new(config));
    registry.register::<VitConfig>("vit", |config| Box::new(config));
    registry
}

/// Returns a registry of the built-in necks: `projection`, `multi-scale` and `c2f`.
pub fn create_neck_registry() -> Registry<dyn NeckConfig> {
    let mut registry = Registry::<dyn NeckConfig>::new("neck");
    registry.register::<ProjectionConfig>("projection", |config| Box::new(config));
    registry.register::<MultiScaleConfig>("multi-scale", |config| Box::new(config));
    registry.register::<C2fConfig>("c2f", |config| Box::new(config));
    registry
}

use candle_core::Result;
use candle_nn::VarBuilder;
use detr_nn::{FeatureMap, Level, Pass, SettingEffect, Transfer};

/// Maps the backbone's feature maps to the input of the transformer.
///
/// A neck may return several levels. The transformer then attends over their concatenated tokens,
/// and a mask head reads the last level.
pub trait Neck: Send + Sync {
    /// Lists the stride of each output of [`Neck::forward`], from fine to coarse.
    fn list_strides(&self) -> Vec<usize>;

    /// The number of trailing feature maps whose values [`Neck::forward`] reads, or `None` for all.
    /// A feature cache stores only those.
    fn count_input_levels(&self) -> Option<usize> {
        None
    }

    /// Maps all of the backbone's `feature_maps`, in f32, to one or more levels, each
    /// `[batch, height / stride, width / stride, channels]` with the transformer's width as channels.
    fn forward(&self, feature_maps: &[FeatureMap], pass: &mut Pass) -> Result<Vec<FeatureMap>>;

    /// Like [`Neck::forward`], but the inputs may be bf16. The outputs are f32. The model calls this
    /// method; override it to avoid the casts if the inputs reach only [`detr_nn`] layers.
    fn forward_mixed_precision(
        &self,
        feature_maps: &[FeatureMap],
        pass: &mut Pass,
    ) -> Result<Vec<FeatureMap>> {
        let cast = |maps: &[FeatureMap]| -> Result<Vec<_>> {
            maps.iter().map(FeatureMap::to_full_precision).collect()
        };
        cast(&self.forward(&cast(feature_maps)?, pass)?)
    }
}

/// The settings of a [`Neck`].
pub trait NeckConfig {
    /// Builds a neck from a backbone with these `levels` to a transformer with `width` channels.
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>>;

    /// Returns how fine-tuning initialises the parameter `name`, given without the prefix.
    fn get_transfer(&self, name: &str) -> Transfer {
        Transfer::from_name(name)
    }

    /// Returns what a change of the setting `key` means for trained weights.
    fn get_setting_effect(&self, _key: &str) -> SettingEffect {
        SettingEffect::ChangesArchitecture
    }

    /// Whether [`detr_nn::ops`] runs all of its matrix products and convolutions, so that its GFLOP
    /// count is complete.
    fn is_fully_counted(&self) -> bool {
        false
    }
}

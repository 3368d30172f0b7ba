use super::traits::{PositionConfig, PositionEncoding};
use candle_core::{Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use detr_core::Size;
use detr_nn::{Padding, SettingEffect};
use serde::{Deserialize, Serialize};

/// A learned column embedding, concatenated with a learned row embedding. Padding does not affect it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LearnedConfig {
    /// The minimum number of rows in each embedding table. It grows if the image size needs more.
    pub entries: usize,
}

impl Default for LearnedConfig {
    fn default() -> Self {
        Self { entries: 50 }
    }
}

impl PositionConfig for LearnedConfig {
    fn build(
        &self,
        width: usize,
        max_side: usize,
        vb: VarBuilder,
    ) -> Result<Box<dyn PositionEncoding>> {
        if !width.is_multiple_of(2) {
            bail!("`model.transformer.width` must be even for learned positions, got {width}");
        }
        let get_table = |name| {
            vb.get_with_hints(
                (self.entries.max(max_side), width / 2),
                name,
                Init::Uniform { lo: 0.0, up: 1.0 },
            )
        };
        Ok(Box::new(Learned {
            columns: get_table("columns.table")?,
            rows: get_table("rows.table")?,
        }))
    }

    fn get_setting_effect(&self, _: &str) -> SettingEffect {
        SettingEffect::Compatible
    }

    fn list_exportable_keys(&self) -> &'static [&'static str] {
        &["entries"]
    }

    fn is_fully_counted(&self) -> bool {
        true
    }
}

struct Learned {
    columns: Tensor,
    rows: Tensor,
}

impl PositionEncoding for Learned {
    fn encode(&self, padding: &Padding) -> Result<Option<Tensor>> {
        let (Size { width, height }, (entries, embedding_width)) =
            (padding.full, self.rows.dims2()?);
        if width.max(height) > entries {
            bail!(
                "a feature map of {} exceeds the {entries} learned positions (`model.position.entries`); use smaller images",
                padding.full
            );
        }
        let shape = (1, height, width, embedding_width);
        let columns = self.columns.narrow(0, 0, width)?.broadcast_as(shape)?;
        let rows = self.rows.narrow(0, 0, height)?.unsqueeze(1)?.broadcast_as(shape)?;
        Tensor::cat(&[columns, rows], 3)?.contiguous().map(Some)
    }
}

//! A synthetic data set of simple shapes, which needs no download and trains in a minute.

mod layout;
mod render;

use crate::config::DatasetConfig;
use crate::dataset::{Dataset, Object, Record, Segmentation, Task};
use crate::error::{Error, Result};
use crate::splits::{Split, Splits};
use detr_core::{Category, Seed, Segment, SegmentMap, Size};
use image::RgbImage;
use layout::{Layout, SHAPES, STUFF};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::Arc;

/// The maximum number of images in a split.
const MAX_IMAGE_COUNT: usize = 100_000_000;

/// The config of the synthetic data set. A scene is determined by this, its split and its index.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScenesConfig {
    /// The distribution of the shapes.
    pub style: Style,
    /// The width and height of each image in pixels, from 32 to 2048.
    pub size: usize,
    /// The number of images in the `train` split.
    pub train: usize,
    /// The number of images in the `val` split.
    pub validation: usize,
}

/// The distribution of the shapes in a scene.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Style {
    /// One to five shapes with at most 10% occlusion.
    Plain,
    /// Two to seven shapes of very different sizes, over clutter. Many touch or overlap a shape
    /// of the same class and colour. Boxes are amodal: they include occluded parts.
    Crowded,
    /// Two to seven shapes of which most are narrower than 10% of the image.
    Small,
}

impl Default for ScenesConfig {
    fn default() -> Self {
        Self { style: Style::Plain, size: 64, train: 16_000, validation: 500 }
    }
}

impl DatasetConfig for ScenesConfig {
    fn open(&self, task: Task) -> Result<Splits> {
        let &Self { size, train, validation, .. } = self;
        if !(32..=2048).contains(&size) {
            return Err(Error::Invalid(format!("`data.size` must be from 32 to 2048, got {size}")));
        } else if train.max(validation) > MAX_IMAGE_COUNT {
            return Err(Error::Invalid(format!(
                "`data.train` and `data.validation` must be at most {MAX_IMAGE_COUNT}, got {train} and {validation}"
            )));
        }
        let stuff = if task == Task::Panoptic { &STUFF[..] } else { &[] };
        let create_category = |(class, name): (usize, &&str)| Category {
            is_thing: class < SHAPES.len(),
            ..Category::thing(class + 1, *name)
        };
        let categories: Vec<_> =
            SHAPES.iter().chain(stuff).enumerate().map(create_category).collect();
        let create_split = |(name, image_count): (&str, usize)| {
            let scenes = Scenes {
                config: *self,
                categories: categories.clone(),
                seed: Seed(0).named(name),
                image_count,
            };
            Split { name: name.into(), dataset: Arc::new(scenes) }
        };
        Ok(Splits([("train", self.train), ("val", self.validation)].map(create_split).into()))
    }

    fn get_typical_image_size(&self) -> Size {
        Size::new(self.size.max(1), self.size.max(1))
    }
}

struct Scenes {
    config: ScenesConfig,
    categories: Vec<Category>,
    seed: Seed,
    image_count: usize,
}

impl Scenes {
    fn generate_layout(&self, index: usize) -> Layout {
        Layout::new(
            self.config.style,
            self.config.size,
            self.categories.len() > SHAPES.len(),
            self.seed.fold_in(index as u64),
        )
    }

    fn size(&self) -> Size {
        Size::new(self.config.size, self.config.size)
    }
}

impl Dataset for Scenes {
    fn categories(&self) -> &[Category] {
        &self.categories
    }

    fn len(&self) -> usize {
        self.image_count
    }

    fn record(&self, index: usize) -> Cow<'_, Record> {
        let to_object = |(id, region): (u32, layout::Region)| {
            let bbox = region.bbox.map(|value| value as f64);
            Object {
                class: region.class,
                bbox,
                area: bbox[2] * bbox[3],
                is_crowd: false,
                segmentation: Segmentation::Segment(id),
            }
        };
        let objects = (1..).zip(self.generate_layout(index).regions).map(to_object).collect();
        Cow::Owned(Record {
            id: index.into(),
            name: format!("scene-{index}.png"),
            size: self.size(),
            objects,
        })
    }

    fn load_image(&self, index: usize) -> Result<RgbImage> {
        Ok(render::render_scene(
            &self.generate_layout(index),
            self.config.style,
            self.seed.fold_in(index as u64).named("paint"),
        ))
    }

    fn load_segment_map(&self, index: usize) -> Result<SegmentMap> {
        let Layout { regions, region_ids, .. } = self.generate_layout(index);
        let segments = (1..)
            .zip(regions)
            .map(|(id, region)| Segment { id, class: region.class, is_crowd: false })
            .collect();
        Ok(SegmentMap {
            size: self.size(),
            ids: region_ids.into_iter().map(u32::from).collect(),
            segments,
        })
    }

    /// With COCO's thresholds, nearly every object of such a small image would be small.
    fn area_thresholds(&self) -> [f64; 2] {
        let fractions = if self.config.style == Style::Small { [0.1, 0.15] } else { [0.2, 0.35] };
        fractions.map(|fraction| (fraction * self.config.size as f64).powi(2))
    }
}

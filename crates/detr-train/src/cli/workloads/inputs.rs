//! The seeded images and targets of the workloads.

use crate::train::batch::Batch;
use anyhow::Result;
use candle_core::Device;
use detr_core::{Centered, Mask, Seed, Size, Target};
use detr_data::{RgbImage, Sample};
use rand::{Rng, RngExt};

/// COCO's usual image sizes as `[width, height]`, each with its percentage of the images.
const COCO_SIZES: [([usize; 2], usize); 5] =
    [([640, 480], 30), ([640, 427], 43), ([480, 640], 11), ([427, 640], 11), ([612, 612], 5)];

pub fn sample_box(rng: &mut impl Rng) -> [f32; 4] {
    [0.25..0.75, 0.25..0.75, 0.05..0.5, 0.05..0.5].map(|range| rng.random_range(range))
}

pub fn create_target(object_count: usize, class_count: usize, rng: &mut impl Rng) -> Target {
    let (classes, boxes) = (0..object_count)
        .map(|_| (rng.random_range(0..class_count), Centered::from(sample_box(rng))))
        .unzip();
    Target::new(classes, boxes)
}

/// Samples the size of a COCO image after the paper's augmentation, as `benches/peers/gpu_step.py` does.
pub fn sample_augmented_size(rng: &mut impl Rng) -> Size {
    let sizes: Vec<_> = COCO_SIZES.iter().flat_map(|&(size, count)| [size].repeat(count)).collect();
    let mut sides = sizes[rng.random_range(0..sizes.len())].map(|side| side as f64);
    if rng.random() {
        let scale = f64::from(100 * rng.random_range(4..=6)) / sides[0].min(sides[1]);
        sides = sides
            .map(|side| rng.random_range(384..=((side * scale).round() as usize).min(600)) as f64);
    }
    let short_side = f64::from(480 + 32 * rng.random_range(0..=10));
    let scale = (short_side / sides[0].min(sides[1])).min(1333.0 / sides[0].max(sides[1]));
    Size::new((sides[0] * scale) as usize, (sides[1] * scale) as usize)
}

/// Returns images of random pixels, with random objects whose masks, if any, fill their boxes.
pub fn create_samples(
    sizes: Vec<Size>,
    object_count: usize,
    class_count: usize,
    has_masks: bool,
) -> Vec<Sample> {
    let mut rng = Seed(0).create_rng();
    let create_sample = |size: Size| {
        let mut image = RgbImage::new(size.width as u32, size.height as u32);
        let mut target = create_target(object_count, class_count, &mut rng);
        rng.fill_bytes(&mut image);
        for bbox in target.boxes.iter().filter(|_| has_masks).map(|bbox| bbox.to_pixels(size)) {
            target.masks.push(Mask::from_fn(size, |x, y| {
                (bbox.x0..bbox.x1).contains(&(x as f32)) && (bbox.y0..bbox.y1).contains(&(y as f32))
            }));
        }
        Sample { picture: image, target }
    };
    sizes.into_iter().map(create_sample).collect()
}

pub fn create_batch(
    sizes: Vec<Size>,
    object_count: usize,
    class_count: usize,
    device: &Device,
) -> Result<Batch> {
    Batch::from_samples(create_samples(sizes, object_count, class_count, true), device)
}

//! Lists of transforms, and transforms that are defined outside the crate.

use detr_core::{Corners, Mask, Part, Registry, Rle, Seed, Size};
use detr_data::rand::{Rng, RngExt};
use detr_data::{
    AnnotatedImage, Augment, AugmentConfig, Dataset, DatasetConfig, Pipeline, Resize, Result,
    RgbImage, Sample, SampleOptions, ScenesConfig, Style, Task, Transform, TransformContext,
    create_transform_registry, get_image_size,
};
use image::imageops;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;

/// Rotates by 90 degrees clockwise.
#[derive(Serialize, Deserialize)]
struct Rotate {}

impl Transform for Rotate {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        _: &TransformContext,
        _: &mut dyn Rng,
    ) -> Result<()> {
        sample.image = imageops::rotate90(&sample.image);
        let size = sample.size();
        for instance in &mut sample.instances {
            let (Corners { x0, y0, x1, y1 }, width) = (instance.bbox, size.width as f32);
            instance.bbox = Corners { x0: width - y1, y0: x0, x1: width - y0, y1: x1 };
            if let Some(mask) = &mut instance.mask {
                let input = mask.to_mask();
                *mask =
                    Mask::from_fn(size, |x, y| input.is_foreground(y, size.width - 1 - x)).into();
            }
        }
        Ok(())
    }
}

/// Tiles the sample and three random images in a 2x2 grid.
#[derive(Serialize, Deserialize)]
struct Mosaic {}

impl Transform for Mosaic {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        context: &TransformContext,
        rng: &mut dyn Rng,
    ) -> Result<()> {
        let tile_size @ Size { width, height } = sample.size();
        let image = RgbImage::new(2 * width as u32, 2 * height as u32);
        let mosaic = AnnotatedImage { image, instances: Vec::new() };
        let mut tiles = vec![std::mem::replace(sample, mosaic)];
        for _ in 0..3 {
            tiles.push(context.load_image(rng.random_range(0..context.dataset.len()))?);
        }
        for (index, mut tile) in tiles.into_iter().enumerate() {
            let (left, top) = (index % 2 * width, index / 2 * height);
            tile.resize(tile_size)?;
            imageops::replace(&mut sample.image, &tile.image, left as i64, top as i64);
            for mut instance in tile.instances {
                instance.bbox = instance.bbox.translate(left as f32, top as f32);
                if let Some(mask) = &mut instance.mask {
                    let input = mask.to_mask();
                    let is_foreground = |x: usize, y: usize| {
                        x / width + 2 * (y / height) == index
                            && input.is_foreground(x - left, y - top)
                    };
                    *mask = Mask::from_fn(sample.size(), is_foreground).into();
                }
                sample.instances.push(instance);
            }
        }
        Ok(())
    }
}

/// A transform that calls a function.
struct Function(fn(&mut AnnotatedImage, &TransformContext) -> Result<()>);

impl Transform for Function {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        context: &TransformContext,
        _: &mut dyn Rng,
    ) -> Result<()> {
        self.0(sample, context)
    }
}

const OPTIONS: SampleOptions = SampleOptions {
    resize: Resize { short_side: 128, long_side: 160 },
    format: detr_data::InputFormat { square: false, multiple: 1, antialias: true },
    with_masks: true,
    tile_side: 0,
};

fn create_registry() -> Registry<dyn Transform> {
    let mut registry = create_transform_registry();
    registry.register::<Rotate>("rotate", |config| Box::new(config));
    registry.register::<Mosaic>("mosaic", |config| Box::new(config));
    registry
}

/// Opens 128x128 scenes whose shapes do not occlude each other.
fn open_scenes() -> Arc<dyn Dataset> {
    let config = ScenesConfig { style: Style::Small, size: 128, train: 20, validation: 1 };
    config.open(Task::Instances).unwrap().training().unwrap().dataset
}

/// Returns a sample of each scene under the transforms `kinds`.
fn load_samples(kinds: &[&str], options: SampleOptions) -> Vec<Sample> {
    let config = AugmentConfig::Transforms(kinds.iter().copied().map(Part::new).collect());
    let (pipeline, dataset) = (config.build(&create_registry()).unwrap(), open_scenes());
    let load = |index| pipeline.load_sample(&*dataset, index, options, Seed(index as u64)).unwrap();
    (0..dataset.len()).map(load).collect()
}

/// Asserts that each box is the bounding box of its mask, and that each mask is on a bright shape.
#[track_caller]
fn assert_aligned(Sample { picture: image, target }: &Sample) {
    let size = get_image_size(image);
    assert_eq!(target.masks.len(), target.len());
    for (bbox, mask) in target.boxes.iter().zip(&target.masks) {
        assert_eq!(mask.size, size);
        let rle = Rle::from_fn(size, |x, y| mask.is_foreground(x, y));
        assert!(bbox.to_pixels(size).iou(&rle.compute_bounding_box()) > 0.999);
        rle.for_each_pixel(|x, y| assert!(image[(x as u32, y as u32)].0.iter().any(|&v| v > 150)));
    }
}

#[test]
fn preset_equals_its_list_of_transforms() {
    let dataset = open_scenes();
    for (preset, kinds) in [
        (Augment::Paper, &["horizontal-flip", "random-crop", "random-resize"][..]),
        (Augment::Flip, &["horizontal-flip"]),
        (Augment::None, &[]),
    ] {
        for (index, actual) in load_samples(kinds, OPTIONS).into_iter().enumerate() {
            let seed = Seed(index as u64);
            let expected = preset.sample(&*dataset, index, OPTIONS.resize, true, seed).unwrap();
            assert!(actual.picture == expected.picture && actual.target == expected.target);
        }
    }
}

#[test]
fn custom_rotation_composes_with_built_in_transforms() {
    let samples = load_samples(&["horizontal-flip", "rotate", "horizontal-flip"], OPTIONS);
    for (sample, original) in samples.iter().zip(load_samples(&[], OPTIONS)) {
        assert_aligned(sample);
        assert!(sample.picture != original.picture);
        assert_eq!(sample.target.classes, original.target.classes);
    }
}

#[test]
fn mosaic_adds_other_images_deterministically() {
    let options = SampleOptions { resize: Resize { short_side: 256, long_side: 256 }, ..OPTIONS };
    let [samples, repeated] = [(); 2].map(|()| load_samples(&["mosaic"], options));
    for ((sample, repeated), original) in
        samples.iter().zip(repeated).zip(load_samples(&[], options))
    {
        assert_aligned(sample);
        assert!(sample.target.len() >= original.target.len() + 3);
        assert!(sample.picture == repeated.picture && sample.target == repeated.target);
    }
}

#[test]
fn output_size_is_limited_by_the_resize() {
    let collect_widths = |kinds: &[&str], resize| -> Vec<_> {
        let samples = load_samples(kinds, SampleOptions { resize, ..OPTIONS });
        samples.iter().map(|sample| sample.picture.width()).collect()
    };
    // A mosaic doubles the side, which `random-resize` has set to at least 60% of the short side.
    assert_eq!(collect_widths(&["random-resize", "mosaic"], OPTIONS.resize), [128; 20]);
    assert!(
        collect_widths(&["random-resize", "rotate"], OPTIONS.resize)
            .iter()
            .any(|&width| width < 128)
    );
    assert_eq!(collect_widths(&["rotate"], OPTIONS.resize.with_short_side(200)), [200; 20]);
}

#[test]
fn flip_probability_of_zero_or_one_is_exact() {
    let dataset = open_scenes();
    let original = dataset.load_image(0).unwrap();
    for (probability, expected) in [(1.0, imageops::flip_horizontal(&original)), (0.0, original)] {
        let part = Part::new("horizontal-flip").with("probability", probability);
        let pipeline = AugmentConfig::Transforms(vec![part]).build(&create_registry()).unwrap();
        for seed in (0..20).map(Seed) {
            assert!(pipeline.load_sample(&*dataset, 0, OPTIONS, seed).unwrap().picture == expected);
        }
    }
}

/// Parses and completes a config, and returns it as it would be stored.
fn complete_config(value: Value) -> Result<Value, Box<dyn std::error::Error>> {
    let mut config: AugmentConfig = serde_json::from_value(value)?;
    config.fill_defaults(&create_registry())?;
    Ok(json!(config))
}

#[test]
fn config_is_stored_as_a_preset_name_or_a_completed_list() {
    assert_eq!(complete_config(json!("flip")).unwrap(), "flip");
    assert_eq!(
        complete_config(json!([{ "kind": "horizontal-flip" }, { "kind": "rotate" }])).unwrap(),
        json!([{ "kind": "horizontal-flip", "probability": 0.5 }, { "kind": "rotate" }])
    );
}

#[test]
fn invalid_config_is_rejected() {
    for (config, expected) in [
        (json!("mosaic"), "`paper`, `flip`, `none`"),
        (json!(3), "or a list of tables"),
        (json!([{ "probability": 1 }]), "`kind`"),
        (json!([{ "kind": "shear" }]), "horizontal-flip, mosaic, random-crop"),
        (json!([{ "kind": "rotate", "degrees": 3 }]), "`degrees`"),
        (json!([{ "kind": "horizontal-flip", "probability": 1.5 }]), "from 0 to 1, got 1.5"),
        (json!([{ "kind": "random-crop", "min_side": 700 }]), "got 700 and 600"),
        (json!([{ "kind": "random-crop", "short_sides": [] }]), "got []"),
        (json!([{ "kind": "random-resize", "short_sides": [900] }]), "got [900]"),
    ] {
        let message = complete_config(config).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn defective_transform_is_reported_with_its_index_and_image() {
    let cases = [
        (
            Function(|sample, _| {
                sample.image = RgbImage::new(9, 9);
                Ok(())
            }),
            "9x9 image, got a mask of 128x128",
        ),
        (
            Function(|sample, _| {
                sample.instances[0].class = 3;
                Ok(())
            }),
            "class index 3 is out of range",
        ),
        (
            Function(|sample, _| {
                sample.instances[0].bbox.x1 = f32::NAN;
                Ok(())
            }),
            "a box must be finite",
        ),
        (Function(|sample, _| sample.crop(1, 0, sample.size())), "at (1, 0) is out of bounds"),
        (Function(|sample, _| sample.resize(Size::new(0, 4))), "must not be empty"),
        (Function(|_, context| context.load_image(20).map(drop)), "image index 20 is out of range"),
    ];
    for (transform, expected) in cases {
        let pipeline = Pipeline::new(vec![Box::new(Rotate {}), Box::new(transform)]).unwrap();
        let error = pipeline.load_sample(&*open_scenes(), 0, OPTIONS, Seed(0)).expect_err(expected);
        let message = error.to_string();
        assert!(message.starts_with("scene-0.png: transform 1 failed"), "{message}");
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn object_with_an_erased_mask_is_left_out() {
    let erase_first_mask = Function(|sample, _| {
        sample.instances[0].mask = Some(Mask::from_fn(sample.size(), |_, _| false).into());
        Ok(())
    });
    let (pipeline, dataset) =
        (Pipeline::new(vec![Box::new(erase_first_mask)]).unwrap(), open_scenes());
    let sample = pipeline.load_sample(&*dataset, 0, OPTIONS, Seed(0)).unwrap();
    assert_aligned(&sample);
    assert_eq!(sample.target.len(), dataset.record(0).objects.len() - 1);
}

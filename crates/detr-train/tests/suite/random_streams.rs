//! Seeded random streams, pinned to the values of release 0.1.0 so that stored runs stay reproducible.

use candle_core::Device;
use detr_core::Seed;
use detr_data::{Augment, DatasetConfig, Resize, ScenesConfig, Style, Task};
use detr_nn::{Params, init};
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

const SEED: Seed = Seed(42);

/// Returns the FNV-1a hash of `values`, taking 64 bits at a time.
fn hash_values(values: impl IntoIterator<Item = u64>) -> u64 {
    values
        .into_iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, value| (hash ^ value).wrapping_mul(0x100_0000_01b3))
}

fn hash_samples(sample: impl FnMut() -> u64) -> u64 {
    hash_values(std::iter::repeat_with(sample).take(10_000))
}

#[test]
fn generator_and_distributions_are_pinned() {
    let mut rng = SEED.named("stream").fold_in(7).create_rng();
    let (mut bytes, mut order) = ([0u8; 1001], Vec::from_iter(0..10_000));
    rng.fill_bytes(&mut bytes);
    order.shuffle(&mut rng);
    let actual = [
        hash_values(bytes.map(u64::from)),
        hash_values(order),
        hash_samples(|| rng.next_u64()),
        hash_samples(|| rng.random_range(3..1000usize) as u64),
        hash_samples(|| rng.random_range(40..=255u8).into()),
        hash_samples(|| rng.random_range(-1f32..6.3).to_bits().into()),
        hash_samples(|| rng.random_range(0.35..0.65f64).to_bits()),
        hash_samples(|| rng.random::<bool>().into()),
        hash_samples(|| rng.random_bool(0.75).into()),
    ];
    assert_eq!(
        actual,
        [
            16511497042328226466,
            16162650811054289025,
            7492996616889039581,
            4414976219705075987,
            3109281270591854057,
            2602913016718961044,
            11816105025769679244,
            6795437442541188428,
            850382149483249935
        ]
    );
}

#[test]
fn initial_weights_are_pinned() {
    let builder = Params::new(SEED, &Device::Cpu).builder();
    let actual = [("normal", init::NORMAL), ("uniform", init::uniform(0.5))].map(|(name, init)| {
        let values = builder.get_with_hints(10_000, name, init).unwrap().to_vec1::<f32>().unwrap();
        hash_values(values.into_iter().map(|value| value.to_bits().into()))
    });
    assert_eq!(actual, [7242726041508059709, 8810946080638502721]);
}

#[test]
fn scenes_and_augmentation_are_pinned() {
    let actual = [Style::Plain, Style::Crowded, Style::Small].map(|style| {
        let splits = ScenesConfig { style, ..Default::default() }.open(Task::Panoptic).unwrap();
        let (scenes, resize) =
            (splits.training().unwrap().dataset, Resize { short_side: 64, long_side: 106 });
        let pixels = (0..20).flat_map(|index| scenes.load_image(index).unwrap().into_raw());
        let geometry = (0..20).flat_map(|index| {
            let sample = Augment::Paper
                .sample_with_tiles(&*scenes, index, resize, false, 48, SEED.fold_in(index as u64))
                .unwrap();
            let centres = sample
                .target
                .boxes
                .into_iter()
                .flat_map(|bbox| [bbox.cx, bbox.cy].map(f32::to_bits));
            centres.chain([sample.picture.width(), sample.picture.height()])
        });
        [hash_values(pixels.map(u64::from)), hash_values(geometry.map(u64::from))]
    });
    assert_eq!(
        actual,
        [
            [15148255967689259732, 14426877909148024352],
            [15909402298223548510, 3351173300532354897],
            [9331439661965921828, 15835563865510877840]
        ]
    );
}

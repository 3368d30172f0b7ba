//! Identifies images across runs and data sets.

use detr_core::Seed;
use detr_data::{Dataset, Record, Segmentation, Split};
use rayon::prelude::*;
use std::collections::BTreeSet;

/// A set of images. A key is a digest of the file name and contents, so it is independent of directories and ids.
pub type ImageKeys = BTreeSet<u64>;

/// Returns `split` without the images in `keys`.
pub fn exclude_images(split: &Split, keys: &ImageKeys) -> Split {
    let split_keys = if keys.is_empty() { Vec::new() } else { compute_image_keys(&*split.dataset) };
    let indices: Vec<_> =
        (0..split_keys.len()).filter(|&index| !keys.contains(&split_keys[index])).collect();
    match split_keys.len() - indices.len() {
        0 => split.clone(),
        count => split.select_subset(
            format!("{}, less {count} images that were trained on", split.name),
            indices,
        ),
    }
}

/// Returns the key of each image. One without a readable file is identified by its annotations.
pub fn compute_image_keys(dataset: &dyn Dataset) -> Vec<u64> {
    let compute_key = |index| {
        let record = dataset.record(index);
        match dataset.find_image_file(index).and_then(|path| std::fs::read(path).ok()) {
            Some(bytes) => Seed(0).named(record.get_file_name()).hash_bytes(&bytes).0,
            None => digest_record(&record, true),
        }
    };
    (0..dataset.len()).into_par_iter().map(compute_key).collect()
}

/// Returns a digest of an image's file name, size and annotations.
pub fn digest_record(record: &Record, includes_segmentation: bool) -> u64 {
    let objects = record.objects.iter().map(|object| {
        let segmentation = match &object.segmentation {
            _ if !includes_segmentation => 0,
            Segmentation::None => 0,
            Segmentation::Polygons(polygons) => {
                combine_digests(polygons.iter().flatten().map(|value| value.to_bits()))
            }
            Segmentation::Rle(rle) => combine_digests(rle.runs.iter().map(|&length| length.into())),
            Segmentation::Segment(id) => (*id).into(),
        };
        combine_digests([
            object.class as u64,
            object.is_crowd.into(),
            combine_digests(object.bbox.map(f64::to_bits)),
            segmentation,
        ])
    });
    let name = Seed(0).named(record.get_file_name()).0;
    combine_digests([
        name,
        record.size.width as u64,
        record.size.height as u64,
        combine_digests(objects),
    ])
}

/// Returns a digest of `values` that depends on their order.
pub fn combine_digests(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(Seed(0), Seed::fold_in).0
}

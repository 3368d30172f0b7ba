//! Counts of the images and objects of a split.

use crate::dataset::{Dataset, Record, Segmentation};
use rayon::prelude::*;
use serde::Serialize;

/// The number of images and objects in a split, and of the objects that training drops or clamps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DatasetStats {
    /// The number of images.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The number of objects that were read, crowds and dropped objects included.
    #[serde(rename = "objects")]
    pub object_count: usize,
    /// The number of crowds and difficult objects.
    #[serde(rename = "crowds")]
    pub crowd_count: usize,
    /// The number of other objects whose box has no area inside the image.
    #[serde(rename = "dropped")]
    pub dropped_count: usize,
    /// The number of training objects whose box shrinks by more than a pixel when it is clamped.
    #[serde(rename = "clamped")]
    pub clamped_count: usize,
    /// The number of training objects without a segmentation.
    #[serde(skip)]
    pub unsegmented_count: usize,
    /// The maximum number of training objects in one image.
    #[serde(rename = "most_in_one_image")]
    pub max_objects_per_image: usize,
}

impl DatasetStats {
    /// Computes the counts over all images of `dataset`, in parallel.
    pub fn compute(dataset: &dyn Dataset) -> Self {
        let indices = (0..dataset.len()).into_par_iter();
        let image_stats = indices.map(|index| Self::from_record(&dataset.record(index)));
        image_stats.reduce(Self::default, |a, b| Self {
            image_count: a.image_count + b.image_count,
            object_count: a.object_count + b.object_count,
            crowd_count: a.crowd_count + b.crowd_count,
            dropped_count: a.dropped_count + b.dropped_count,
            clamped_count: a.clamped_count + b.clamped_count,
            unsegmented_count: a.unsegmented_count + b.unsegmented_count,
            max_objects_per_image: a.max_objects_per_image.max(b.max_objects_per_image),
        })
    }

    fn from_record(record: &Record) -> Self {
        let mut stats =
            Self { image_count: 1, object_count: record.objects.len(), ..Self::default() };
        for object in &record.objects {
            stats.crowd_count += usize::from(object.is_crowd);
            let Some(clamped_box) = object.get_training_box(record.size) else {
                stats.dropped_count += usize::from(!object.is_crowd);
                continue;
            };
            let [.., width, height] = object.to_corners().to_xywh();
            let [.., clamped_width, clamped_height] = clamped_box.to_xywh();
            stats.clamped_count +=
                usize::from(width > clamped_width + 1.0 || height > clamped_height + 1.0);
            stats.unsegmented_count += usize::from(object.segmentation == Segmentation::None);
            stats.max_objects_per_image += 1;
        }
        stats
    }
}

/// The objects of a split by class and by size. Crowds and placeholders are not counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ObjectDistribution {
    /// The number of objects of each class.
    #[serde(rename = "by_class")]
    pub counts_by_class: Vec<usize>,
    /// The number of small, medium and large objects, by [`Dataset::area_thresholds`].
    #[serde(rename = "by_size")]
    pub counts_by_size: [usize; 3],
    /// The number of images without objects.
    #[serde(rename = "empty_images")]
    pub empty_image_count: usize,
    /// The number of objects that duplicate the class and the box of another in their image.
    #[serde(rename = "repeated")]
    pub duplicate_count: usize,
    /// The names of the images with a dropped, clamped or duplicate box.
    #[serde(rename = "doubtful_images")]
    pub flagged_image_names: Vec<String>,
}

impl ObjectDistribution {
    /// Computes the counts over all images of `dataset`.
    pub fn compute(dataset: &dyn Dataset) -> Self {
        let mut distribution =
            Self { counts_by_class: vec![0; dataset.categories().len()], ..Self::default() };
        let thresholds = dataset.area_thresholds();
        for record in (0..dataset.len()).map(|index| dataset.record(index)) {
            let mut boxes = Vec::new();
            for object in
                record.objects.iter().filter(|object| !object.is_crowd && !object.is_placeholder())
            {
                let size_index = thresholds.iter().filter(|&&area| object.area >= area).count();
                distribution.counts_by_class[object.class] += 1;
                distribution.counts_by_size[size_index] += 1;
                boxes.push((object.class, object.bbox.map(f64::to_bits)));
            }
            boxes.sort_unstable();
            let duplicate_count = boxes.array_windows().filter(|[a, b]| a == b).count();
            let stats = DatasetStats::from_record(&record);
            distribution.duplicate_count += duplicate_count;
            distribution.empty_image_count += usize::from(record.objects.is_empty());
            if duplicate_count + stats.dropped_count + stats.clamped_count > 0 {
                distribution.flagged_image_names.push(record.name.clone());
            }
        }
        distribution
    }
}

//! AP by the number of objects in an image.

use super::annotations::{Annotations, is_ignored_region, to_index};
use super::compute_mean;
use crate::error::{Error, Result};
use hotcoco::COCOeval;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

/// The AP of the images whose number of objects is in a range: 1, 2, 3 to 4, 5 to 8 and so on.
/// Ignored regions are not counted, and images without objects are in no range.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ObjectCountAp {
    /// The lower end of the range, inclusive.
    pub min_objects: usize,
    /// The upper end of the range, inclusive.
    pub max_objects: usize,
    /// The number of images.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The AP, averaged over the classes that have objects in these images.
    pub ap: Option<f64>,
    /// The AP at an IoU threshold of 0.5.
    pub ap50: Option<f64>,
}

/// One class's AP and AP50 in each group that has objects of it, by the group's `max_objects`.
type ClassAps = BTreeMap<usize, [f64; 2]>;

/// For each image, the `max_objects` of its group, or `None` if it has no objects.
pub(super) struct ObjectCountGroups(Vec<Option<usize>>);

impl ObjectCountGroups {
    pub fn new(annotations: &Annotations) -> Self {
        let mut counts = vec![0usize; annotations.image_sizes.len()];
        for object in annotations.objects.iter().filter(|object| !is_ignored_region(object)) {
            counts[to_index(object.image_id)] += 1;
        }
        Self(counts.iter().map(|&count| (count > 0).then(|| count.next_power_of_two())).collect())
    }

    /// Accumulates the matches in one class's `evaluation` again, for each group.
    pub fn compute_class_aps(&self, mut evaluation: COCOeval) -> Result<ClassAps> {
        let mut image_ids = HashMap::<String, Vec<u64>>::new();
        for &id in &evaluation.params.img_ids {
            if let Some(max_objects) = self.0[to_index(id)] {
                image_ids.entry(max_objects.to_string()).or_default().push(id);
            }
        }
        // The other area ranges and limits on detections would be 11/12 of the work.
        evaluation.params.area_ranges.truncate(1);
        evaluation.params.max_dets = vec![evaluation.params.max_det()];
        let slices = evaluation.slice_by(image_ids).map_err(Error::invalid)?.slices;
        let aps = slices.iter().filter_map(|slice| {
            let aps = ["AP", "AP50"].map(|name| slice.metrics[name]);
            // `hotcoco` stores -1 where a slice has no objects.
            slice.name.parse().ok().zip(Some(aps).filter(|[ap, _]| *ap >= 0.0))
        });
        Ok(aps.collect())
    }

    /// Averages the results of [`Self::compute_class_aps`] over the classes.
    pub fn average_classes(&self, classes: &[ClassAps]) -> Vec<ObjectCountAp> {
        let mut image_counts = BTreeMap::<usize, usize>::new();
        for &max_objects in self.0.iter().flatten() {
            *image_counts.entry(max_objects).or_default() += 1;
        }
        let average_group = |(max_objects, image_count): (usize, usize)| {
            let aps = classes.iter().filter_map(|class| class.get(&max_objects));
            let [ap, ap50] = [0, 1].map(|index| compute_mean(aps.clone().map(|aps| aps[index])));
            ObjectCountAp { min_objects: max_objects / 2 + 1, max_objects, image_count, ap, ap50 }
        };
        image_counts.into_iter().map(average_group).collect()
    }
}

//! The comparison of panoptic quality.

use super::{Bootstrap, Difference, Metrics};
use crate::error::{Error, Result};
use crate::score::PqAccumulator;
use detr_core::{Category, Id};
use serde::Serialize;

/// The difference in each metric of [`PanopticQuality`](crate::score::PanopticQuality).
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct QualityComparison {
    /// Panoptic quality.
    pub pq: Difference,
    /// Segmentation quality.
    pub sq: Difference,
    /// Recognition quality.
    pub rq: Difference,
}

/// The difference in each metric of [`PqScores`](crate::score::PqScores). An image counts towards
/// [`Difference::image_count`] if it has a true or a predicted segment that the metric counts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PqComparison {
    /// The mean over all classes.
    #[serde(flatten)]
    pub all: QualityComparison,
    /// The mean over thing classes.
    pub things: QualityComparison,
    /// The mean over stuff classes.
    pub stuff: QualityComparison,
    /// The differences for each class.
    pub classes: Vec<ClassPqComparison>,
}

/// The difference in the panoptic quality of one class.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ClassPqComparison {
    /// The category id in the annotation files.
    pub category_id: Id,
    /// The class name.
    pub label: String,
    /// The number of images with a true or a predicted segment of the class.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The differences.
    #[serde(flatten)]
    pub quality: QualityComparison,
}

impl Bootstrap {
    /// Compares the panoptic quality of A and of B, which each have one accumulator for each image.
    pub fn compare_panoptic(
        &self,
        categories: &[Category],
        [a, b]: [&[PqAccumulator]; 2],
    ) -> Result<PqComparison> {
        self.check_settings()?;
        if a.len() != b.len() {
            return Err(Error::Invalid(format!(
                "A and B must have the same images, got {} and {} accumulators",
                a.len(),
                b.len()
            )));
        }
        let metrics = [a, b].map(|images| compute_metrics(categories, images));
        let mut image_counts = vec![0; metrics[0].len()];
        for image in a.iter().zip(b) {
            let image_metrics = compute_metrics(categories, [image.0, image.1]);
            for (count, metric) in image_counts.iter_mut().zip(image_metrics) {
                *count += usize::from(metric.is_some());
            }
        }
        let differences = self.compute_differences(a.len(), metrics, &image_counts, |weights| {
            [a, b].map(|images| {
                let copies = (images.iter().zip(weights))
                    .flat_map(|(image, &weight)| std::iter::repeat_n(image, weight as usize));
                compute_metrics(categories, copies)
            })
        });
        let (qualities, _) = differences.as_chunks();
        let qualities: Vec<_> =
            qualities.iter().map(|&[pq, sq, rq]| QualityComparison { pq, sq, rq }).collect();
        let classes = categories.iter().zip(&qualities[3..]).map(|(category, &quality)| {
            let (category_id, label) = (category.id.clone(), category.name.clone());
            ClassPqComparison { category_id, label, image_count: quality.pq.image_count, quality }
        });
        let (all, things, stuff) = (qualities[0], qualities[1], qualities[2]);
        Ok(PqComparison { all, things, stuff, classes: classes.collect() })
    }
}

/// Returns PQ, SQ and RQ over `images`: of all classes, of things, of stuff, and of each class.
fn compute_metrics<'a>(
    categories: &[Category],
    images: impl IntoIterator<Item = &'a PqAccumulator>,
) -> Metrics {
    let mut total = PqAccumulator::default();
    images.into_iter().for_each(|image| total.merge(image));
    let scores = total.compute_scores(categories);
    let classes = scores.classes.iter().map(|class| class.quality);
    let qualities = [scores.all, scores.things, scores.stuff].into_iter().chain(classes);
    qualities.flat_map(|quality| [quality.pq, quality.sq, quality.rq]).collect()
}

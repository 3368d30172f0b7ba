//! What each query slot predicts over a data set: the paper's Figure 7, and the same as a table.

use crate::eval::map_images;
use crate::process::console::{Console, escape_formula, format_csv};
use anyhow::Result;
use detr::Predictor;
use detr_core::{Category, Centered, Detection};
use detr_data::Dataset;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// One detection of a query.
pub struct SlotDetection {
    image_index: usize,
    class: usize,
    score: f32,
    /// Normalised by the size of the image.
    pub bbox: Centered,
    /// 0 if it is small, 1 if medium and 2 if large, by the area of its box in pixels.
    size_index: usize,
}

/// The statistics of one query's detections that reach the threshold.
#[derive(Serialize)]
pub struct SlotStats {
    query_index: usize,
    detection_count: usize,
    /// The fraction of the images in which the query has a detection.
    use_fraction: f64,
    small_count: usize,
    medium_count: usize,
    large_count: usize,
    /// The mean normalised `[cx, cy, w, h]`; `None` without detections.
    mean_box: Option<[f32; 4]>,
    /// By descending count.
    classes: Vec<ClassCount>,
}

#[derive(Serialize)]
struct ClassCount {
    label: String,
    count: usize,
}

/// Returns the detections of `predictor` on `dataset`, indexed by query, with at least `query_count` entries.
pub fn collect_slot_detections(
    dataset: &dyn Dataset,
    predictor: &Predictor,
    query_count: usize,
    console: Console,
) -> Result<Vec<Vec<SlotDetection>>> {
    dataset.verify()?;
    let area_thresholds = dataset.area_thresholds();
    let predict_image = |image_index| -> Result<Vec<_>> {
        let image = dataset.load_image(image_index)?;
        let [x_scale, y_scale] = [image.width(), image.height()].map(|side| 1.0 / side as f32);
        let convert = |Detection { class, score, bbox, query, .. }| {
            let size_index = area_thresholds.partition_point(|&area| area <= bbox.area().into());
            let bbox = bbox.scale(x_scale, y_scale).into();
            (query, SlotDetection { image_index, class, score, bbox, size_index })
        };
        Ok(predictor.predict(&image)?.detections.into_iter().map(convert).collect())
    };
    let mut slots = Vec::from_iter((0..query_count).map(|_| Vec::new()));
    for detections in map_images(dataset.len(), predictor, console, predict_image) {
        for (query_index, detection) in detections? {
            slots.resize_with(slots.len().max(query_index + 1), Vec::new);
            slots[query_index].push(detection);
        }
    }
    Ok(slots)
}

/// Summarises each slot's detections with a score of at least `threshold`, from `image_count` images.
pub fn compute_slot_stats(
    slots: &[Vec<SlotDetection>],
    threshold: f32,
    image_count: usize,
    categories: &[Category],
) -> Vec<SlotStats> {
    let summarise = |(query_index, detections): (usize, &Vec<SlotDetection>)| {
        let detections =
            Vec::from_iter(detections.iter().filter(|detection| detection.score >= threshold));
        let (mut size_counts, mut box_sum) = ([0; 3], [0.0; 4]);
        let (mut class_counts, mut image_indices) = (BTreeMap::new(), BTreeSet::new());
        for &&SlotDetection { image_index, class, bbox, size_index, .. } in &detections {
            image_indices.insert(image_index);
            size_counts[size_index] += 1;
            *class_counts.entry(class).or_default() += 1;
            box_sum
                .iter_mut()
                .zip([bbox.cx, bbox.cy, bbox.w, bbox.h])
                .for_each(|(sum, value)| *sum += value);
        }
        let classes = class_counts
            .into_iter()
            .map(|(class, count)| ClassCount { label: categories[class].name.clone(), count });
        let mut classes = Vec::from_iter(classes);
        classes.sort_by_key(|class| Reverse(class.count));
        let ([small_count, medium_count, large_count], detection_count) =
            (size_counts, detections.len());
        SlotStats {
            query_index,
            detection_count,
            use_fraction: image_indices.len() as f64 / image_count.max(1) as f64,
            small_count,
            medium_count,
            large_count,
            mean_box: (detection_count > 0)
                .then(|| box_sum.map(|sum| sum / detection_count as f32)),
            classes,
        }
    };
    slots.iter().enumerate().map(summarise).collect()
}

/// Formats `slots` as CSV, with a record for each.
pub fn format_slot_csv(slots: &[SlotStats]) -> Result<String> {
    let header = [
        "query_index",
        "detection_count",
        "use_fraction",
        "small_count",
        "medium_count",
        "large_count",
        "mean_cx",
        "mean_cy",
        "mean_width",
        "mean_height",
        "classes",
    ];
    let format_record = |slot: &SlotStats| {
        let mut record = vec![
            slot.query_index.to_string(),
            slot.detection_count.to_string(),
            format!("{:.4}", slot.use_fraction),
        ];
        record.extend(
            [slot.small_count, slot.medium_count, slot.large_count].map(|count| count.to_string()),
        );
        record.extend(
            slot.mean_box
                .map_or(Default::default(), |bbox| bbox.map(|value| format!("{value:.4}"))),
        );
        let classes =
            slot.classes.iter().map(|ClassCount { label, count }| format!("{label}: {count}"));
        record.push(escape_formula(&Vec::from_iter(classes).join("; ")));
        record
    };
    format_csv(&header, slots.iter().map(format_record))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_counts_images_sizes_and_classes_from_the_threshold() {
        let create_detection = |(image_index, class, score, width, size_index)| SlotDetection {
            image_index,
            class,
            score,
            bbox: [0.5, 0.25, width, 0.5].into(),
            size_index,
        };
        // Image 0 has two detections of one query, as under sigmoid scoring.
        let used =
            [(0, 0, 0.9, 0.1, 0), (0, 1, 0.5, 0.2, 2), (3, 1, 0.6, 0.6, 2), (2, 0, 0.4, 0.9, 1)];
        let slots = [Vec::from(used.map(create_detection)), Vec::new()];
        let categories = [Category::thing(1, "a"), Category::thing(2, "=b,c")];
        let csv = format_slot_csv(&compute_slot_stats(&slots, 0.5, 4, &categories)).unwrap();
        assert_eq!(
            Vec::from_iter(csv.lines().skip(1)),
            [
                r#"0,3,0.5000,1,0,2,0.5000,0.2500,0.3000,0.5000,"'=b,c: 2; a: 1""#,
                "1,0,0.0000,0,0,0,,,,,"
            ]
        );
    }
}

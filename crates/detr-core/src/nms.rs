//! Greedy class-wise non-maximum suppression (NMS).

use crate::boxes::Corners;
use crate::detection::Detection;
use std::collections::HashMap;

/// The smallest IoU threshold for which [`BoxIndex::Grid`] finds every duplicate.
const MIN_GRID_IOU: f32 = 0.5;

/// Class-wise non-maximum suppression. Returns the remaining detections by descending score.
///
/// A detection is removed if its IoU with a remaining, higher-scoring detection of its class exceeds
/// `iou_threshold`. DETR does not need NMS, as the paper's Figure 4 shows.
#[doc(alias = "nms", alias = "batched_nms")]
pub fn apply_nms(detections: Vec<Detection>, iou_threshold: f32) -> Vec<Detection> {
    let candidates = detections.into_iter().enumerate().collect();
    suppress_across_groups(candidates, iou_threshold, BoxIndex::List(Vec::new()))
}

/// Merges the detections of several views of one image, such as its tiles, by class-wise NMS.
/// Returns the remaining detections by descending score.
///
/// All boxes must be in the same coordinates. Detections of the same view never suppress each other.
/// With an `iou_threshold` of at least 0.5 only nearby boxes are compared, so the time is near-linear
/// in the number of tiles; below 0.5 it is quadratic.
pub fn apply_nms_across_views(views: Vec<Vec<Detection>>, iou_threshold: f32) -> Vec<Detection> {
    let candidates = views.into_iter().enumerate().flat_map(|(view_index, detections)| {
        detections.into_iter().map(move |detection| (view_index, detection))
    });
    let index = if iou_threshold >= MIN_GRID_IOU {
        BoxIndex::Grid(HashMap::new())
    } else {
        BoxIndex::List(Vec::new())
    };
    suppress_across_groups(candidates.collect(), iou_threshold, index)
}

/// NMS over `(group, detection)` pairs, in which only a detection of another group suppresses.
fn suppress_across_groups(
    mut candidates: Vec<(usize, Detection)>,
    iou_threshold: f32,
    mut index: BoxIndex,
) -> Vec<Detection> {
    candidates.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
    candidates.retain(|&(group, Detection { class, bbox, .. })| {
        let candidate = Entry { group, class, bbox };
        let is_duplicate = index.find_neighbours(candidate).any(|other| {
            other.class == class && other.group != group && other.bbox.iou(&bbox) > iou_threshold
        });
        if !is_duplicate {
            index.insert(candidate);
        }
        !is_duplicate
    });
    candidates.into_iter().map(|(_, detection)| detection).collect()
}

#[derive(Clone, Copy)]
struct Entry {
    group: usize,
    class: usize,
    bbox: Corners,
}

/// A class, a grid level and a grid position.
type BucketKey = (usize, i32, [i32; 2]);

/// The boxes that NMS has accepted so far.
enum BoxIndex {
    /// A search returns every box.
    List(Vec<Entry>),
    /// A hierarchical spatial hash. Level `n` holds the boxes whose longer side is up to 2^n pixels,
    /// on a grid of that spacing, so a box lies in at most four buckets.
    ///
    /// Two boxes with an IoU above 0.5 contain each other's centres, and their sides differ by less
    /// than a factor of two. A search therefore reads three buckets, whatever the number of boxes.
    Grid(HashMap<BucketKey, Vec<Entry>>),
}

impl BoxIndex {
    fn insert(&mut self, entry: Entry) {
        let Entry { class, bbox, .. } = entry;
        match self {
            Self::List(entries) => entries.push(entry),
            // An empty box, or one with a NaN coordinate, overlaps no other.
            Self::Grid(_) if !bbox.has_area() => {}
            Self::Grid(buckets) => {
                let level = get_level(bbox);
                let [[left, top], [right, bottom]] = [[bbox.x0, bbox.y0], [bbox.x1, bbox.y1]]
                    .map(|corner| locate_point(corner, level));
                for position in (top..=bottom).flat_map(|y| (left..=right).map(move |x| [x, y])) {
                    buckets.entry((class, level, position)).or_default().push(entry);
                }
            }
        }
    }

    /// Returns a superset of the entries that can suppress the given one.
    fn find_neighbours(&self, Entry { class, bbox, .. }: Entry) -> impl Iterator<Item = &Entry> {
        let buckets = match self {
            Self::List(entries) => [Some(entries), None, None],
            Self::Grid(buckets) => {
                let centre = [bbox.x0.midpoint(bbox.x1), bbox.y0.midpoint(bbox.y1)];
                let level = get_level(bbox);
                [level - 1, level, level.saturating_add(1)]
                    .map(|level| buckets.get(&(class, level, locate_point(centre, level))))
            }
        };
        buckets.into_iter().flatten().flatten()
    }
}

fn get_level(bbox: Corners) -> i32 {
    (bbox.x1 - bbox.x0).max(bbox.y1 - bbox.y0).max(1.0).log2().ceil() as i32
}

fn locate_point(point: [f32; 2], level: i32) -> [i32; 2] {
    point.map(|coordinate| (coordinate / 2f32.powi(level)).floor() as i32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seed::Seed;

    const DETECTIONS_PER_VIEW: usize = 100;

    /// Random detections for views whose origins lie on a square grid of 12 pixels. Scores have ties.
    fn generate_views(view_count: usize) -> Vec<Vec<Detection>> {
        let column_count = view_count.isqrt();
        let generate_detection = |view: usize, query: usize| {
            let seed = Seed(view as u64).fold_in(query as u64);
            let [x, y, width, height, score] =
                [0, 1, 2, 3, 4].map(|index| (seed.fold_in(index).0 % 10_000) as f32 / 1e4);
            let bbox = Corners::from_xywh([8.0 * x, 8.0 * y, 34.0 * width, 34.0 * height])
                .translate(
                    (12 * (view % column_count)) as f32,
                    (12 * (view / column_count)) as f32,
                );
            Detection { class: query % 2, score: (score * 50.0).round(), bbox, query, mask: None }
        };
        let generate_view =
            |view| (0..DETECTIONS_PER_VIEW).map(|query| generate_detection(view, query)).collect();
        (0..view_count).map(generate_view).collect()
    }

    /// NMS by comparing all pairs. Each run of `view_length` detections is one view.
    fn apply_brute_force_nms(
        detections: &[Detection],
        view_length: usize,
        iou_threshold: f32,
    ) -> Vec<Detection> {
        let mut order: Vec<_> = (0..detections.len()).collect();
        order.sort_by(|&a, &b| detections[b].score.total_cmp(&detections[a].score));
        let mut accepted: Vec<usize> = Vec::new();
        for index in order {
            let is_duplicate = accepted.iter().any(|&other| {
                other / view_length != index / view_length
                    && detections[other].class == detections[index].class
                    && detections[other].bbox.iou(&detections[index].bbox) > iou_threshold
            });
            if !is_duplicate {
                accepted.push(index);
            }
        }
        accepted.into_iter().map(|index| detections[index].clone()).collect()
    }

    #[test]
    fn nms_equals_brute_force() {
        let views = generate_views(16);
        let detections = views.concat();
        for threshold in [0.0, 0.3, 0.5, 0.7] {
            let expected = apply_brute_force_nms(&detections, 1, threshold);
            assert!(expected.len() < detections.len());
            assert_eq!(apply_nms(detections.clone(), threshold), expected);

            let expected = apply_brute_force_nms(&detections, DETECTIONS_PER_VIEW, threshold);
            assert!(expected.len() < detections.len());
            assert_eq!(apply_nms_across_views(views.clone(), threshold), expected);
        }
    }

    #[test]
    fn nms_keeps_highest_score_of_each_class() {
        let bbox = Corners::from_xywh([0.0, 0.0, 10.0, 10.0]);
        let detections = [(0, 0, 0.5), (1, 0, 0.9), (2, 1, 0.1)]
            .map(|(query, class, score)| Detection { class, score, bbox, query, mask: None });
        let remaining = apply_nms(detections.into(), 0.7);
        assert_eq!(remaining.iter().map(|detection| detection.query).collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn empty_and_non_finite_boxes_suppress_nothing() {
        let corners = [[1.0, 1.0], [2.0, 1.0], [f32::NAN, 1e9], [0.0, f32::INFINITY]];
        let view = corners.map(|[x0, x1]| {
            let bbox = Corners { x0, y0: 0.0, x1, y1: 1.0 };
            Detection { class: 0, score: 0.5, bbox, query: 0, mask: None }
        });
        assert_eq!(apply_nms_across_views(vec![view.to_vec(); 2], 0.5).len(), 8);
    }

    #[test]
    fn grid_comparisons_per_box_do_not_grow_with_view_count() {
        let count_comparisons_per_box = |view_count| {
            let entries = generate_views(view_count).concat().into_iter();
            let entries: Vec<_> = entries
                .map(|Detection { class, bbox, .. }| Entry { group: 0, class, bbox })
                .collect();
            let mut index = BoxIndex::Grid(HashMap::new());
            entries.iter().for_each(|&entry| index.insert(entry));
            let counts = entries.iter().map(|&entry| index.find_neighbours(entry).count());
            counts.sum::<usize>() / entries.len()
        };
        // Comparing all pairs would give a ratio of 4.
        assert!(count_comparisons_per_box(1024) < 3 * count_comparisons_per_box(256) / 2);
    }
}

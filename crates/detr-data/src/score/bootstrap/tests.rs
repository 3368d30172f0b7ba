use super::ap::list_metrics;
use super::weighted_ap::MatchedDetections;
use super::*;
use crate::score::{Found, PqAccumulator, box_ap, mask_ap};
use crate::{Dataset, Object, Record, RgbImage, Segmentation};
use detr_core::{Category, Segment, SegmentMap, Size};
use hotcoco::IouType;
use rand::Rng;
use std::borrow::Cow;

const IMAGE_SIZE: Size = Size { width: 400, height: 400 };

/// Random annotations, with the detections of two simulated detectors.
struct Simulation {
    categories: Vec<Category>,
    records: Vec<Record>,
    detections: [Vec<Vec<Found>>; 2],
}

impl Dataset for Simulation {
    fn categories(&self) -> &[Category] {
        &self.categories
    }

    fn len(&self) -> usize {
        self.records.len()
    }

    fn record(&self, index: usize) -> Cow<'_, Record> {
        Cow::Borrowed(&self.records[index])
    }

    fn load_image(&self, index: usize) -> Result<RgbImage> {
        Err(Error::Invalid(format!("simulated image {index} has no pixels")))
    }
}

impl Simulation {
    /// Generates images with 0 to 4 objects. The errors of an image's objects are correlated, as are
    /// those of the two detectors, of which B is the more precise.
    fn generate(image_count: usize, class_count: usize, rng: &mut impl Rng) -> Self {
        let categories = (0..class_count).map(|id| Category::thing(id, id.to_string()));
        let (mut records, mut detections) = (Vec::new(), [Vec::new(), Vec::new()]);
        for index in 0..image_count {
            let objects: Vec<_> =
                (0..rng.random_range(0..5)).map(|_| generate_object(class_count, rng)).collect();
            let difficulty = rng.random_range(0.3..1.0);
            for (images, noise) in detections.iter_mut().zip([0.22, 0.18]) {
                let noise = noise * difficulty * rng.random_range(0.6..1.4);
                let mut image = Vec::new();
                for Object { class, bbox, .. } in &objects {
                    let bbox = bbox.map(|value| value + bbox[2] * rng.random_range(-noise..noise));
                    let score = 1.3 - difficulty * rng.random_range(0.3..1.3);
                    image.extend(rng.random_bool(0.9).then(|| Found::boxed(*class, score, bbox)));
                }
                let Object { class, bbox, .. } = generate_object(class_count, rng);
                image.push(Found::boxed(class, rng.random_range(0.0..0.7), bbox));
                images.push(image);
            }
            let (id, name) = (index.into(), index.to_string());
            records.push(Record { id, name, size: IMAGE_SIZE, objects });
        }
        Self { categories: categories.collect(), records, detections }
    }

    /// Returns the images at `indices`, which may repeat.
    fn select_images(&self, indices: &[usize]) -> Self {
        Self {
            categories: self.categories.clone(),
            records: indices.iter().map(|&index| self.records[index].clone()).collect(),
            detections: (self.detections.each_ref())
                .map(|images| indices.iter().map(|&index| images[index].clone()).collect()),
        }
    }

    fn compare_boxes(&self, bootstrap: Bootstrap) -> ApComparison {
        let [a, b] = &self.detections;
        bootstrap.compare_boxes(self, [a, b], 100).unwrap()
    }
}

fn generate_object(class_count: usize, rng: &mut impl Rng) -> Object {
    let side = [20.0, 60.0, 120.0][rng.random_range(0..3)] * rng.random_range(0.8..1.7);
    let bbox = [rng.random_range(0.0..190.0), rng.random_range(0.0..190.0), side, side];
    let class = rng.random_range(0..class_count);
    Object { class, bbox, area: side * side, is_crowd: false, segmentation: Segmentation::None }
}

fn list_differences(comparison: &ApComparison) -> Vec<Difference> {
    let classes = comparison.classes.iter().flat_map(|class| [class.ap, class.ap50]);
    comparison.list_summary_metrics().into_iter().chain(classes).collect()
}

/// Returns a simulation with masks, crowds, difficult objects, stuff, a class without objects,
/// duplicates past every limit on detections, and tied scores.
fn generate_edge_cases() -> Simulation {
    let rng = &mut Seed(1).create_rng();
    let mut simulation = Simulation::generate(24, 4, rng);
    simulation.categories[1].is_thing = false;
    simulation.categories.push(Category::thing(9, "absent"));
    let rasterize = |[x, y, width, height]: [f64; 4]| {
        let polygon = vec![x, y, x + width, y, x + width, y + height, x, y + 0.8 * height];
        crate::geometry::rasterize_polygons(&[polygon], IMAGE_SIZE).unwrap()
    };
    for object in simulation.records.iter_mut().flat_map(|record| &mut record.objects) {
        object.segmentation = Segmentation::Rle(rasterize(object.bbox));
        match rng.random_range(0..10) {
            0 => object.is_crowd = true,
            1 => object.mark_difficult(),
            _ => {}
        }
    }
    for image in simulation.detections.iter_mut().flatten() {
        let duplicate_count = [0, 1, 10, 14][rng.random_range(0..4)];
        image.extend(vec![image[0].clone(); duplicate_count]);
        for detection in image {
            let bbox = detection.bbox.unwrap().map(|value| value + rng.random_range(-3.0..3.0));
            (detection.bbox, detection.mask) = (Some(bbox), Some(rasterize(bbox)));
            detection.score = f64::from(rng.random_range(0..8)) / 8.0;
        }
    }
    simulation
}

#[test]
fn weighted_metrics_equal_those_of_duplicated_images() {
    let simulation = generate_edge_cases();
    for iou_type in [IouType::Bbox, IouType::Segm] {
        let compute_ap = if iou_type == IouType::Segm { mask_ap } else { box_ap };
        let matches =
            MatchedDetections::new(&simulation, &simulation.detections[0], 12, iou_type).unwrap();
        for resample_index in 0..20 {
            let weights = Bootstrap::default().draw_weights(resample_index, simulation.len());
            assert!(weights.iter().sum::<u32>() == 24 && weights.iter().any(|&weight| weight > 1));
            let indices =
                weights.iter().enumerate().flat_map(|(index, &weight)| vec![index; weight as usize]);
            let copies = simulation.select_images(&Vec::from_iter(indices));
            let expected = list_metrics(&compute_ap(&copies, &copies.detections[0], 12).unwrap());
            let actual = matches.compute_metrics(&weights);
            assert_eq!(actual.len(), expected.len());
            for (metric, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
                let error = (actual.unwrap_or(-1.0) - expected.unwrap_or(-1.0)).abs();
                assert!(error < 1e-12, "{iou_type:?}, metric {metric}: {actual:?}, {expected:?}");
            }
        }
    }
}

#[test]
fn point_estimates_are_the_exact_scores() {
    let simulation = generate_edge_cases();
    let [a, b] = &simulation.detections;
    let bootstrap = Bootstrap { resample_count: 100, ..Default::default() };
    let comparison = bootstrap.compare_masks(&simulation, [a, b], 100).unwrap();
    let actual: (Metrics, Metrics) =
        list_differences(&comparison).iter().map(|metric| (metric.a, metric.b)).unzip();
    let score = |detections| list_metrics(&mask_ap(&simulation, detections, 100).unwrap());
    assert_eq!(actual, (score(a), score(b)));
    assert_eq!(comparison.ap.difference, Some(actual.1[0].unwrap() - actual.0[0].unwrap()));

    let has_class_0 = |record: &&Record| {
        record.objects.iter().any(|object| object.class == 0 && !object.is_crowd)
    };
    let [first, _, _, absent] = &comparison.classes[..] else { panic!("expected 4 thing classes") };
    assert_eq!(first.image_count, simulation.records.iter().filter(has_class_0).count());
    assert_eq!((absent.label.as_str(), absent.ap), ("absent", Difference::default()));
}

#[test]
fn identical_detections_differ_by_exactly_zero() {
    let mut simulation = generate_edge_cases();
    simulation.detections[1] = simulation.detections[0].clone();
    let differences = list_differences(&simulation.compare_boxes(Bootstrap::default()));
    let defined: Vec<_> = differences.iter().filter(|metric| metric.a.is_some()).collect();
    assert_eq!(defined.len(), 12 + 3 * 2);
    for metric in defined {
        assert_eq!([metric.difference, metric.low, metric.high], [Some(0.0); 3]);
        assert!(!metric.is_resolved());
    }
}

#[test]
fn result_depends_on_the_seed_and_not_on_the_thread_count() {
    let simulation = generate_edge_cases();
    let compare = |thread_count, seed| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        let bootstrap = Bootstrap { resample_count: 200, seed, ..Default::default() };
        pool.install(|| simulation.compare_boxes(bootstrap))
    };
    assert_eq!(compare(1, 7), compare(5, 7));
    assert_ne!(compare(1, 7).ap.low, compare(1, 8).ap.low);
}

#[test]
fn quantile_interpolates_between_ranks() {
    let values: Vec<_> = (1..=39).map(f64::from).collect();
    let quantiles = [0.0, 0.025, 0.0625, 0.5, 1.0].map(|level| compute_quantile(&values, level));
    assert_eq!(quantiles, [1.0, 1.0, 2.5, 20.0, 39.0].map(Some));
    assert_eq!(compute_quantile(&[], 0.5), None);
}

#[test]
fn difference_on_few_images_is_not_resolved() {
    let create_difference = |low, high, image_count| Difference {
        low: Some(low),
        high: Some(high),
        image_count,
        ..Default::default()
    };
    assert!(create_difference(0.1, 0.2, MIN_IMAGE_COUNT).is_resolved());
    assert!(create_difference(-0.2, -0.1, MIN_IMAGE_COUNT).is_resolved());
    assert!(!create_difference(0.0, 0.2, MIN_IMAGE_COUNT).is_resolved());
    assert!(!create_difference(0.1, 0.2, MIN_IMAGE_COUNT - 1).is_resolved());
}

#[test]
fn invalid_arguments_are_errors() {
    let simulation = generate_edge_cases();
    let a = &simulation.detections[0][..];
    for (resample_count, confidence, b, expected) in [
        (0, 0.95, a, "from 100 to 20000, got 0"),
        (2000, 95.0, a, "below 1, got 95"),
        (2000, f64::NAN, a, "got NaN"),
        (100, 0.999, a, "at least 2000 resamples, got 100"),
        (100, 0.95, &a[1..], "each of 24 images, got 23"),
    ] {
        let bootstrap = Bootstrap { resample_count, confidence, seed: 0 };
        let message = bootstrap.compare_boxes(&simulation, [a, b], 100).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let images = [PqAccumulator::default()];
    assert!(Bootstrap::default().compare_panoptic(&[], [&images, &[]]).is_err());
}

#[test]
fn panoptic_interval_matches_the_binomial_distribution() {
    let create_map = |class| SegmentMap {
        size: Size { width: 1, height: 1 },
        ids: vec![1],
        segments: vec![Segment { id: 1, class, is_crowd: false }],
    };
    let empty = SegmentMap { ids: vec![0], segments: Vec::new(), ..create_map(0) };
    let [correct, missed] = [create_map(0), empty]
        .map(|predicted| PqAccumulator::from_image("image", &create_map(0), &predicted).unwrap());
    let (a, mut b) = (vec![correct; 100], Vec::new());
    b.extend(a[..50].iter().cloned().chain(vec![missed; 50]));
    let categories = [Category::thing(1, "present"), Category::thing(2, "absent")];
    let comparison = Bootstrap::default().compare_panoptic(&categories, [&a, &b]).unwrap();
    // With `count` of 100 segments matched, PQ is `count / (count + (100 - count) / 2)`. The count is
    // binomial, with 40 and 60 as its 2.5% and 97.5% quantiles.
    let compute_difference = |count: f64| 2.0 * count / (count + 100.0) - 1.0;
    let Difference { difference, low, high, image_count, .. } = comparison.all.pq;
    assert!((difference.unwrap() - compute_difference(50.0)).abs() < 1e-12);
    for (actual, count) in [(low, 40.0), (high, 60.0)] {
        let expected = compute_difference(count - 1.01)..compute_difference(count + 1.01);
        assert!(expected.contains(&actual.unwrap()), "{actual:?} is not in {expected:?}");
    }
    assert_eq!((image_count, comparison.classes[1].image_count), (100, 0));
    assert_eq!(comparison.classes[0].quality, comparison.things);
    assert_eq!(comparison.stuff.pq, Difference::default());
}

/// Draws `trial_count` data sets of `image_count` images from a population. Returns, for each metric,
/// the fraction of their 95% intervals that contain the population's difference.
fn measure_coverage(
    trial_count: u64,
    image_count: usize,
    class_count: usize,
    resample_count: usize,
) -> Vec<f64> {
    let population = Simulation::generate(20_000, class_count, &mut Seed(0).create_rng());
    let [a, b] = (population.detections.each_ref())
        .map(|detections| list_metrics(&box_ap(&population, detections, 100).unwrap()));
    let run_trial = |trial| {
        let mut rng = Seed(0).fold_in(trial).create_rng();
        let indices = Vec::from_iter((0..image_count).map(|_| rng.random_range(0..population.len())));
        let bootstrap = Bootstrap { resample_count, seed: trial, ..Default::default() };
        list_differences(&population.select_images(&indices).compare_boxes(bootstrap))
    };
    let trials: Vec<_> = (0..trial_count).into_par_iter().map(run_trial).collect();
    let compute_coverage = |metric: usize| {
        let expected = b[metric].unwrap() - a[metric].unwrap();
        let intervals = trials.iter().filter_map(|trial| trial[metric].low.zip(trial[metric].high));
        let coverage = intervals.map(|(low, high)| f64::from((low..=high).contains(&expected)));
        crate::score::compute_mean(coverage).unwrap()
    };
    (0..a.len()).map(compute_coverage).collect()
}

#[test]
fn intervals_cover_the_true_difference() {
    let coverage = measure_coverage(1000, 100, 1, 100);
    let summary_coverage = coverage[..12].iter().sum::<f64>() / 12.0;
    for actual in [coverage[0], summary_coverage] {
        assert!((0.93..=0.97).contains(&actual), "{coverage:?}");
    }
}

#[test]
#[ignore = "takes a minute; prints the coverage table of docs/compare.md"]
fn coverage_by_image_count() {
    for image_count in [10, 20, 50, 100, 500] {
        let coverage = measure_coverage(2000, image_count, 3, 200);
        let percentages: Vec<_> = coverage.iter().map(|value| 100.0 * value).collect();
        println!("{image_count} images: {percentages:.1?}");
        assert!(image_count < 100 || (0.93..=0.97).contains(&coverage[0]));
    }
}

//! Computes the metrics of a model, or of a result file, on a split.

use super::parallel::map_images_across_ranks;
use super::scores::{OperatingPoint, Scores};
use super::thresholds::choose_detection_threshold;
use crate::process::console::Console;
use crate::process::{CancellationToken, ProcessGroup};
use crate::recipe::{COCO_DETECTION_CAP, compute_detection_cap};
use anyhow::{Context, Result, ensure};
use detr::{Prediction, Predictor};
use detr_core::{Detection, SegmentMap, apply_nms, format_truncated_list};
use detr_data::coco::{PanopticWriter, Results, write_results};
use detr_data::score::{ApScores, ErrorAnalysis, Found, PqAccumulator, PqScores, box_ap, mask_ap};
use detr_data::{Dataset, DatasetStats, Task, match_classes};
use rayon::prelude::*;
use std::path::Path;
use std::sync::LazyLock;

/// The names of the result files: for boxes, then for masks. Each pair has the detections that
/// `bbox` or `segm` evaluates, then those before NMS, which are written only if NMS is applied.
pub const RESULT_FILES: [[&str; 2]; 2] =
    [["detections.json", "detections-without-nms.json"], ["masks.json", "masks-without-nms.json"]];

/// The data and the options of an evaluation.
pub struct Evaluator<'a> {
    pub dataset: &'a dyn Dataset,
    /// The task whose annotations `dataset` has loaded.
    pub task: Task,
    /// The maximum number of detections per image and class (COCO's `maxDets`).
    pub max_detections: usize,
    /// Whether to also compute box AP for each decoder layer.
    pub per_layer: bool,
    /// If set, metrics are computed both with and without class-wise NMS at this IoU.
    pub nms_iou_threshold: Option<f32>,
    /// Where to write a model's detections, in COCO's result formats.
    pub output_directory: Option<&'a Path>,
    /// Whether a result file gets an error analysis. A model always gets one.
    pub analyses_errors: bool,
    pub process_group: &'a ProcessGroup,
    pub cancellation: &'a CancellationToken,
    pub console: Console,
}

impl<'a> Evaluator<'a> {
    /// Returns an evaluator of the final predictions, without NMS or files, that runs in this
    /// process alone and is never cancelled.
    pub fn new(
        dataset: &'a dyn Dataset,
        task: Task,
        max_detections: usize,
        console: Console,
    ) -> Self {
        static NEVER_CANCELLED: LazyLock<CancellationToken> = LazyLock::new(Default::default);
        Self {
            dataset,
            task,
            max_detections,
            per_layer: false,
            nms_iou_threshold: None,
            output_directory: None,
            analyses_errors: false,
            process_group: &ProcessGroup::SINGLE_PROCESS,
            cancellation: &NEVER_CANCELLED,
            console,
        }
    }
}

/// The metrics of an evaluation, and what they were computed from.
#[derive(Default)]
pub struct Evaluation {
    pub scores: Scores,
    /// The error analysis of `boxes`.
    pub error_analysis: Option<ErrorAnalysis>,
    /// Each image's detections that `scores.bbox` was computed from.
    pub boxes: Option<Vec<Vec<Found>>>,
    /// Each image's detections that `scores.segm` was computed from.
    pub masks: Option<Vec<Vec<Found>>>,
    /// Each image's segment matches that `scores.panoptic` was computed from.
    pub panoptic: Option<Vec<PqAccumulator>>,
}

/// The region of a detection on which IoU is computed (COCO's `iouType`).
#[derive(Clone, Copy)]
enum IouType {
    Box,
    Mask,
}

/// A model's output on a whole split.
struct SplitPredictions {
    /// Indexed by image, then by decoder layer. Without `per_layer`, it has only the last layer.
    detections: Vec<Vec<Vec<Detection>>>,
    /// For each class of the model, the index of the data set's class with the same name.
    class_map: Vec<Option<usize>>,
    /// One for each image. `None` unless the task is panoptic and the model has a mask head.
    panoptic: Option<Vec<PqAccumulator>>,
}

/// Returns the maximum number of detections per image and class: `requested`, or else a cap that
/// covers every image of `dataset`. Logs it if an image has more objects than it or COCO's cap.
pub fn choose_detection_cap(
    requested: Option<usize>,
    dataset: &dyn Dataset,
    console: Console,
) -> usize {
    let max_object_count = DatasetStats::compute(dataset).max_objects_per_image;
    let cap = requested.unwrap_or(compute_detection_cap(max_object_count));
    if max_object_count > cap.min(COCO_DETECTION_CAP) {
        console.log_message(format!(
            "an image has up to {max_object_count} objects, and evaluation counts {cap} detections per image and class; \
             `--most-detections` or `eval.most_detections` sets that cap, and COCO's is {COCO_DETECTION_CAP}"
        ));
    }
    cap
}

impl Evaluator<'_> {
    /// Returns, for each class of the model, the index of the data set's class with the same name,
    /// and a formatted list of the data set's classes that the model lacks. Fails if it lacks all.
    pub fn map_classes(&self, predictor: &Predictor) -> Result<(Vec<Option<usize>>, String)> {
        let data_classes = self.dataset.categories();
        let model_classes = &predictor.blueprint().categories;
        let model_indices = match_classes(data_classes, model_classes);
        let missing = data_classes.iter().zip(&model_indices).filter(|(_, index)| index.is_none());
        let missing_names = format_truncated_list(missing.map(|(class, _)| &class.name), 30);
        ensure!(
            model_indices.iter().any(Option::is_some),
            "the model has none of the data's classes ({missing_names}); its classes are {}",
            format_truncated_list(model_classes.iter().map(|class| &class.name), 10)
        );
        let class_map = (0..model_classes.len())
            .map(|class| model_indices.iter().position(|&index| index == Some(class)))
            .collect();
        Ok((class_map, missing_names))
    }

    /// Like [`Self::run_model`], but returns only the metrics and the error analysis of the boxes.
    pub fn evaluate_model(
        &self,
        predictor: &mut Predictor,
    ) -> Result<(Scores, Option<ErrorAnalysis>)> {
        let Evaluation { scores, error_analysis, .. } = self.run_model(predictor)?;
        Ok((scores, error_analysis))
    }

    /// Runs `predictor` once on each image, with its score threshold set to 0, and evaluates it.
    pub fn run_model(&self, predictor: &mut Predictor) -> Result<Evaluation> {
        predictor.threshold = 0.0;
        let predictions = self.predict_split(predictor)?;
        let mut evaluation = self.evaluate_boxes(&predictions)?;
        let scores = &mut evaluation.scores;
        if self.task != Task::Boxes && predictor.blueprint().model.masks.is_some() {
            let (last_layer, files) = (predictions.get_last_layer(), Some(RESULT_FILES[1]));
            let (masks, segm, segm_without_nms) =
                self.evaluate_layer(&predictions, last_layer, IouType::Mask, files)?;
            (scores.segm, scores.segm_without_nms) = (Some(segm), segm_without_nms);
            evaluation.masks = Some(masks);
        }
        scores.panoptic = predictions.panoptic.as_deref().map(|images| self.compute_pq(images));
        scores.panoptic_threshold =
            scores.panoptic.is_some().then_some(predictor.panoptic_threshold);
        Ok(Evaluation { panoptic: predictions.panoptic, ..evaluation })
    }

    /// Returns the box metrics of `detections`, which have the class indices of `predictor`. They are
    /// indexed by image, then by decoder layer. Without `per_layer`, only the last layer is evaluated.
    pub fn evaluate_detections(
        &self,
        predictor: &Predictor,
        detections: Vec<Vec<Vec<Detection>>>,
    ) -> Result<Scores> {
        let (class_map, _) = self.map_classes(predictor)?;
        let predictions = SplitPredictions { detections, class_map, panoptic: None };
        Ok(self.evaluate_boxes(&predictions)?.scores)
    }

    /// Evaluates a result file. Its boxes get an error analysis if `analyses_errors` is set.
    pub fn run_results(&self, results: Results) -> Result<Evaluation> {
        let dataset = self.dataset;
        if results.get_task() == Task::Panoptic {
            let match_segments = |index| {
                let name = &dataset.record(index).name;
                PqAccumulator::from_image(
                    name,
                    &dataset.load_segment_map(index)?,
                    &results.read_segment_map(dataset, index)?,
                )
            };
            let accumulators = (0..dataset.len()).into_par_iter().map(match_segments);
            let accumulators = accumulators.collect::<Result<Vec<_>, _>>()?;
            let scores =
                Scores { panoptic: Some(self.compute_pq(&accumulators)), ..Scores::default() };
            return Ok(Evaluation {
                scores,
                panoptic: Some(accumulators),
                ..Evaluation::default()
            });
        }
        let has_masks = results.get_task() == Task::Instances;
        if let Some(warning) = results.describe_unknown_categories(dataset) {
            self.console.log_message(warning);
        }
        let detections = results.into_detections(dataset)?;
        let has_boxes =
            !has_masks || detections.iter().flatten().any(|detection| detection.bbox.is_some());
        let scores = Scores {
            bbox: has_boxes.then(|| self.compute_ap(&detections, IouType::Box)).transpose()?,
            segm: has_masks.then(|| self.compute_ap(&detections, IouType::Mask)).transpose()?,
            ..Scores::default()
        };
        let error_analysis = (self.analyses_errors && has_boxes)
            .then(|| ErrorAnalysis::compute(dataset, &detections));
        let scores = self.add_settings(scores, error_analysis.as_ref());
        let drop_mask = |detection: &Found| Found { mask: None, ..*detection };
        let (boxes, masks) = if has_masks {
            let boxes = detections.iter().map(|image| image.iter().map(drop_mask).collect());
            (has_boxes.then(|| boxes.collect()), Some(detections))
        } else {
            (Some(detections), None)
        };
        Ok(Evaluation { scores, error_analysis, boxes, masks, panoptic: None })
    }

    /// Returns the metrics of the boxes of `evaluation` whose score is at least `threshold`, or `None`
    /// if it has no error analysis.
    pub fn compute_operating_point(
        &self,
        evaluation: &Evaluation,
        threshold: f32,
    ) -> Result<Option<OperatingPoint>> {
        let (Some(analysis), Some(boxes)) = (&evaluation.error_analysis, &evaluation.boxes) else {
            return Ok(None);
        };
        let is_accepted = |score: f64| score as f32 >= threshold;
        let point = analysis.curve.iter().rfind(|point| is_accepted(point.threshold));
        let [precision, recall, f1] =
            point.map_or([0.0; 3], |point| [point.precision, point.recall, point.f1]);
        let filter_image = |detections: &Vec<Found>| {
            detections.iter().filter(|detection| is_accepted(detection.score)).cloned().collect()
        };
        let accepted: Vec<_> = boxes.iter().map(filter_image).collect();
        let errors = self.compute_ap(&accepted, IouType::Box)?.errors;
        Ok(Some(OperatingPoint { threshold, precision, recall, f1, errors }))
    }

    /// Evaluates the boxes of the last decoder layer and, with `per_layer`, of every layer.
    fn evaluate_boxes(&self, predictions: &SplitPredictions) -> Result<Evaluation> {
        let evaluate = |layer, file_names| -> Result<_> {
            let (boxes, bbox, bbox_without_nms) =
                self.evaluate_layer(predictions, layer, IouType::Box, file_names)?;
            Ok((boxes, Scores { bbox: Some(bbox), bbox_without_nms, ..Scores::default() }))
        };
        let last_layer = predictions.get_last_layer();
        let (boxes, mut scores) = evaluate(last_layer, Some(RESULT_FILES[0]))?;
        if self.per_layer {
            let layers = (0..last_layer).map(|layer| Ok(evaluate(layer, None)?.1));
            let layers = layers.chain([Ok(scores.clone())]);
            scores.layers = layers
                .map(|layer| layer.map(Scores::without_class_metrics))
                .collect::<Result<_>>()?;
        }
        let error_analysis = Some(ErrorAnalysis::compute(self.dataset, &boxes));
        let scores = self.add_settings(scores, error_analysis.as_ref());
        Ok(Evaluation { scores, error_analysis, boxes: Some(boxes), ..Evaluation::default() })
    }

    /// Runs `predictor` on every image. Segment maps are too large to keep, so each is written and
    /// matched with its target at once.
    fn predict_split(&self, predictor: &Predictor) -> Result<SplitPredictions> {
        let (dataset, (class_map, _)) = (self.dataset, self.map_classes(predictor)?);
        let is_panoptic =
            self.task == Task::Panoptic && predictor.blueprint().model.masks.is_some();
        let writer = self
            .output_directory
            .filter(|_| is_panoptic)
            .map(|directory| PanopticWriter::new(&directory.join("panoptic.json")))
            .transpose()?;
        let predict_image = |index| {
            let record = dataset.record(index);
            let prediction = predictor
                .predict(&dataset.load_image(index)?)
                .with_context(|| record.name.clone())?;
            let Prediction { detections, intermediate_layers: mut layers, segments } = prediction;
            let mut accumulator = PqAccumulator::default();
            if let Some(segments) = segments.filter(|_| is_panoptic) {
                let segments = remap_segment_classes(segments, &class_map);
                if let Some(writer) = &writer {
                    writer.write_map(index, &record, &segments, dataset.categories())?;
                }
                accumulator = PqAccumulator::from_image(
                    &record.name,
                    &dataset.load_segment_map(index)?,
                    &segments,
                )?;
            }
            layers.retain(|_| self.per_layer);
            layers.push(detections);
            Ok((layers, accumulator))
        };
        let outputs = map_images_across_ranks(
            dataset.len(),
            predictor,
            self.process_group,
            self.cancellation,
            self.console,
            predict_image,
        )?;
        writer.map(PanopticWriter::finish).transpose()?;
        let (detections, accumulators): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
        Ok(SplitPredictions {
            detections,
            class_map,
            panoptic: is_panoptic.then_some(accumulators),
        })
    }

    /// Returns each image's detections from decoder layer `layer`, their AP and, if NMS is applied,
    /// the AP without it. `file_names` is a pair from [`RESULT_FILES`], under which they are saved.
    fn evaluate_layer(
        &self,
        predictions: &SplitPredictions,
        layer: usize,
        iou_type: IouType,
        file_names: Option<[&str; 2]>,
    ) -> Result<(Vec<Vec<Found>>, ApScores, Option<ApScores>)> {
        let evaluate = |nms_iou_threshold, file_name: Option<&str>| -> Result<_> {
            let detections = predictions.collect_detections(layer, nms_iou_threshold, iou_type);
            if let Some((directory, file_name)) = self.output_directory.zip(file_name) {
                write_results(&directory.join(file_name), self.dataset, &detections)?;
            }
            let ap = self.compute_ap(&detections, iou_type)?;
            Ok((detections, ap))
        };
        let (file_name, file_name_without_nms) = file_names.map(Into::into).unzip();
        let ap_without_nms = self
            .nms_iou_threshold
            .map(|_| evaluate(None, file_name_without_nms).map(|(_, ap)| ap))
            .transpose()?;
        let (detections, ap) = evaluate(self.nms_iou_threshold, file_name)?;
        Ok((detections, ap, ap_without_nms))
    }

    fn compute_ap(&self, detections: &[Vec<Found>], iou_type: IouType) -> Result<ApScores> {
        Ok(match iou_type {
            IouType::Box => box_ap(self.dataset, detections, self.max_detections)?,
            IouType::Mask => mask_ap(self.dataset, detections, self.max_detections)?,
        })
    }

    fn compute_pq(&self, accumulators: &[PqAccumulator]) -> PqScores {
        let mut total = PqAccumulator::default();
        accumulators.iter().for_each(|accumulator| total.merge(accumulator));
        total.compute_scores(self.dataset.categories())
    }

    /// Adds to `scores` the options that they depend on, and the score threshold with the best F1.
    fn add_settings(&self, scores: Scores, error_analysis: Option<&ErrorAnalysis>) -> Scores {
        let threshold = error_analysis.and_then(choose_detection_threshold);
        let max_detections = Some(self.max_detections).filter(|&cap| cap != COCO_DETECTION_CAP);
        Scores { threshold, max_detections, nms: self.nms_iou_threshold, ..scores }
    }
}

impl SplitPredictions {
    /// Returns the index of the last decoder layer in `detections`.
    fn get_last_layer(&self) -> usize {
        self.detections.first().map_or(0, |layers| layers.len().saturating_sub(1))
    }

    /// Returns each image's detections from decoder layer `layer`, with the data set's class
    /// indices. Omits those whose class the data set lacks and, for masks, those without a mask.
    fn collect_detections(
        &self,
        layer: usize,
        nms_iou_threshold: Option<f32>,
        iou_type: IouType,
    ) -> Vec<Vec<Found>> {
        let convert_detection = |Detection { class, score, bbox, mask, .. }| {
            let (bbox, mask) = match iou_type {
                IouType::Box => (Some(bbox.to_xywh().map(f64::from)), None),
                IouType::Mask => (None, Some(mask?)),
            };
            Some(Found { class: self.class_map[class]?, score: score.into(), bbox, mask })
        };
        let collect_image = |layers: &Vec<Vec<Detection>>| {
            let mut detections = layers.get(layer).cloned().unwrap_or_default();
            if let Some(iou_threshold) = nms_iou_threshold {
                detections = apply_nms(detections, iou_threshold);
            }
            detections.into_iter().filter_map(convert_detection).collect()
        };
        self.detections.par_iter().map(collect_image).collect()
    }
}

/// Replaces each segment's class with its entry in `class_map`. A segment without one becomes void.
fn remap_segment_classes(mut map: SegmentMap, class_map: &[Option<usize>]) -> SegmentMap {
    for unmapped in map.segments.extract_if(.., |segment| {
        class_map[segment.class].map(|class| segment.class = class).is_none()
    }) {
        map.ids.iter_mut().filter(|id| **id == unmapped.id).for_each(|id| *id = 0);
    }
    map
}

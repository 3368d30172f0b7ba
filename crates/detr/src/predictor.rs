use crate::blueprint::Blueprint;
use crate::error::{Error, Result};
use crate::finite::compute_finite_flags;
use crate::model::{Detr, Encoding, Output};
use crate::parts::Parts;
use crate::postprocess::decode_detections;
use crate::tiles;
use crate::weights::Weights;
use crate::zero_ablation::ZeroAblation;
use candle_core::{Device, Tensor};
use detr_backbone::Backbone;
use detr_core::{Corners, Detection, SegmentMap, Size};
use detr_data::image::imageops;
use detr_data::{Resize, RgbImage, Task, get_image_size};
use detr_nn::{AblationSite, FeatureMap, Pass, PredictionSet, Query, runtime};
use detr_panoptic::{Frame, PANOPTIC_THRESHOLD, compute_instance_masks, merge};
use std::mem::take;
use std::slice;

/// The maximum side, in pixels, of the input with which a model's ablation sites are listed.
const MAX_BLANK_IMAGE_SIDE: usize = 128;

/// A trained model with its preprocessing and post-processing. Share one among threads to process
/// several images at once.
///
/// Each image runs as a batch of one, because padding would change its result.
pub struct Predictor {
    /// Detections below this score are dropped. The default is the model's threshold, or 0.5.
    pub threshold: f32,
    /// Only queries above this score get a panoptic segment. The default is the model's, or 0.85.
    pub panoptic_threshold: f32,
    /// The maximum number of detections under sigmoid scoring. The default is `model.top`.
    pub top_k: usize,
    /// Detections below this score get no mask. The default is 0.05.
    pub mask_threshold: f32,
    /// The size to which images are resized. The default is that of training.
    pub resize: Resize,
    /// The side of the tiles of tiled inference, or 0 for none. The default is `model.tile`.
    pub tile_size: usize,
    zero_ablation: ZeroAblation,
    model: Detr,
    blueprint: Blueprint,
    device: Device,
}

/// The prediction for one image, in pixels of the original image.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The detections, by descending score.
    pub detections: Vec<Detection>,
    /// The detections of each intermediate decoder layer, without masks.
    pub intermediate_layers: Vec<Vec<Detection>>,
    /// The panoptic segmentation, if the model was trained for one.
    pub segments: Option<SegmentMap>,
}

impl Prediction {
    /// Iterates over the detections of each decoder layer, from the first to the last.
    fn iter_layers_mut(&mut self) -> impl Iterator<Item = &mut Vec<Detection>> {
        self.intermediate_layers.iter_mut().chain([&mut self.detections])
    }
}

impl Predictor {
    /// Loads a model onto the CPU from a Hub id, a run directory, a model directory or a weight file.
    pub fn load(source: &str) -> Result<Self> {
        Self::new(Weights::load(source)?, &Parts::default(), &Device::Cpu)
    }

    /// Builds the model of `weights` from `parts`, on `device`.
    pub fn new(weights: Weights, parts: &Parts, device: &Device) -> Result<Self> {
        let blueprint = weights.blueprint.clone();
        let model = runtime::run_on_thread_pool(|| weights.into_model(parts, device))?;
        Ok(Self {
            threshold: blueprint.thresholds.detection.unwrap_or(0.5),
            panoptic_threshold: blueprint.thresholds.panoptic.unwrap_or(PANOPTIC_THRESHOLD),
            top_k: blueprint.model.top_k,
            mask_threshold: 0.05,
            resize: blueprint.resize,
            tile_size: blueprint.model.tile_size,
            zero_ablation: ZeroAblation::default(),
            model,
            blueprint,
            device: device.clone(),
        })
    }

    /// Replaces the backbone with the result of `wrap`, such as a cache of its feature maps.
    pub fn map_backbone(
        mut self,
        wrap: impl FnOnce(Box<dyn Backbone>) -> Box<dyn Backbone>,
    ) -> Self {
        self.model.backbone = wrap(self.model.backbone);
        self
    }

    /// The model's description, with its classes.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Returns the name of the class of `detection`.
    pub fn label(&self, detection: &Detection) -> &str {
        &self.blueprint.categories[detection.class].name
    }

    /// Lists every branch and attention head that zero ablation can select, in order of execution.
    /// They are recorded in a forward pass on a small blank image, so those of plug-ins are included.
    pub fn list_ablation_sites(&self) -> Result<Vec<AblationSite>> {
        let side = self.resize.check()?.short_side.min(MAX_BLANK_IMAGE_SIDE);
        let pixels = vec![0; 3 * side * side];
        runtime::run_on_thread_pool(|| {
            let input =
                FeatureMap::from_pictures(&[(&pixels[..], Size::new(side, side))], &self.device)?;
            let mut pass = Pass::inference().with_site_recording();
            self.model.forward(&input, &mut pass)?;
            Ok(pass.get_visited_sites().into())
        })
    }

    /// Sets the activations at `sites` to zero in all later predictions, in place of any that were
    /// set before. See [`ZeroAblation::parse`] for their names. The weights are unchanged.
    ///
    /// ```no_run
    /// let mut predictor = detr::Predictor::load("facebook/detr-resnet-50")?;
    /// predictor.set_zero_ablation(&["encoder.5.ffn", "decoder.*.self_attention.head.0"])?;
    /// # Ok::<(), detr::Error>(())
    /// ```
    #[doc(alias = "zero_ablate")]
    pub fn set_zero_ablation(&mut self, sites: &[&str]) -> Result<()> {
        let valid_sites = if sites.is_empty() { Vec::new() } else { self.list_ablation_sites()? };
        self.zero_ablation = ZeroAblation::parse(sites, &valid_sites)?;
        Ok(())
    }

    /// Returns the ablation that [`Predictor::set_zero_ablation`] has set.
    pub fn get_zero_ablation(&self) -> &ZeroAblation {
        &self.zero_ablation
    }

    /// Detects the objects in `image`, with their masks and segments if the model has a mask head.
    pub fn predict(&self, image: &RgbImage) -> Result<Prediction> {
        Ok(self.sweep_zero_ablations(image, slice::from_ref(&self.zero_ablation))?.remove(0))
    }

    /// Returns the result of [`Predictor::predict`] under each of `ablations`, which replace the
    /// predictor's own. The backbone runs once, and the encoder once for all that have no site in it.
    pub fn sweep_zero_ablations(
        &self,
        image: &RgbImage,
        ablations: &[ZeroAblation],
    ) -> Result<Vec<Prediction>> {
        let tiles = self.list_tiles(image)?;
        let mut predictions = self.sweep_untiled(image, ablations)?;
        self.merge_tiles(image, &tiles, ablations, &mut predictions)?;
        Ok(predictions)
    }

    /// Like [`Predictor::predict`], and also returns the model's output on the full `image`.
    pub(crate) fn predict_with_output(&self, image: &RgbImage) -> Result<(Prediction, Output)> {
        let (tiles, ablation) = (self.list_tiles(image)?, &self.zero_ablation);
        let (mut prediction, output) = self.predict_untiled(image, &mut ablation.create_pass())?;
        self.merge_tiles(
            image,
            &tiles,
            slice::from_ref(ablation),
            slice::from_mut(&mut prediction),
        )?;
        Ok((prediction, output))
    }

    fn list_tiles(&self, image: &RgbImage) -> Result<Vec<Corners>> {
        let size = get_image_size(image);
        tiles::check_tile_size(self.tile_size, self.model.mask_head.is_some())?;
        tiles::check_tile_count(size, self.tile_size)?;
        Ok(tiles::list_tiles(size, self.tile_size))
    }

    /// Merges the detections in `tiles` into `predictions`, those on the full `image` under each of
    /// `ablations`.
    fn merge_tiles(
        &self,
        image: &RgbImage,
        tiles: &[Corners],
        ablations: &[ZeroAblation],
        predictions: &mut [Prediction],
    ) -> Result<()> {
        if tiles.is_empty() {
            return Ok(());
        }
        let size = get_image_size(image);
        let predict_tile = |&tile: &Corners| {
            let [x, y, width, height] = tile.to_xywh().map(|value| value as u32);
            let crop = imageops::crop_imm(image, x, y, width, height).to_image();
            let mut predictions = self.sweep_untiled(&crop, ablations)?;
            let layers = predictions.iter_mut().flat_map(Prediction::iter_layers_mut);
            Ok(layers.map(|layer| tiles::to_image_coordinates(take(layer), tile, size)).collect())
        };
        let mut tiles = tiles.iter().map(predict_tile).collect::<Result<Vec<Vec<_>>>>()?;
        let layers = predictions.iter_mut().flat_map(Prediction::iter_layers_mut);
        for (index, detections) in layers.enumerate() {
            let views = tiles.iter_mut().map(|layers| take(&mut layers[index]));
            *detections = tiles::merge_views(views.chain([take(detections)]).collect());
        }
        Ok(())
    }

    /// Segments `image` at each of `thresholds` from one forward pass, and returns the result of
    /// `measure` on each map. Thresholds that select the same queries share one map.
    pub fn sweep_panoptic_thresholds<T: Clone + Send>(
        &self,
        image: &RgbImage,
        thresholds: &[f32],
        mut measure: impl FnMut(SegmentMap) -> Result<T> + Send,
    ) -> Result<Vec<T>> {
        runtime::run_on_thread_pool(|| {
            let (output, frame) = self.run_model(image, &mut self.zero_ablation.create_pass())?;
            let detections = self.decode_set(output.get_final_predictions(), frame)?;
            let count_queries = |&threshold: &f32| count_above(&detections, threshold);
            let counts: Vec<_> = thresholds.iter().map(count_queries).collect();
            let max_count = counts.iter().copied().max().unwrap_or(0);
            let logits = self.compute_mask_logits(&output, &detections[..max_count])?;
            let mut results = Vec::new();
            for equal_counts in counts.chunk_by(|a, b| a == b) {
                let map = self.merge_segments(&logits, &detections[..equal_counts[0]], frame)?;
                results.extend(std::iter::repeat_n(measure(map)?, equal_counts.len()));
            }
            Ok(results)
        })
    }

    /// Predicts on the full `image`, and also returns the model's output.
    pub(crate) fn predict_untiled(
        &self,
        image: &RgbImage,
        pass: &mut Pass,
    ) -> Result<(Prediction, Output)> {
        runtime::run_on_thread_pool(|| {
            let (output, frame) = self.run_model(image, pass)?;
            Ok((self.decode_output(&output, frame)?, output))
        })
    }

    /// Predicts on the full `image` under each of `ablations`.
    fn sweep_untiled(
        &self,
        image: &RgbImage,
        ablations: &[ZeroAblation],
    ) -> Result<Vec<Prediction>> {
        runtime::run_on_thread_pool(|| {
            let (input, frame) = self.preprocess_image(image)?;
            let features = self.model.extract_features(&input, &mut Pass::inference())?;
            let mut intact_encoding = None;
            let predict_ablated = |ablation: &ZeroAblation| {
                let pass = &mut ablation.create_pass();
                let encoding = match &mut intact_encoding {
                    _ if ablation.changes_encoder() => {
                        self.model.run_encoder(features.clone(), pass)?
                    }
                    Some(encoding) => Encoding::clone(encoding),
                    None => intact_encoding
                        .insert(self.model.run_encoder(features.clone(), pass)?)
                        .clone(),
                };
                self.decode_output(&self.model.run_decoder(encoding, pass)?, frame)
            };
            ablations.iter().map(predict_ablated).collect()
        })
    }

    fn run_model(&self, image: &RgbImage, pass: &mut Pass) -> Result<(Output, Frame)> {
        let (input, frame) = self.preprocess_image(image)?;
        Ok((self.model.forward(&input, pass)?, frame))
    }

    /// Returns the resized `image` as a batch of one, and its sizes before and after.
    fn preprocess_image(&self, image: &RgbImage) -> Result<(FeatureMap, Frame)> {
        let original = get_image_size(image);
        if original.area() == 0 {
            return Err(Error::Invalid(format!("the image has no pixels: its size is {original}")));
        }
        let format = self.blueprint.model.input;
        let frame =
            Frame::unpadded(format.compute_input_size(self.resize.check()?, original), original);
        let resized = format.resize_image(image, frame.valid)?;
        Ok((FeatureMap::from_pictures(&[(&resized, frame.valid)], &self.device)?, frame))
    }

    fn decode_output(&self, output: &Output, frame: Frame) -> Result<Prediction> {
        let layers = output.sets.iter().map(|set| self.decode_set(set, frame));
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        let mut detections = layers.pop().unwrap_or_default();
        let segments = if self.model.mask_head.is_some() {
            self.add_masks(output, &mut detections, frame)?
        } else {
            None
        };
        let mut prediction = Prediction { detections, intermediate_layers: layers, segments };
        for layer in prediction.iter_layers_mut() {
            layer.retain(|detection| detection.score >= self.threshold);
        }
        Ok(prediction)
    }

    fn decode_set(&self, set: &PredictionSet, frame: Frame) -> Result<Vec<Detection>> {
        let detections = decode_detections(set, frame.original, self.top_k)?;
        let class_count = self.blueprint.categories.len();
        if let Some(Detection { class, .. }) =
            detections.iter().find(|detection| detection.class >= class_count)
        {
            return Err(Error::Invalid(format!(
                "the decoder predicts the class index {class}, which is out of range for {class_count} classes"
            )));
        }
        Ok(detections)
    }

    /// Sets the masks of `detections`, which are sorted by descending score, and returns the
    /// panoptic segmentation if the model has that task.
    fn add_masks(
        &self,
        output: &Output,
        detections: &mut [Detection],
        frame: Frame,
    ) -> Result<Option<SegmentMap>> {
        let is_panoptic = self.blueprint.task == Task::Panoptic;
        let mask_count = detections.partition_point(|detection| {
            detection.score >= self.threshold.max(self.mask_threshold)
        });
        let segment_count =
            if is_panoptic { count_above(detections, self.panoptic_threshold) } else { 0 };
        let logits =
            self.compute_mask_logits(output, &detections[..mask_count.max(segment_count)])?;
        for (detection, mask) in detections
            .iter_mut()
            .zip(compute_instance_masks(&logits.narrow(0, 0, mask_count)?, frame)?)
        {
            detection.mask = Some(mask);
        }
        is_panoptic
            .then(|| self.merge_segments(&logits, &detections[..segment_count], frame))
            .transpose()
    }

    /// Returns the mask logits of `detections`: `[detections, height, width]`.
    fn compute_mask_logits(&self, output: &Output, detections: &[Detection]) -> Result<Tensor> {
        let to_query = |detection: &Detection| Query { image: 0, index: detection.query };
        let logits =
            self.model.predict_masks(output, &Vec::from_iter(detections.iter().map(to_query)))?;
        if !detections.is_empty() && compute_finite_flags(&[&logits])? != [true] {
            return Err(Error::NonFinite("the mask head's output is".into()));
        }
        Ok(logits)
    }

    /// Merges the masks of `detections`, the leading rows of `logits`, into a panoptic segmentation.
    fn merge_segments(
        &self,
        logits: &Tensor,
        detections: &[Detection],
        frame: Frame,
    ) -> Result<SegmentMap> {
        let classes: Vec<_> = detections.iter().map(|detection| detection.class).collect();
        let logits = logits.narrow(0, 0, classes.len())?;
        Ok(merge(&logits, &classes, &self.blueprint.categories, frame)?)
    }
}

/// The number of `detections`, sorted by descending score, that exceed `threshold`.
fn count_above(detections: &[Detection], threshold: f32) -> usize {
    detections.partition_point(|detection| detection.score > threshold)
}

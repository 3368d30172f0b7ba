use crate::prefixes::{BACKBONE, DECODER, ENCODER, MASK_HEAD, NECK, POSITION};
use candle_core::{Result, Tensor, bail};
use detr_backbone::{Backbone, Neck};
use detr_core::Size;
use detr_nn::{FeatureMap, Level, Pass, PredictionSet, Query};
use detr_panoptic::{MaskHead, MaskInputs};
use detr_transformer::{Decoder, Encoder, PositionEncoding, Tokens};

/// The detection transformer.
pub struct Detr {
    /// Computes feature maps from the images.
    pub backbone: Box<dyn Backbone>,
    /// Projects one or more of them to the transformer's width.
    pub neck: Box<dyn Neck>,
    /// The spatial position encoding.
    pub position: Box<dyn PositionEncoding>,
    /// Computes the memory from the image tokens.
    pub encoder: Box<dyn Encoder>,
    /// Computes class logits and boxes from the object queries and the memory.
    pub decoder: Box<dyn Decoder>,
    /// Computes the masks of selected queries, in [`Detr::predict_masks`].
    pub mask_head: Option<Box<dyn MaskHead>>,
}

/// The output of a forward pass.
pub struct Output {
    /// The backbone's feature maps, which may be bf16 on a GPU. Every other tensor here is f32.
    pub feature_maps: Vec<FeatureMap>,
    /// The last level of the encoder's input, `[batch, height, width, channels]`.
    pub projected: FeatureMap,
    /// The last level of the encoder's output, of the same shape.
    pub memory: FeatureMap,
    /// All levels of the encoder's output, in the shape of [`Tokens::values`].
    pub memory_tokens: Tensor,
    /// The size of each level of the memory.
    pub level_sizes: Vec<Size>,
    /// The decoder's sets of predictions, at least one. The last holds the final predictions.
    pub sets: Vec<PredictionSet>,
}

/// The result of all that precedes the decoder.
#[derive(Clone)]
pub(crate) struct Encoding {
    feature_maps: Vec<FeatureMap>,
    projected: FeatureMap,
    memory: Tokens,
}

impl Detr {
    /// Runs the model on `images`, `[batch, height, width, 3]` from [`FeatureMap::from_pictures`].
    pub fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Output> {
        let features = self.extract_features(images, pass)?;
        self.forward_from_features(features, pass)
    }

    /// Runs the backbone, and returns its feature maps.
    pub fn extract_features(
        &self,
        images: &FeatureMap,
        pass: &mut Pass,
    ) -> Result<Vec<FeatureMap>> {
        let images = images.renormalise(self.backbone.get_input_normalisation())?;
        pass.profile(BACKBONE, |pass| self.backbone.forward(&images, pass))
    }

    /// Runs all that follows the backbone on its `features`.
    pub fn forward_from_features(
        &self,
        features: Vec<FeatureMap>,
        pass: &mut Pass,
    ) -> Result<Output> {
        let encoding = self.run_encoder(features, pass)?;
        self.run_decoder(encoding, pass)
    }

    /// Runs the neck, the position encoding and the encoder on the backbone's `features`.
    pub(crate) fn run_encoder(
        &self,
        features: Vec<FeatureMap>,
        pass: &mut Pass,
    ) -> Result<Encoding> {
        let maps = pass.profile(NECK, |pass| self.neck.forward_mixed_precision(&features, pass))?;
        let tokens = pass.profile(POSITION, |_| Tokens::new(&maps, &*self.position))?;
        let memory = pass.profile(ENCODER, |pass| self.encoder.forward_tokens(&tokens, pass))?;
        Ok(Encoding { feature_maps: features, projected: maps[maps.len() - 1].clone(), memory })
    }

    pub(crate) fn run_decoder(&self, encoding: Encoding, pass: &mut Pass) -> Result<Output> {
        let Encoding { feature_maps, projected, memory } = encoding;
        let sets = pass.profile(DECODER, |pass| self.decoder.forward_tokens(&memory, pass))?;
        if sets.is_empty() {
            bail!("`model.decoder` returned no predictions");
        }
        Ok(Output {
            feature_maps,
            projected,
            memory: memory.get_level(memory.levels.len().saturating_sub(1))?,
            level_sizes: memory.levels.iter().map(|level| level.full).collect(),
            memory_tokens: memory.values,
            sets,
        })
    }

    /// Returns the mask logits of `queries` of the final predictions: `[queries, height, width]`.
    pub fn predict_masks(&self, output: &Output, queries: &[Query]) -> Result<Tensor> {
        let memory = &output.memory;
        let Some(head) = &self.mask_head else { bail!("the model has no mask head") };
        if queries.is_empty() {
            return Tensor::zeros((0, 1, 1), memory.values.dtype(), memory.values.device());
        }
        let level_count = list_mask_levels(&*self.backbone, &*self.neck).len();
        let levels =
            output.feature_maps.iter().take(level_count).map(FeatureMap::to_full_precision);
        let levels = levels.collect::<Result<Vec<_>>>()?;
        head.forward(MaskInputs { levels: &levels, ..output.get_mask_inputs() }, queries)
    }

    /// Counts each part's multiply-adds on `images`, under the prefix of its parameters. The mask
    /// head's count is for one query. Only [`detr_nn::ops`] are counted: see
    /// [`ModelConfig::list_partially_counted_parts`](crate::ModelConfig::list_partially_counted_parts).
    pub fn count_multiply_adds(&self, images: &FeatureMap) -> Result<Vec<(&'static str, u64)>> {
        let pass = &mut Pass::inference();
        let output = self.forward(images, pass)?;
        if self.mask_head.is_some() {
            pass.profile(MASK_HEAD, |_| {
                self.predict_masks(&output, &[Query { image: 0, index: 0 }])
            })?;
        }
        // A part may profile its own modules too.
        let prefixes = [BACKBONE, NECK, POSITION, ENCODER, DECODER, MASK_HEAD];
        let counts = pass.get_multiply_adds().iter().copied();
        Ok(counts.filter(|(name, _)| prefixes.contains(name)).collect())
    }
}

/// Lists the backbone's levels that a mask head reads: those no coarser than the neck's last output.
pub(crate) fn list_mask_levels(backbone: &dyn Backbone, neck: &dyn Neck) -> Vec<Level> {
    let max_stride = neck.list_strides().pop().unwrap_or(0);
    backbone.levels().into_iter().take_while(|level| level.stride <= max_stride).collect()
}

impl Output {
    /// Returns the inputs of a mask head.
    pub fn get_mask_inputs(&self) -> MaskInputs<'_> {
        let Self { feature_maps: levels, projected, memory, .. } = self;
        MaskInputs { levels, projected, memory, predictions: self.get_final_predictions() }
    }

    /// Returns the last set of predictions: that of the last decoder layer.
    pub fn get_final_predictions(&self) -> &PredictionSet {
        &self.sets[self.sets.len() - 1]
    }
}

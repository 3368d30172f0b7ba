use candle_core::{D, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use detr_core::Scoring;
use detr_nn::ops::{self, Epilogue};
use detr_nn::{Linear, PredictionSet, init};

/// The initial probability of each class under sigmoid scoring (Lin et al. 2017), which keeps the
/// background from dominating the loss.
const PRIOR_PROBABILITY: f64 = 0.01;

/// The prediction heads that all decoder layers share: a linear class head and a three-layer box MLP.
pub struct Heads {
    class_head: Linear,
    box_head: [Linear; 3],
    scoring: Scoring,
}

impl Heads {
    /// Creates heads for `class_count` classes. Softmax scoring adds a last logit for no-object.
    pub fn new(width: usize, class_count: usize, scoring: Scoring, vb: VarBuilder) -> Result<Self> {
        Self::with_box_init(init::by_fan_in(width), width, class_count, scoring, vb)
    }

    /// Like [`Heads::new`], for queries with reference points or anchors. The last layer of the box
    /// head is initialised to zero, so each box starts at its reference.
    pub fn with_references(
        width: usize,
        class_count: usize,
        scoring: Scoring,
        vb: VarBuilder,
    ) -> Result<Self> {
        Self::with_box_init(init::ZEROS, width, class_count, scoring, vb)
    }

    fn with_box_init(
        last_layer_init: Init,
        width: usize,
        class_count: usize,
        scoring: Scoring,
        vb: VarBuilder,
    ) -> Result<Self> {
        let default_init = init::by_fan_in(width);
        let prior_logit = (PRIOR_PROBABILITY / (1.0 - PRIOR_PROBABILITY)).ln();
        let (logit_count, bias) = match scoring {
            Scoring::Softmax => (class_count + 1, default_init),
            Scoring::Sigmoid => (class_count, Init::Const(prior_logit)),
        };
        let build_box_layer = |index: usize, outputs, init| {
            Linear::with_init(width, outputs, init, init, vb.pp("box_head").pp(index))
        };
        Ok(Self {
            class_head: Linear::with_init(
                width,
                logit_count,
                default_init,
                bias,
                vb.pp("class_head"),
            )?,
            box_head: [
                build_box_layer(0, width, default_init)?,
                build_box_layer(1, width, default_init)?,
                build_box_layer(2, 4, last_layer_init)?,
            ],
            scoring,
        })
    }

    /// Predicts class logits and a box from each of `embeddings`, `[batch, queries, width]`.
    /// `reference_logits`, `[batch or 1, queries, 4]`, is added to the boxes before their sigmoid.
    pub fn predict(
        &self,
        embeddings: Tensor,
        reference_logits: Option<&Tensor>,
    ) -> Result<PredictionSet> {
        let embeddings = ops::to_full_precision(&embeddings)?;
        let logits = self.class_head.forward(&embeddings)?;
        let boxes = self.predict_boxes(&embeddings, reference_logits)?;
        Ok(PredictionSet::new(logits, boxes, embeddings, self.scoring))
    }

    /// Like [`Heads::predict`], but the boxes are offsets from `references`, in `encoding`.
    pub(crate) fn predict_from(
        &self,
        embeddings: Tensor,
        references: &Tensor,
        encoding: BoxEncoding,
    ) -> Result<PredictionSet> {
        let embeddings = ops::to_full_precision(&embeddings)?;
        let boxes = encoding.apply_offsets(references, &self.predict_box_offsets(&embeddings)?)?;
        Ok(PredictionSet::new(self.predict_logits(&embeddings)?, boxes, embeddings, self.scoring))
    }

    /// Like [`Heads::predict`], but returns only the boxes, `[batch, queries, 4]`.
    pub fn predict_boxes(
        &self,
        embeddings: &Tensor,
        reference_logits: Option<&Tensor>,
    ) -> Result<Tensor> {
        let offsets = self.predict_box_offsets(embeddings)?;
        match reference_logits {
            Some(reference_logits) => ops::sigmoid(&ops::add(&offsets, reference_logits)?),
            None => ops::sigmoid(&offsets),
        }
    }

    pub(crate) fn predict_logits(&self, embeddings: &Tensor) -> Result<Tensor> {
        self.class_head.forward(&ops::to_full_precision(embeddings)?)
    }

    /// Returns the output of the box MLP, `[batch, queries, 4]`.
    pub(crate) fn predict_box_offsets(&self, embeddings: &Tensor) -> Result<Tensor> {
        let [first, second, last] = &self.box_head;
        let hidden = first.forward_fused(&ops::to_full_precision(embeddings)?, Epilogue::RELU)?;
        last.forward(&second.forward_fused(&hidden, Epilogue::RELU)?)
    }
}

/// How the box head's output changes a reference.
#[derive(Clone, Copy)]
pub(crate) enum BoxEncoding {
    /// It is added to the logit of each coordinate.
    Logit,
    /// It shifts the centre in units of the reference's size, and is the logarithm of the size's factor.
    Relative,
}

impl BoxEncoding {
    /// Applies `offsets`, `[batch, queries, 4]`, to `references`, `[batch or 1, queries, 2 or 4]`.
    /// A point counts as a box of half the image's size, and needs [`BoxEncoding::Logit`].
    pub fn apply_offsets(self, references: &Tensor, offsets: &Tensor) -> Result<Tensor> {
        match self {
            Self::Logit => {
                let logits = inverse_sigmoid(references, 1e-5)?;
                let logits = logits.pad_with_zeros(D::Minus1, 0, 4 - references.dim(D::Minus1)?)?;
                ops::sigmoid(&ops::add(offsets, &logits)?)
            }
            Self::Relative => {
                let (references, offsets) = (references.chunk(2, 2)?, offsets.chunk(2, 2)?);
                let centres =
                    offsets[0].broadcast_mul(&references[1])?.broadcast_add(&references[0])?;
                Tensor::cat(&[centres, offsets[1].exp()?.broadcast_mul(&references[1])?], 2)
            }
        }
    }
}

/// Computes `log(x / (1 - x))`, with both terms clamped to at least `epsilon`.
pub(crate) fn inverse_sigmoid(x: &Tensor, epsilon: f64) -> Result<Tensor> {
    (x.maximum(epsilon)? / (1.0 - x)?.maximum(epsilon)?)?.log()
}

use crate::runtime::{download, upload};
use candle_core::{Result, Tensor, bail};
use detr_core::{Assignment, Scoring};

/// The output of one decoder layer: class logits and a box for each query of each image.
#[derive(Clone, Debug)]
pub struct PredictionSet {
    /// `[batch, queries, classes]`, with a last no-object logit under softmax scoring.
    pub logits: Tensor,
    /// `[batch, queries, 4]`: `(cx, cy, w, h)`, normalised by the size of the unpadded image.
    pub boxes: Tensor,
    /// `[batch, queries, width]`: the output embeddings, which the heads and a mask head read.
    pub embeddings: Tensor,
    /// Softmax or sigmoid.
    pub scoring: Scoring,
    /// Each image's assignment of queries to targets, if it is known; otherwise the matcher runs.
    pub assignment: Option<Vec<Assignment>>,
    /// The number of equal groups of queries. Each group is matched to all targets independently.
    pub groups: usize,
    /// Whether it is the output of an intermediate layer, which only auxiliary losses use.
    pub auxiliary: bool,
    /// Whether it predicts objectness: every object then counts as of class 0.
    pub is_class_agnostic: bool,
}

impl PredictionSet {
    /// The output of a final layer, with one group and no assignment.
    pub fn new(logits: Tensor, boxes: Tensor, embeddings: Tensor, scoring: Scoring) -> Self {
        Self {
            logits,
            boxes,
            embeddings,
            scoring,
            assignment: None,
            groups: 1,
            auxiliary: false,
            is_class_agnostic: false,
        }
    }

    /// Copies the logits and boxes from the device.
    pub fn to_host(&self) -> Result<HostPredictions> {
        Ok(HostPredictions::from_sets(&[self])?.remove(0))
    }
}

/// The index of one query in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// The index of the image in the batch.
    pub image: usize,
    /// The index of the query in that image.
    pub index: usize,
}

impl Query {
    /// Gathers the rows of `queries` from `values`, `[batch, queries, width]`. Returns
    /// `[queries.len(), width]`.
    pub fn gather_rows(queries: &[Self], values: &Tensor) -> Result<Tensor> {
        let query_count = values.dim(1)?;
        let rows = queries.iter().map(|query| (query.image * query_count + query.index) as u32);
        let rows = upload(rows.collect(), queries.len(), values.device())?;
        values.flatten_to(1)?.contiguous()?.index_select(&rows, 0)
    }
}

/// The logits and boxes of a [`PredictionSet`], in host memory.
#[derive(Clone, Debug)]
pub struct HostPredictions {
    /// The number of queries in each image.
    pub query_count: usize,
    /// The number of logits of each query.
    pub logit_count: usize,
    logits: Vec<f32>,
    boxes: Vec<f32>,
}

impl HostPredictions {
    /// Copies `sets` from the device, with one synchronisation.
    pub fn from_sets(sets: &[&PredictionSet]) -> Result<Vec<Self>> {
        let values =
            download(&sets.iter().flat_map(|set| [&set.logits, &set.boxes]).collect::<Vec<_>>())?;
        let mut remaining = &values[..];
        let read_set = |PredictionSet { logits, boxes, .. }: &PredictionSet| {
            let (batch, query_count, logit_count) = logits.dims3()?;
            if boxes.dims() != [batch, query_count, 4] || query_count * logit_count == 0 {
                bail!(
                    "expected non-empty `logits` [batch, queries, classes] and `boxes` [batch, queries, 4], got {:?} and {:?}",
                    logits.shape(),
                    boxes.shape()
                );
            }
            let [logits, boxes] = [logits, boxes].map(|tensor| {
                remaining.split_off(..tensor.elem_count()).unwrap_or_default().to_vec()
            });
            Ok(Self { query_count, logit_count, logits, boxes })
        };
        sets.iter().copied().map(read_set).collect()
    }

    /// The logits of the image at index `image`: `[queries, logits]`, row-major.
    pub fn logits(&self, image: usize) -> &[f32] {
        &self.logits[image * self.query_count * self.logit_count..]
            [..self.query_count * self.logit_count]
    }

    /// The boxes of the image at index `image`: `(cx, cy, w, h)` for each query.
    pub fn boxes(&self, image: usize) -> &[[f32; 4]] {
        &self.boxes.as_chunks().0[image * self.query_count..][..self.query_count]
    }
}

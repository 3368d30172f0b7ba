//! A parameter-free alternative to attention maps: per-query maps computed from the predicted box.

use crate::head::MaskInputs;
use candle_core::{D, Result, Tensor};
use detr_core::Size;
use detr_nn::{FeatureMap, Padding, Query, runtime};

/// The number of channels that depend only on the box.
pub const GEOMETRY_CHANNELS: usize = 5;
/// The geometry channels, and three channels of feature similarity to the box's centre.
pub const INPUT_CHANNELS: usize = GEOMETRY_CHANNELS + 3;

/// Computes spatial maps from the detached predicted boxes of the selected queries.
pub struct BoxMaps {
    /// The image index and the normalised `(cx, cy, w, h)` box of each query.
    boxes: Vec<(usize, [f32; 4])>,
}

impl BoxMaps {
    /// Copies the predicted boxes of `queries` to CPU memory.
    pub fn new(inputs: MaskInputs, queries: &[Query]) -> Result<Self> {
        let host = inputs.predictions.to_host()?;
        let get_box = |query: &Query| (query.image, host.boxes(query.image)[query.index]);
        Ok(Self { boxes: queries.iter().map(get_box).collect() })
    }

    /// Returns the mask head's per-query input at the resolution of `memory`:
    /// `[queries, height, width, INPUT_CHANNELS]`.
    pub fn compute_input(&self, memory: &FeatureMap) -> Result<Tensor> {
        let geometry = self.compute_geometry(memory)?;
        let similarity = self.compute_similarity(memory)?;
        let weighted_similarity = geometry.narrow(3, 0, 2)?.broadcast_mul(&similarity)?;
        Tensor::cat(&[geometry, similarity, weighted_similarity], 3)?.contiguous()
    }

    /// Returns `[queries, height, width, GEOMETRY_CHANNELS]` at the resolution of `map`.
    ///
    /// The channels are a Gaussian over the box, the box's coverage, the x and y offsets times the
    /// Gaussian, and the distance from the centre.
    pub fn compute_geometry(&self, map: &FeatureMap) -> Result<Tensor> {
        self.rasterise(map, |x, y| {
            let (gaussian, coverage) = (x.gaussian * y.gaussian, x.coverage * y.coverage);
            let distance = (x.offset.powi(2) + y.offset.powi(2)).sqrt();
            [gaussian, coverage, x.offset * gaussian, y.offset * gaussian, 0.25 * distance.min(4.0)]
        })
    }

    /// Returns a bias for the mask logits, `[queries, height, width, 1]` at the resolution of `map`.
    /// It is zero inside the box and negative outside it.
    pub fn compute_prior(&self, map: &FeatureMap) -> Result<Tensor> {
        self.rasterise(
            map,
            |x, y| [(-30.0 * x.outside_distance.max(y.outside_distance)).max(-20.0)],
        )
    }

    /// Returns the cosine similarity between each token of `memory` and the token at the box's
    /// centre: `[queries, height, width, 1]`.
    fn compute_similarity(&self, memory: &FeatureMap) -> Result<Tensor> {
        let (values, Size { width, height }) = (memory.values.detach(), memory.padding.full);
        let normalised = values
            .broadcast_div(&(values.sqr()?.sum_keepdim(D::Minus1)? + 1e-12)?.sqrt()?)?
            .flatten(1, 2)?;
        let to_index =
            |fraction: f32, length: usize| ((fraction * length as f32) as usize).min(length - 1);
        let compute_map = |&(image, [cx, cy, ..]): &(usize, [f32; 4])| {
            let (tokens, valid) = (normalised.get(image)?, memory.padding.valid[image]);
            let centre_index = to_index(cy, valid.height) * width + to_index(cx, valid.width);
            tokens.matmul(&tokens.get(centre_index)?.unsqueeze(1)?)
        };
        let maps = self.boxes.iter().map(compute_map).collect::<Result<Vec<_>>>()?;
        Tensor::stack(&maps, 0)?.reshape((maps.len(), height, width, 1))
    }

    /// Evaluates `compute_channels(column, row)` for each box at each location of `map`:
    /// `[queries, height, width, N]`.
    fn rasterise<const N: usize>(
        &self,
        map: &FeatureMap,
        compute_channels: impl Fn(&AxisFeatures, &AxisFeatures) -> [f32; N],
    ) -> Result<Tensor> {
        let Padding { full: Size { width, height }, ref valid } = map.padding;
        let mut values = Vec::with_capacity(self.boxes.len() * height * width);
        for &(image, [cx, cy, w, h]) in &self.boxes {
            let columns = compute_axis_features(width, valid[image].width, cx, w);
            for row in compute_axis_features(height, valid[image].height, cy, h) {
                values.extend(columns.iter().map(|column| compute_channels(column, &row)));
            }
        }
        let shape = (self.boxes.len(), height, width, N);
        runtime::upload(values.into_flattened(), shape, map.values.device())?
            .to_dtype(map.values.dtype())
    }
}

/// The position of a row or a column relative to a box. Distances are in units of half the box's size.
struct AxisFeatures {
    /// The signed distance from the centre.
    offset: f32,
    /// `exp(-offset²)`.
    gaussian: f32,
    /// The fraction of the row or column that the box covers.
    coverage: f32,
    /// The distance beyond the box's edge and a margin of half a location, or 0 within them.
    outside_distance: f32,
}

/// Returns the features of the `length` locations along one axis. The box's `centre` and `size` are
/// normalised by `valid_length`, the length without padding.
fn compute_axis_features(
    length: usize,
    valid_length: usize,
    centre: f32,
    size: f32,
) -> Vec<AxisFeatures> {
    let centre = centre * valid_length as f32;
    // A box covers at least one location.
    let half_size = (0.5 * size * valid_length as f32).max(0.5);
    let compute_features = |index: usize| {
        let distance = index as f32 + 0.5 - centre;
        AxisFeatures {
            offset: distance / half_size,
            gaussian: (-(distance / half_size).powi(2).min(16.0)).exp(),
            coverage: (half_size + 0.5 - distance.abs()).clamp(0.0, 1.0),
            outside_distance: ((distance.abs() - 0.5) / half_size - 1.0).max(0.0),
        }
    };
    (0..length).map(compute_features).collect()
}

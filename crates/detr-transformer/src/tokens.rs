use crate::position::{PositionEncoding, QueryKeyTransform};
use candle_core::{Result, Tensor, bail};
use detr_core::Size;
use detr_nn::{FeatureMap, Padding};

/// The image tokens that the transformer attends over: the encoder's input, or its output, the
/// memory. Each location of each feature map is one token.
#[derive(Clone)]
pub struct Tokens {
    /// `[batch, tokens, channels]`: the levels in order, each in row-major order. A single level
    /// keeps its shape, `[batch, height, width, channels]`, which saves a reshape.
    pub values: Tensor,
    /// The additive position encoding, in the shape of `values` or with a batch size of 1.
    pub positions: Option<Tensor>,
    /// The position encoding's transform of projected queries and keys.
    pub transform: Option<QueryKeyTransform>,
    /// The size and the padding mask of each level.
    pub levels: Vec<Padding>,
}

impl Tokens {
    /// Concatenates the tokens of `feature_maps`, and encodes their positions with `encoding`.
    pub fn new(feature_maps: &[FeatureMap], encoding: &dyn PositionEncoding) -> Result<Self> {
        if feature_maps.is_empty() {
            bail!("the transformer needs at least one feature map, got none");
        }
        let (mut values, mut positions, mut levels) = (Vec::new(), Vec::new(), Vec::new());
        for (index, map) in feature_maps.iter().enumerate() {
            let ((batch, height, width, _), full) = (map.values.dims4()?, map.padding.full);
            if [batch, height, width] != [map.padding.valid.len(), full.height, full.width] {
                bail!(
                    "feature map {index} is {:?}, but its `padding` is for {} images of {full}",
                    map.values.shape(),
                    map.padding.valid.len()
                );
            }
            values.push(map.values.clone());
            positions.extend(encoding.encode(&map.padding)?);
            levels.push(map.padding.clone());
        }
        if ![0, levels.len()].contains(&positions.len()) {
            bail!("the position encoding encoded {} of {} levels", positions.len(), levels.len());
        }
        Ok(Self {
            values: concat_levels(&values)?,
            positions: (!positions.is_empty()).then(|| concat_levels(&positions)).transpose()?,
            transform: encoding.create_query_key_transform(&levels)?,
            levels,
        })
    }

    /// Wraps one feature map and its additive position encoding.
    pub fn from_feature_map(map: &FeatureMap, positions: Option<&Tensor>) -> Self {
        let (values, levels) = (map.values.clone(), vec![map.padding.clone()]);
        Self { values, positions: positions.cloned(), transform: None, levels }
    }

    /// Returns these tokens with other `values` of the same shape.
    pub fn with_values(&self, values: Tensor) -> Self {
        Self { values, ..self.clone() }
    }

    /// Returns the level at `index` as a feature map, `[batch, height, width, channels]`.
    pub fn get_level(&self, index: usize) -> Result<FeatureMap> {
        let Some(padding) = self.levels.get(index).cloned() else {
            bail!("level index {index} is out of range for {} levels", self.levels.len())
        };
        if self.levels.len() == 1 && self.values.rank() == 4 {
            return Ok(FeatureMap { values: self.values.clone(), padding });
        }
        let offset = self.levels[..index].iter().map(|level| level.full.area()).sum();
        let shape = (padding.valid.len(), padding.full.height, padding.full.width, ());
        let values = self.values.narrow(1, offset, padding.full.area())?.reshape(shape)?;
        Ok(FeatureMap { values, padding })
    }

    /// Returns the only level, for the part at the recipe key `key`, which cannot read several.
    pub(crate) fn get_only_level(&self, key: &str) -> Result<FeatureMap> {
        if self.levels.len() != 1 {
            bail!(
                "`{key}` takes one feature map, but `model.neck` returns {}; implement `forward_tokens`",
                self.levels.len()
            );
        }
        self.get_level(0)
    }
}

/// Concatenates tensors of `[batch or 1, height, width, channels]` to `[batch, tokens, channels]`.
/// A single tensor is returned unchanged.
fn concat_levels(levels: &[Tensor]) -> Result<Tensor> {
    if let [level] = levels {
        return Ok(level.clone());
    }
    let batch = levels.iter().try_fold(1, |max, level| level.dim(0).map(|size| size.max(max)))?;
    let flatten = |level: &Tensor| {
        let (_, height, width, channels) = level.dims4()?;
        level.flatten(1, 2)?.broadcast_as((batch, height * width, channels))?.contiguous()
    };
    Tensor::cat(&levels.iter().map(flatten).collect::<Result<Vec<_>>>()?, 1)
}

/// Iterates over the tokens of the image at index `image`, and yields whether each is padding.
pub fn iter_padding_mask(levels: &[Padding], image: usize) -> impl Iterator<Item = bool> {
    levels
        .iter()
        .flat_map(move |level| (0..level.full.area()).map(move |token| level.hides(image, token)))
}

/// Iterates over the tokens of the image at index `image`, and yields the index of each one's level
/// and its centre `(x, y)`, normalised by the size of the unpadded image.
pub fn iter_token_centres(
    levels: &[Padding],
    image: usize,
) -> impl Iterator<Item = (usize, [f32; 2])> {
    levels.iter().enumerate().flat_map(move |(level, Padding { full, valid })| {
        let normalise = |index: usize, length: usize| (index as f32 + 0.5) / length as f32;
        let Size { width, height } = valid[image];
        let get_centre = move |token| {
            [normalise(token % full.width, width), normalise(token / full.width, height)]
        };
        (0..full.area()).map(move |token| (level, get_centre(token)))
    })
}

use super::Padding;
use crate::error::{Result, check_length, ensure};
use detr_core::Size;

/// The sizes of one multi-scale deformable attention.
#[derive(Clone, Debug)]
pub struct DeformableSizes {
    /// The size and the padding of each level of the values, whose tokens are concatenated.
    pub levels: Vec<Padding>,
    /// The number of queries of each image.
    pub query_count: usize,
    /// The number of heads.
    pub head_count: usize,
    /// The channels of one head's value.
    pub head_width: usize,
    /// The number of points that a head samples on each level.
    pub point_count: usize,
    /// 2 if each query's reference is a point `(x, y)`, and 4 if it is a box `(cx, cy, w, h)`.
    pub reference_width: usize,
}

/// The tokens of one level of one image.
#[derive(Clone, Copy, Debug)]
pub struct TokenGrid {
    /// The index of its first token among those of the image.
    pub start: usize,
    /// The distance between its rows, in tokens.
    pub row_stride: usize,
    /// Its size without padding.
    pub size: Size,
}

impl DeformableSizes {
    /// Returns the number of images.
    pub fn get_batch_size(&self) -> usize {
        self.levels.first().map_or(0, |level| level.valid.len())
    }

    /// Returns the number of tokens of one image, with padding.
    pub fn count_tokens(&self) -> usize {
        self.levels.iter().map(|level| level.full.area()).sum()
    }

    /// Returns the number of points that one head of one query samples over all levels.
    pub fn count_samples(&self) -> usize {
        self.levels.len() * self.point_count
    }

    /// Returns the multiply-adds of the forward pass: four for each channel of each sample.
    pub fn count_multiply_adds(&self) -> usize {
        4 * self.count_samples() * self.get_output_shape().iter().product::<usize>()
    }

    /// Returns `[batch, queries, head_count * head_width]`.
    pub fn get_output_shape(&self) -> [usize; 3] {
        [self.get_batch_size(), self.query_count, self.head_count * self.head_width]
    }

    /// Returns the unit of a sampling offset, as a fraction of the side of a reference box.
    pub fn get_box_offset_scale(&self) -> f64 {
        0.5 / self.point_count as f64
    }

    /// Lists the grid of each level of the image at index `image`.
    pub fn list_grids(&self, image: usize) -> Vec<TokenGrid> {
        let mut end = 0;
        let create_grid = |Padding { full, valid }: &Padding| {
            end += full.area();
            TokenGrid { start: end - full.area(), row_stride: full.width, size: valid[image] }
        };
        self.levels.iter().map(create_grid).collect()
    }

    /// Checks the sizes, and the element counts of the values, offsets, logits and references.
    pub fn check_lengths(&self, [values, offsets, logits, references]: [usize; 4]) -> Result<()> {
        let &Self { query_count, head_count, reference_width, .. } = self;
        let batch_size = self.get_batch_size();
        ensure!(
            [2, 4].contains(&reference_width),
            "`references` must have 2 or 4 coordinates, got {reference_width}"
        );
        for level @ Padding { full, valid } in &self.levels {
            let is_inside = |size: &Size| {
                (1..=full.width).contains(&size.width) && (1..=full.height).contains(&size.height)
            };
            ensure!(
                valid.len() == batch_size && valid.iter().all(is_inside),
                "each of `levels` must have {batch_size} non-empty sizes within its full size, got {level:?}"
            );
        }
        let samples = [batch_size, query_count, head_count, self.levels.len(), self.point_count];
        let value_shape = [batch_size, self.count_tokens(), head_count, self.head_width];
        check_length("values", values, &value_shape)?;
        check_length("offsets", offsets, &[&samples[..], &[2]].concat())?;
        check_length("logits", logits, &samples)?;
        check_length("references", references, &[batch_size, query_count, reference_width])
    }
}

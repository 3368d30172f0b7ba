//! The four tokens that each sampling point interpolates.

use crate::descriptors::{DeformableSizes, TokenGrid};

/// The linear interpolation at one coordinate.
#[derive(Clone, Copy, Default)]
pub struct AxisInterpolation {
    /// What the two neighbours add to a token's index. They are clamped to the unpadded grid.
    token_offsets: [usize; 2],
    /// Their weights, which are zero outside the unpadded grid.
    pub weights: [f32; 2],
    /// The derivatives of `weights` by the coordinate.
    pub slopes: [f32; 2],
}

impl AxisInterpolation {
    /// The centres of the `length` tokens, `stride` apart from `start`, have the coordinates 0, 1, ...
    #[inline(always)]
    fn new(coordinate: f32, length: usize, start: usize, stride: usize) -> Self {
        let floor = coordinate.floor();
        let (fraction, last) = (coordinate - floor, length as i32 - 1);
        let (first, second) = (floor as i32, (floor as i32).saturating_add(1));
        let (low, high) = (first.min(last).max(0), second.min(last).max(0));
        let (has_low, has_high) = (f32::from(low == first), f32::from(high == second));
        Self {
            token_offsets: [start + low as usize * stride, start + high as usize * stride],
            weights: [has_low * (1.0 - fraction), has_high * fraction],
            slopes: [-has_low, has_high],
        }
    }
}

/// The bilinear interpolation at one sampling point.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub x: AxisInterpolation,
    pub y: AxisInterpolation,
}

impl Sample {
    /// Returns the index and the weight of each of the four tokens, in row-major order.
    #[inline(always)]
    pub fn list_corners(&self) -> [(usize, f32); 4] {
        let Self { x, y } = self;
        let get_corner = |row: usize, column: usize| {
            (y.token_offsets[row] + x.token_offsets[column], y.weights[row] * x.weights[column])
        };
        [get_corner(0, 0), get_corner(0, 1), get_corner(1, 0), get_corner(1, 1)]
    }
}

/// Locates the samples of one image. A row is one head of one query, counted over the batch.
pub struct Sampler<'a> {
    sizes: &'a DeformableSizes,
    pub grids: Vec<TokenGrid>,
    offsets: &'a [f32],
    references: &'a [f32],
    samples: Vec<Sample>,
}

impl<'a> Sampler<'a> {
    pub fn new(
        sizes: &'a DeformableSizes,
        image: usize,
        offsets: &'a [f32],
        references: &'a [f32],
    ) -> Self {
        let samples = vec![Sample::default(); sizes.count_samples()];
        Self { sizes, grids: sizes.list_grids(image), offsets, references, samples }
    }

    #[inline(always)]
    fn get_reference(&self, row: usize) -> &'a [f32] {
        let width = self.sizes.reference_width;
        &self.references[row / self.sizes.head_count * width..][..width]
    }

    /// Returns the `(x, y)` offset of each sample of `row`.
    #[inline(always)]
    pub fn get_offsets(&self, row: usize) -> &'a [[f32; 2]] {
        &self.offsets.as_chunks().0[row * self.samples.len()..][..self.samples.len()]
    }

    /// Returns the length of an offset of 1 on each axis of `grid`, in tokens.
    #[inline(always)]
    pub fn get_offset_units(&self, row: usize, TokenGrid { size, .. }: TokenGrid) -> [f32; 2] {
        let &[_, _, width, height] = self.get_reference(row) else { return [1.0; 2] };
        let scale = self.sizes.get_box_offset_scale() as f32;
        [width * scale * size.width as f32, height * scale * size.height as f32]
    }

    /// Returns the samples of `row`, level by level.
    #[inline(always)]
    pub fn locate_samples(&mut self, row: usize) -> &[Sample] {
        let (reference, offsets) = (self.get_reference(row), self.get_offsets(row));
        for (level, &grid @ TokenGrid { start, row_stride, size }) in self.grids.iter().enumerate()
        {
            let [x_unit, y_unit] = self.get_offset_units(row, grid);
            let x = reference[0] * size.width as f32 - 0.5;
            let y = reference[1] * size.height as f32 - 0.5;
            let points = level * self.sizes.point_count..(level + 1) * self.sizes.point_count;
            for (sample, [dx, dy]) in self.samples[points.clone()].iter_mut().zip(&offsets[points])
            {
                sample.x = AxisInterpolation::new(x + dx * x_unit, size.width, 0, 1);
                sample.y = AxisInterpolation::new(y + dy * y_unit, size.height, start, row_stride);
            }
        }
        &self.samples
    }
}

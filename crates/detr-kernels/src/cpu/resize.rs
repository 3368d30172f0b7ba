//! The two resizes of the mask head, with one task for each map.

use super::buffer::{add_assign, allocate_uninit, allocate_zeros};
use super::simd::{accumulate, load, store, vector_offsets, vectorise};
use crate::descriptors::{Interpolation, get_nearest_indices};
use crate::error::{Result, check_length, count_elements, count_rows, ensure};
use detr_core::Size;
use rayon::prelude::*;

/// `y[query] = nearest_resize(x[query]) + features[image_indices[query]]`, for both passes.
pub struct UpsampleAdd {
    image_indices: Vec<usize>,
    batch_size: usize,
    channel_count: usize,
    /// The elements of one map of `x`, and of one map of `features` or `y`.
    input_length: usize,
    output_length: usize,
    /// For each output location, the offset of its source in a map of `x`.
    source_offsets: Vec<usize>,
}

impl UpsampleAdd {
    /// `x` is `[image_indices.len(), input height, input width, channels]`, and `features_shape` is
    /// `[batch, height, width, channels]`.
    pub fn new(
        input_size: Size,
        features_shape: [usize; 4],
        image_indices: &[usize],
    ) -> Result<Self> {
        let [batch_size, height, width, channel_count] = features_shape;
        let output_length = count_elements("features", &features_shape)? / batch_size;
        let input_length =
            count_elements("x", &[input_size.height, input_size.width, channel_count])?;
        count_elements("y", &[image_indices.len(), output_length])?;
        for &index in image_indices {
            ensure!(
                index < batch_size,
                "image index {index} is out of range for {batch_size} images"
            );
        }
        let get_row_offsets = |y| {
            get_nearest_indices(input_size.width, width)
                .map(move |x| (y * input_size.width + x) * channel_count)
        };
        Ok(Self {
            image_indices: image_indices.to_vec(),
            batch_size,
            channel_count,
            input_length,
            output_length,
            source_offsets: get_nearest_indices(input_size.height, height)
                .flat_map(get_row_offsets)
                .collect(),
        })
    }

    /// Returns `y`, `[queries, height, width, channels]`.
    pub fn forward(&self, x: &[f32], features: &[f32]) -> Result<Vec<f32>> {
        let Self { channel_count, input_length, output_length, .. } = *self;
        let (query_count, source_offsets) = (self.image_indices.len(), &self.source_offsets[..]);
        check_length("x", x.len(), &[query_count, input_length])?;
        check_length("features", features.len(), &[self.batch_size, output_length])?;
        let mut y = allocate_uninit(query_count * output_length);
        let queries =
            (y.par_chunks_mut(output_length), x.par_chunks(input_length), &self.image_indices);
        queries.into_par_iter().for_each(|(y, x, image)| {
            let features = features[image * output_length..].chunks(channel_count);
            let locations = y.chunks_mut(channel_count).zip(features);
            vectorise!(simd => for ((y, features), source) in locations.zip(source_offsets) {
                for offset in vector_offsets(channel_count) {
                    store(load(simd, x, source + offset) + load(simd, features, offset), y, offset);
                }
            })
        });
        Ok(y)
    }

    /// Returns `[dx, d_features]`.
    pub fn backward(&self, dy: &[f32]) -> Result<[Vec<f32>; 2]> {
        let Self { channel_count, input_length, output_length, .. } = *self;
        let (query_count, source_offsets) = (self.image_indices.len(), &self.source_offsets[..]);
        check_length("dy", dy.len(), &[query_count, output_length])?;
        let mut dx = allocate_zeros(count_elements("dx", &[query_count, input_length])?);
        dx.par_chunks_mut(input_length).zip(dy.par_chunks(output_length)).for_each(|(dx, dy)| {
            vectorise!(simd => for (dy, &source) in dy.chunks(channel_count).zip(source_offsets) {
                for offset in vector_offsets(channel_count) {
                    accumulate(load(simd, dy, offset), &mut dx[source..][..channel_count], offset);
                }
            })
        });
        let mut d_features = allocate_zeros(self.batch_size * output_length);
        d_features.par_chunks_mut(output_length).enumerate().for_each(|(image, sums)| {
            let queries = dy.chunks(output_length).zip(&self.image_indices);
            queries.filter(|&(_, &index)| index == image).for_each(|(dy, _)| add_assign(sums, dy));
        });
        Ok([dx, d_features])
    }
}

/// A bilinear resize of single-channel maps, with `align_corners=False`, for both passes.
///
/// It resizes horizontally first, so that the larger vertical pass interpolates whole rows.
pub struct BilinearResize {
    input_size: Size,
    output_size: Size,
    rows: Vec<Interpolation>,
    columns: Vec<Interpolation>,
}

impl BilinearResize {
    /// Neither size may be empty.
    pub fn new(input_size: Size, output_size: Size) -> Result<Self> {
        count_elements("input_size", &[input_size.height, input_size.width])?;
        count_elements("output_size", &[output_size.height, output_size.width])?;
        let rows = Interpolation::for_resize(input_size.height, output_size.height);
        let columns = Interpolation::for_resize(input_size.width, output_size.width);
        Ok(Self { input_size, output_size, rows, columns })
    }

    /// Resizes `[maps, input height, input width]` to `[maps, output height, output width]`.
    pub fn forward(&self, x: &[f32]) -> Result<Vec<f32>> {
        let Self { input_size, output_size, ref rows, ref columns } = *self;
        let map_count = count_rows("x", x.len(), input_size.area())?;
        let mut y = allocate_uninit(count_elements("y", &[map_count, output_size.area()])?);
        y.par_chunks_mut(output_size.area()).zip(x.par_chunks(input_size.area())).for_each(
            |(y, x)| {
                let resize_row = |row: &[f32]| {
                    columns
                        .iter()
                        .map(|column| column.interpolate(row[column.low], row[column.high]))
                        .collect()
                };
                let resized_rows: Vec<Vec<f32>> =
                    x.chunks(input_size.width).map(resize_row).collect();
                let output_rows = y.chunks_mut(output_size.width).zip(rows);
                vectorise!(_ => for (y, row) in output_rows {
                    let inputs = resized_rows[row.low].iter().zip(&resized_rows[row.high]);
                    for (y, (&low, &high)) in y.iter_mut().zip(inputs) {
                        *y = row.interpolate(low, high);
                    }
                })
            },
        );
        Ok(y)
    }

    /// Returns `dx`.
    pub fn backward(&self, dy: &[f32]) -> Result<Vec<f32>> {
        let Self { input_size, output_size, ref rows, ref columns } = *self;
        let map_count = count_rows("dy", dy.len(), output_size.area())?;
        let mut dx = allocate_zeros(count_elements("dx", &[map_count, input_size.area()])?);
        let maps = dx.par_chunks_mut(input_size.area()).zip(dy.par_chunks(output_size.area()));
        maps.for_each(|(dx, dy)| {
            let mut d_resized_rows = vec![vec![0.0; output_size.width]; input_size.height];
            let (output_rows, sums) =
                (dy.chunks(output_size.width).zip(rows), &mut d_resized_rows[..]);
            vectorise!(simd => for (dy, row) in output_rows {
                for offset in vector_offsets(output_size.width) {
                    let dy = load(simd, dy, offset);
                    accumulate(dy * (1.0 - row.high_weight), &mut sums[row.low], offset);
                    accumulate(dy * row.high_weight, &mut sums[row.high], offset);
                }
            });
            for (dx, d_resized_row) in dx.chunks_mut(input_size.width).zip(d_resized_rows) {
                for (gradient, column) in d_resized_row.iter().zip(columns) {
                    dx[column.low] += gradient * (1.0 - column.high_weight);
                    dx[column.high] += gradient * column.high_weight;
                }
            }
        });
        Ok(dx)
    }
}

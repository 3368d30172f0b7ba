//! The backward pass of a [`Layer`].

use super::im2col::{Patches, TransposedWeight};
use super::relu_mask::ReluMask;
use super::{Convolution, Layer, epilogue};
use crate::cpu::bf16::{Buffer, DataType, Slice};
use crate::cpu::buffer::{add_assign, allocate_zeros};
use crate::cpu::chunks::count_rows_per_chunk;
use crate::cpu::gemm::{Block, Dense, Gemm, Matrix, NO_EPILOGUE, Operand};
use crate::cpu::simd::vectorise;
use crate::cpu::winograd;
use crate::descriptors::{DropoutMask, Window};
use crate::error::{Result, check_length};
use detr_core::Size;
use rayon::prelude::*;

impl Layer {
    /// Propagates `dy`, `[row_count, out_channels]`, through the ReLU and the dropout, in place.
    ///
    /// Returns the bias's gradient, `[out_channels]`, if `needs_bias_gradient`, and else nothing.
    pub fn backward_epilogue(
        &self,
        dy: &mut [f32],
        relu_mask: Option<&ReluMask>,
        dropout: Option<DropoutMask>,
        needs_bias_gradient: bool,
    ) -> Result<Vec<f32>> {
        self.check_output_gradient(dy, None)?;
        relu_mask.map(|mask| mask.check_shape(self.get_output_shape())).transpose()?;
        Ok(epilogue::backward(dy, self.out_channels, relu_mask, dropout, needs_bias_gradient))
    }

    /// Returns the weight's gradient, `dyᵀ x`. `dy` is the result of [`Layer::backward_epilogue`],
    /// and `scale` is the epilogue's.
    pub fn compute_weight_gradient(
        &self,
        dy: &[f32],
        x: Slice,
        scale: Option<&[f32]>,
    ) -> Result<Vec<f32>> {
        self.check_output_gradient(dy, scale)?;
        self.check_input(x)?;
        let converted_x = if self.can_read_bf16() { None } else { x.convert_to(DataType::F32)? };
        let x = converted_x.as_ref().map_or(x, Buffer::as_slice);
        if let Some(tiling) = self.get_winograd_tiling() {
            return Ok(winograd::compute_weight_gradient(tiling, dy, x.as_words()?, scale));
        }

        let scale_rows = |top: usize, _: usize, block: &mut Block| {
            if let Some(scale) = scale {
                vectorise!(_ => for row in 0..block.row_count() {
                    let scale = scale[top + row];
                    block.row_mut(row).iter_mut().for_each(|value| *value *= scale);
                })
            }
        };
        let dy = Dense { values: dy, column_count: self.out_channels };
        let patches = self.view_patches(x)?;
        let patches = Operand::from_columns(&*patches).with_storage_type(x.get_data_type());
        Ok(Gemm::new(Operand::from_columns(&dy), patches, self.compute_type)
            .compute(None, &scale_rows))
    }

    /// Returns the input's gradient, `partial_sum + dy W`. `dy` is the result of
    /// [`Layer::backward_epilogue`], and `scale` is the epilogue's.
    pub fn compute_input_gradient(
        &self,
        dy: &[f32],
        weight: &[f32],
        scale: Option<&[f32]>,
        partial_sum: Option<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        self.check_output_gradient(dy, scale)?;
        self.check_weight(weight)?;
        if let Some(partial_sum) = &partial_sum {
            check_length("partial_sum", partial_sum.len(), &self.get_input_shape())?;
        }
        let pass = InputGradient { layer: self, dy, weight, scale };
        Ok(match self.convolution {
            Some(convolution) if convolution.window.stride > 1 => {
                pass.interleave_phases(convolution, partial_sum)
            }
            Some(convolution) => pass.compute_phase(convolution, [0, 0], partial_sum).1,
            None => {
                let dy = Dense { values: dy, column_count: self.out_channels };
                pass.multiply_by_weight(&dy, &[0], partial_sum)
            }
        })
    }

    fn check_output_gradient(&self, dy: &[f32], scale: Option<&[f32]>) -> Result<()> {
        check_length("dy", dy.len(), &self.get_output_shape())?;
        scale.map_or(Ok(()), |scale| check_length("scale", scale.len(), &[self.out_channels]))
    }
}

/// A convolution's input gradient is a transposed convolution: `dy` convolved with the flipped
/// kernel. With a stride, the input locations form `stride²` *phases*, by their coordinates modulo
/// the stride. Each phase is a convolution of stride 1 with a subset of the kernel positions.
struct InputGradient<'a> {
    layer: &'a Layer,
    dy: &'a [f32],
    weight: &'a [f32],
    scale: Option<&'a [f32]>,
}

impl InputGradient<'_> {
    /// Multiplies `dy_patches` by the weight at `kernel_positions`, and adds `partial_sum`.
    fn multiply_by_weight(
        &self,
        dy_patches: &dyn Matrix,
        kernel_positions: &[usize],
        partial_sum: Option<Vec<f32>>,
    ) -> Vec<f32> {
        let Self { layer, dy, weight: values, scale } = *self;
        let Layer { in_channels, out_channels, patch_length, compute_type, .. } = *layer;
        let transposed =
            TransposedWeight { values, out_channels, in_channels, kernel_positions, scale };
        let dense = Dense { values, column_count: in_channels };
        let is_dense = scale.is_none() && patch_length == in_channels;
        let weight =
            Operand::from_columns(if is_dense { &dense as &dyn Matrix } else { &transposed });
        match layer.get_winograd_tiling() {
            Some(tiling) => {
                let points = winograd::transform_weights(weight);
                winograd::convolve(tiling, dy, (&points, in_channels), partial_sum, NO_EPILOGUE)
            }
            None => Gemm::new(Operand::from_rows(dy_patches), weight, compute_type)
                .compute(partial_sum, NO_EPILOGUE),
        }
    }

    /// Returns the size and the gradient of the phase that starts at row `top` and column `left`.
    /// The gradient is empty if the convolution reads no location of that phase.
    fn compute_phase(
        &self,
        Convolution { window, input_size, .. }: Convolution,
        [top, left]: [usize; 2],
        partial_sum: Option<Vec<f32>>,
    ) -> (Size, Vec<f32>) {
        let stride = window.stride as isize;
        let phase_size =
            window.get_output_size(Size::new(input_size.width - left, input_size.height - top));
        // The offset from each kernel position's input location to the centre of its window.
        let offsets = window.get_offsets().map(|(y, x)| (top as isize - y, left as isize - x));
        let mut reads: Vec<_> =
            offsets.enumerate().filter(|(_, (y, x))| y % stride == 0 && x % stride == 0).collect();
        if reads.is_empty() {
            return (phase_size, Vec::new());
        }
        reads.reverse();
        let kernel_positions: Vec<_> = reads.iter().map(|&(position, _)| position).collect();
        let dy_patches = Patches::new(
            self.dy,
            (window.get_output_size(input_size), self.layer.out_channels),
            (phase_size, 1),
            reads.iter().map(|(_, (y, x))| (y / stride, x / stride)),
        );
        (phase_size, self.multiply_by_weight(&dy_patches, &kernel_positions, partial_sum))
    }

    /// Computes every phase, and adds it to its locations in `partial_sum`.
    fn interleave_phases(
        &self,
        convolution: Convolution,
        partial_sum: Option<Vec<f32>>,
    ) -> Vec<f32> {
        let Convolution { window: Window { stride, .. }, batch_size, input_size } = convolution;
        let (Size { width, height }, channel_count) = (input_size, self.layer.in_channels);
        let row_length = width * channel_count;
        let mut dx =
            partial_sum.unwrap_or_else(|| allocate_zeros(batch_size * height * row_length));
        for top in 0..stride.min(height) {
            for left in 0..stride.min(width) {
                let (phase_size, phase) = self.compute_phase(convolution, [top, left], None);
                if phase.is_empty() {
                    continue;
                }
                let rows =
                    dx.par_chunks_mut(row_length).with_min_len(count_rows_per_chunk(row_length));
                let rows = rows.enumerate().filter(|(row, _)| row % height % stride == top);
                rows.for_each(|(row, dx)| {
                    let phase_row = row / height * phase_size.height + row % height / stride;
                    let sources = &phase[phase_row * phase_size.width * channel_count..];
                    let locations = dx.chunks_mut(channel_count).skip(left).step_by(stride);
                    for (sums, values) in locations.zip(sources.chunks(channel_count)) {
                        add_assign(sums, values);
                    }
                });
            }
        }
        dx
    }
}

//! The elementwise ops after a GEMM, applied while its output is in the cache, and their backward
//! pass.

use super::relu_mask::ReluMask;
use crate::cpu::bf16::{Slice, convert_to_f32, load_bf16};
use crate::cpu::buffer::sum_buffers;
use crate::cpu::chunks::count_rows_per_chunk;
use crate::cpu::dropout::compute_factors;
use crate::cpu::gemm::Block;
use crate::cpu::simd::{LANES, accumulate, load, relu, splat, store, vector_offsets, vectorise};
use crate::descriptors::DropoutMask;
use crate::error::{Result, check_length};
use fearless_simd::Simd;
use rayon::prelude::*;
use std::sync::atomic::AtomicU16;

/// The vectors that are processed together. For one alone, the branches cost more than the
/// arithmetic.
const UNROLL_COUNT: usize = 4;

/// `relu(dropout(y * scale + bias) + skip)`, each part optional.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// `[out_channels]`: the scale of a frozen batch norm.
    pub scale: Option<&'a [f32]>,
    /// `[out_channels]`.
    pub bias: Option<&'a [f32]>,
    /// The dropout mask, over the whole output.
    pub dropout: Option<DropoutMask>,
    /// A skip connection, of the output's shape.
    pub skip: Option<Slice<'a>>,
    /// Whether a ReLU comes last.
    pub relu: bool,
}

/// An [`Epilogue`] that has been checked against the output's shape.
pub struct EpilogueKernel<'a> {
    epilogue: Epilogue<'a>,
    column_count: usize,
    relu_mask: Option<&'a ReluMask>,
    /// Replaces a bf16 skip whose rows are not whole vectors.
    converted_skip: Option<Vec<f32>>,
}

impl<'a> EpilogueKernel<'a> {
    pub fn new(
        epilogue: Epilogue<'a>,
        output_shape @ [_, column_count]: [usize; 2],
        relu_mask: Option<&'a ReluMask>,
    ) -> Result<Self> {
        for (name, vector) in [("scale", epilogue.scale), ("bias", epilogue.bias)] {
            vector.map(|vector| check_length(name, vector.len(), &[column_count])).transpose()?;
        }
        if let Some(skip) = epilogue.skip {
            check_length("skip", skip.count_elements(), &output_shape)?;
        }
        relu_mask.map(|mask| mask.check_shape(output_shape)).transpose()?;
        let converted_skip = match epilogue.skip {
            Some(Slice::Bf16(skip)) if !column_count.is_multiple_of(LANES) => {
                Some(convert_to_f32(skip))
            }
            _ => None,
        };
        Ok(Self { epilogue, column_count, relu_mask, converted_skip })
    }

    /// Applies the epilogue to `block`, which starts at row `top` and column `left` of the output.
    pub fn apply(&self, top: usize, left: usize, block: &mut Block) {
        let Self { column_count, relu_mask, .. } = *self;
        let skip = self.converted_skip.as_deref().map(Slice::F32).or(self.epilogue.skip);
        let epilogue = Epilogue { skip, ..self.epilogue };
        vectorise!(simd => for row in 0..block.row_count() {
            let mask = relu_mask.map(|mask| mask.get_row(top + row, left));
            let first_index = (top + row) * column_count + left;
            let (chunks, tail) = block.row_mut(row).as_chunks_mut::<{ UNROLL_COUNT * LANES }>();
            let tail_offset = chunks.len() * UNROLL_COUNT * LANES;
            for (offset, chunk) in (0..).step_by(UNROLL_COUNT * LANES).zip(chunks) {
                let mask = mask.map(|mask| &mask[offset / LANES..][..UNROLL_COUNT]);
                let (column, index) = (left + offset, first_index + offset);
                epilogue.apply_to_vectors::<_, UNROLL_COUNT>(simd, chunk, column, index, mask);
            }
            for (offset, chunk) in (tail_offset..).step_by(LANES).zip(tail.chunks_mut(LANES)) {
                let mask = mask.map(|mask| &mask[offset / LANES..]);
                let (column, index) = (left + offset, first_index + offset);
                epilogue.apply_to_vectors::<_, 1>(simd, chunk, column, index, mask);
            }
        })
    }
}

impl Epilogue<'_> {
    /// Processes the `N` vectors of `values`, which start at `column`, and at `index` of the whole
    /// output.
    #[inline(always)]
    fn apply_to_vectors<S: Simd, const N: usize>(
        self,
        simd: S,
        values: &mut [f32],
        column: usize,
        index: usize,
        relu_mask: Option<&[AtomicU16]>,
    ) {
        let (mut vectors, length) = ([splat(simd, 0.0); N], values.len());
        macro_rules! for_each_vector {
            ($y:ident, $offset:ident => $body:expr) => {
                for (vector_index, $y) in vectors.iter_mut().enumerate() {
                    let $offset = vector_index * LANES;
                    $body;
                }
            };
        }
        for_each_vector!(y, offset => *y = load(simd, values, offset));
        if let Some(scale) = self.scale.map(|scale| &scale[column..][..length]) {
            for_each_vector!(y, offset => *y *= load(simd, scale, offset));
        }
        if let Some(bias) = self.bias.map(|bias| &bias[column..][..length]) {
            for_each_vector!(y, offset => *y += load(simd, bias, offset));
        }
        if let Some(dropout) = self.dropout {
            for_each_vector!(y, offset => *y *= compute_factors(simd, dropout, index + offset, 1));
        }
        if let Some(Slice::F32(skip)) = self.skip {
            let skip = &skip[index..][..length];
            for_each_vector!(y, offset => *y += load(simd, skip, offset));
        } else if let Some(Slice::Bf16(skip)) = self.skip {
            let skip = bytemuck::cast_slice(&skip[index..][..length]);
            for_each_vector!(y, offset => *y += load_bf16(simd, skip, offset));
        }
        if let Some(relu_mask) = relu_mask {
            for_each_vector!(y, offset => ReluMask::record_signs(*y, relu_mask, offset));
        }
        if self.relu {
            for_each_vector!(y, _offset => *y = relu(*y));
        }
        for_each_vector!(y, offset => store(*y, values, offset));
    }
}

/// Propagates `dy`, `[rows, column_count]`, through a ReLU and a dropout, in place. Returns its
/// column sums, which are the bias's gradient, if `needs_sums`.
pub fn backward(
    dy: &mut [f32],
    column_count: usize,
    relu_mask: Option<&ReluMask>,
    dropout: Option<DropoutMask>,
    needs_sums: bool,
) -> Vec<f32> {
    let changes_dy = relu_mask.is_some() || dropout.is_some();
    if !changes_dy && !needs_sums {
        return Vec::new();
    }
    let rows_per_chunk = count_rows_per_chunk(column_count);
    let process_chunk = |(chunk_index, chunk): (usize, &mut [f32])| {
        let mut column_sums = vec![0.0; if needs_sums { column_count } else { 0 }];
        let (sums, first_row) = (&mut column_sums[..], chunk_index * rows_per_chunk);
        vectorise!(simd => for (row, dy) in (first_row..).zip(chunk.chunks_mut(column_count)) {
            let relu_mask = relu_mask.map(|mask| mask.get_row(row, 0));
            for offset in vector_offsets(dy.len()) {
                let mut gradient = load(simd, dy, offset);
                if let Some(relu_mask) = relu_mask {
                    gradient = ReluMask::mask_gradient(gradient, relu_mask, offset);
                }
                if let Some(dropout) = dropout {
                    gradient *= compute_factors(simd, dropout, row * column_count + offset, 1);
                }
                if changes_dy {
                    store(gradient, dy, offset);
                }
                if needs_sums {
                    accumulate(gradient, sums, offset);
                }
            }
        });
        column_sums
    };
    let chunks = dy.par_chunks_mut(rows_per_chunk * column_count);
    sum_buffers(chunks.enumerate().map(process_chunk).collect())
}

//! One operand of a GEMM, and how it is packed into the layouts that the microkernels read.

use super::bf16::{convert_rows_to_bf16, interleave_rows};
use super::data_type::DataType;
use super::matrix::Matrix;
use super::microkernel::{Rhs, get_panel_width};
use crate::cpu::buffer::{allocate_uninit, with_scratch};
use crate::cpu::chunks::split_range;
use crate::cpu::simd::{LANES, load, pad_stride, store, transpose, vector_offsets, vectorise};
use rayon::prelude::*;
use std::ops::Range;

/// A matrix, seen as vectors along the depth: its rows or its columns. Each element of the GEMM's
/// output is the dot product of one vector of each operand.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    matrix: &'a dyn Matrix,
    /// With bf16, each element of `matrix` is a word of two neighbours in a row.
    storage_type: DataType,
    /// Whether the vectors are the rows.
    pub(super) is_depth_contiguous: bool,
}

impl<'a> Operand<'a> {
    /// Takes `matrix` as `[vectors, depth]`.
    pub fn from_rows(matrix: &'a dyn Matrix) -> Self {
        Self { matrix, storage_type: DataType::F32, is_depth_contiguous: true }
    }

    /// Takes `matrix` as `[depth, vectors]`.
    pub fn from_columns(matrix: &'a dyn Matrix) -> Self {
        Self { is_depth_contiguous: false, ..Self::from_rows(matrix) }
    }

    /// An operand that is stored in bf16 needs a GEMM that computes in bf16.
    pub fn with_storage_type(self, storage_type: DataType) -> Self {
        Self { storage_type, ..self }
    }

    /// Returns `[vector_count, depth]`.
    pub fn get_shape(self) -> [usize; 2] {
        let [row_count, row_words] = self.matrix.get_shape();
        let row_length =
            if self.storage_type == DataType::Bf16 { 2 * row_words } else { row_words };
        if self.is_depth_contiguous { [row_count, row_length] } else { [row_length, row_count] }
    }

    /// Returns the length of the scratch memory for reading a block of the matrix.
    pub fn get_scratch_length(row_count: usize, column_count: usize) -> usize {
        2 * row_count * pad_stride(column_count)
    }

    fn view_block<'b>(
        &'b self,
        rows: Range<usize>,
        columns: &Range<usize>,
        scratch: &'b mut [f32],
    ) -> (&'b [f32], usize) {
        let [start, end] =
            [columns.start, columns.end].map(|column| self.storage_type.count_words(column));
        self.matrix.view_block(rows, start..end, scratch)
    }

    /// Returns `vectors`, which must be rows, as words of `compute_type`, with their stride.
    pub(super) fn read_rows<'b>(
        &'b self,
        [vectors, depth]: [Range<usize>; 2],
        compute_type: DataType,
        scratch: &'b mut [f32],
    ) -> (&'b [f32], usize) {
        let (scratch, converted) = scratch.split_at_mut(scratch.len() / 2 / LANES * LANES);
        let block = self.view_block(vectors.clone(), &depth, scratch);
        if self.storage_type == compute_type {
            return block;
        }
        let stride = pad_stride(compute_type.count_words(depth.len()));
        convert_rows_to_bf16(block, (converted, stride), vectors.len(), depth.len());
        (converted, stride)
    }

    /// Returns `vectors` in panels: in place if the matrix is as narrow as one, or else in
    /// `packed`.
    pub(super) fn read_panels<'b>(
        &'b self,
        [vectors, depth]: [Range<usize>; 2],
        panel_width: usize,
        compute_type: DataType,
        [packed, scratch]: [&'b mut [f32]; 2],
    ) -> Rhs<'b> {
        let width = self.matrix.get_shape()[1];
        let has_panel_layout = !self.is_depth_contiguous
            && compute_type == DataType::F32
            && width <= 4 * LANES
            && width.is_multiple_of(LANES);
        if let Some(values) = self.matrix.as_slice().filter(|_| has_panel_layout) {
            let values = &values[depth.start * width + vectors.start..];
            return Rhs { values, stride: width, panel_stride: panel_width };
        }
        let panel_stride = panel_width * compute_type.count_words(depth.len());
        self.pack_panels([vectors, depth], panel_width, compute_type, [packed, scratch]);
        Rhs { values: packed, stride: panel_width, panel_stride }
    }

    /// Writes `vectors` to `packed` as `[panels, words of depth, panel_width]`. The last panel is
    /// zero-padded to a multiple of [`LANES`].
    pub fn pack_panels(
        &self,
        [vectors, depth]: [Range<usize>; 2],
        panel_width: usize,
        compute_type: DataType,
        [packed, scratch]: [&mut [f32]; 2],
    ) {
        let (word_count, width) = (compute_type.count_words(depth.len()), vectors.len());
        let panel_stride = panel_width * word_count;
        if self.is_depth_contiguous {
            if !width.is_multiple_of(LANES) {
                packed[width / panel_width * panel_stride..][..panel_stride].fill(0.0);
            }
            for (offset, rows) in vector_offsets(width).zip(split_range(vectors, LANES)) {
                let start = offset / panel_width * panel_stride + offset % panel_width;
                let row_count = rows.len();
                let source = self.read_rows([rows, depth.clone()], compute_type, scratch);
                transpose(source, (&mut packed[start..], panel_width), row_count, word_count);
            }
            return;
        }
        for (first_row, rows) in vector_offsets(depth.len()).zip(split_range(depth, LANES)) {
            let row_count = rows.len();
            let packed = &mut packed[compute_type.count_words(first_row) * panel_width..];
            let (source, stride) = self.view_block(rows, &vectors, scratch);
            if compute_type == DataType::Bf16 {
                let panels = (packed, [panel_width, panel_stride]);
                interleave_rows((source, stride), self.storage_type, [row_count, width], panels);
                continue;
            }
            vectorise!(simd => for row in 0..row_count {
                let source = &source[row * stride..][..width];
                for (panel, source) in source.chunks(panel_width).enumerate() {
                    let start = (panel * word_count + row) * panel_width;
                    for offset in vector_offsets(source.len()) {
                        store(load(simd, source, offset), packed, start + offset);
                    }
                }
            });
        }
    }

    /// Packs the whole operand as `B`, for reuse in many GEMMs.
    pub fn pack_all(&self, compute_type: DataType) -> Vec<f32> {
        let [vector_count, depth] = self.get_shape();
        let panel_width = get_panel_width(vector_count);
        let panel_stride = compute_type.count_words(depth) * panel_width;
        let mut packed = allocate_uninit(vector_count.div_ceil(panel_width) * panel_stride);
        packed.par_chunks_mut(panel_stride).enumerate().for_each(|(index, panel)| {
            let vectors = index * panel_width..vector_count.min((index + 1) * panel_width);
            with_scratch([Self::get_scratch_length(LANES, depth.max(panel_width))], |[scratch]| {
                self.pack_panels([vectors, 0..depth], panel_width, compute_type, [panel, scratch])
            });
        });
        packed
    }
}

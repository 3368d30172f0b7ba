//! A convolution's operands as matrices that are never materialised.

use crate::cpu::gemm::Matrix;
use crate::cpu::simd::{LANES, load, splat, store, vector_offsets, vectorise};
use detr_core::Size;
use std::ops::Range;

/// The im2col matrix: `[output locations, kernel positions * channels]`.
pub struct Patches<'a> {
    /// `[batch, input height, input width, channels]`.
    values: &'a [f32],
    input_size: Size,
    channel_count: usize,
    output_size: Size,
    stride: usize,
    spans: Vec<Span>,
}

/// Consecutive kernel positions whose inputs are adjacent in memory, and so are copied together.
struct Span {
    y_offset: isize,
    x_offset: isize,
    position_count: usize,
}

impl<'a> Patches<'a> {
    /// `offsets` are each kernel position's `(y, x)`, relative to `stride` times the output
    /// location.
    pub fn new(
        values: &'a [f32],
        (input_size, channel_count): (Size, usize),
        (output_size, stride): (Size, usize),
        offsets: impl Iterator<Item = (isize, isize)>,
    ) -> Self {
        let mut spans: Vec<Span> = Vec::new();
        for (y_offset, x_offset) in offsets {
            match spans.last_mut() {
                Some(span)
                    if span.y_offset == y_offset
                        && span.x_offset + span.position_count as isize == x_offset =>
                {
                    span.position_count += 1
                }
                _ => spans.push(Span { y_offset, x_offset, position_count: 1 }),
            }
        }
        Self { values, input_size, channel_count, output_size, stride, spans }
    }
}

impl Matrix for Patches<'_> {
    fn get_shape(&self) -> [usize; 2] {
        let batch_size = self.values.len() / (self.input_size.area() * self.channel_count);
        let position_count: usize = self.spans.iter().map(|span| span.position_count).sum();
        [batch_size * self.output_size.area(), position_count * self.channel_count]
    }

    fn copy_block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        destination: &mut [f32],
        stride: usize,
    ) {
        let Self { input_size, channel_count, output_size: Size { width, height }, .. } = *self;
        let (scanline_length, step) =
            (input_size.width * channel_count, self.stride * channel_count);
        let mut span_end = 0;
        for span in &self.spans {
            let span_start = span_end;
            span_end += span.position_count * channel_count;
            let overlap = span_start.max(columns.start)..span_end.min(columns.end);
            if overlap.is_empty() {
                continue;
            }
            let shift =
                span.x_offset * channel_count as isize + (overlap.start - span_start) as isize;
            // All locations in one scanline of the output read the same scanline of the input.
            for scanline in rows.start / width..rows.end.div_ceil(width) {
                let first_row = scanline * width;
                let scanline_rows = rows.start.max(first_row)..rows.end.min(first_row + width);
                let image = scanline / height;
                let y = (scanline % height * self.stride).wrapping_add_signed(span.y_offset);
                let source = if y < input_size.height {
                    &self.values[(image * input_size.height + y) * scanline_length..]
                        [..scanline_length]
                } else {
                    &[]
                };
                let source_start = ((scanline_rows.start - first_row) * step) as isize + shift;
                let start =
                    (scanline_rows.start - rows.start) * stride + overlap.start - columns.start;
                copy_spans(
                    (source, source_start, step),
                    (&mut destination[start..], stride),
                    scanline_rows.len(),
                    overlap.len(),
                );
            }
        }
    }
}

/// Copies `row_count` spans of `length` values, which begin at `start` and are `step` apart, to
/// rows that are `stride` apart. Values beyond either end of `scanline` are zeros.
fn copy_spans(
    (scanline, start, step): (&[f32], isize, usize),
    (destination, stride): (&mut [f32], usize),
    row_count: usize,
    length: usize,
) {
    vectorise!(simd => for row_index in 0..row_count {
        let start = start + (row_index * step) as isize;
        let row = &mut destination[row_index * stride..][..length];
        let padded_length = length.next_multiple_of(LANES);
        let span = scanline.get(start as usize..).and_then(|tail| tail.get(..padded_length));
        if let Some(span) = span {
            let (vectors, tail) = row.as_chunks_mut::<LANES>();
            for (destination, source) in vectors.iter_mut().zip(span.as_chunks::<LANES>().0) {
                store(load(simd, source, 0), destination, 0);
            }
            store(load(simd, span, span.len() - LANES), tail, 0);
            continue;
        }
        // Loads return zeros past the scanline's end, so only the left padding is written here.
        let padding = start.min(0).unsigned_abs().min(length);
        for offset in vector_offsets(padding) {
            store(splat(simd, 0.0), row, offset);
        }
        let source = scanline.get(start.max(0) as usize..).unwrap_or_default();
        let row = &mut row[padding..];
        for offset in vector_offsets(row.len()) {
            store(load(simd, source, offset), row, offset);
        }
    })
}

/// The weight of the transposed convolution: `[selected kernel positions * out_channels,
/// in_channels]`, with each output channel multiplied by its `scale`.
pub struct TransposedWeight<'a> {
    /// `[out_channels, all kernel positions, in_channels]`.
    pub values: &'a [f32],
    pub out_channels: usize,
    pub in_channels: usize,
    pub kernel_positions: &'a [usize],
    pub scale: Option<&'a [f32]>,
}

impl Matrix for TransposedWeight<'_> {
    fn get_shape(&self) -> [usize; 2] {
        [self.kernel_positions.len() * self.out_channels, self.in_channels]
    }

    fn copy_block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        destination: &mut [f32],
        stride: usize,
    ) {
        let Self { values, out_channels, in_channels, kernel_positions, scale } = *self;
        let patch_length = values.len() / out_channels;
        vectorise!(simd => for (row, destination) in rows.zip(destination.chunks_mut(stride)) {
            let (position, channel) = (kernel_positions[row / out_channels], row % out_channels);
            let source = &values[channel * patch_length + position * in_channels + columns.start..];
            let scale = scale.map_or(1.0, |scale| scale[channel]);
            for offset in vector_offsets(columns.len()) {
                store(load(simd, source, offset) * scale, destination, offset);
            }
        })
    }
}

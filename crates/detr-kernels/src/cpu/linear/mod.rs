//! Linear layers and convolutions, with a fused epilogue.
//!
//! A convolution is a linear layer over im2col patches, so both are one GEMM. Most 3x3 convolutions
//! use Winograd's algorithm instead.

mod backward;
mod epilogue;
mod im2col;
mod relu_mask;
mod weight_cache;

pub use epilogue::Epilogue;
pub use relu_mask::ReluMask;
pub use weight_cache::{WeightCache, invalidate_cached_weight};

use super::bf16::{self, Buffer, DataType, Slice};
use super::gemm::{Block, Dense, Gemm, MAX_BF16_OUTPUT_DEPTH, Matrix, Operand};
use super::simd::LANES;
use super::winograd::{self, Tiling, is_winograd_faster};
use crate::descriptors::Window;
use crate::error::{Result, check_length, count_elements};
use crate::runtime::{Precision, has_bf16};
use detr_core::Size;
use epilogue::EpilogueKernel;
use im2col::Patches;
use std::fmt;
use std::sync::Arc;
use weight_cache::WeightLayout;

/// A GEMM below both of these limits stays in f32. Most of those over the object queries do: they
/// cost little, and determine the model's outputs.
const MIN_BF16_ROWS: usize = 256;
const MIN_BF16_MULTIPLY_ADDS: usize = 1 << 23;

/// Returns whether large layers compute in bf16 at `precision` on this processor.
pub fn uses_bf16(precision: Precision) -> bool {
    precision == Precision::Bf16 && has_bf16()
}

/// The shapes and the algorithm of one call of a linear layer or a convolution, for both passes.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// `None` for a linear layer.
    convolution: Option<Convolution>,
    /// The output's rows: its tokens or locations, over the whole batch.
    row_count: usize,
    in_channels: usize,
    out_channels: usize,
    /// The length of one output channel's weights: `kernel_size² * in_channels`.
    patch_length: usize,
    compute_type: DataType,
}

#[derive(Clone, Copy, Debug)]
struct Convolution {
    window: Window,
    batch_size: usize,
    input_size: Size,
}

/// What [`Layer::forward`] may reuse, record and return.
#[derive(Clone, Copy, Default)]
pub struct ForwardOptions<'a> {
    /// Holds the packed weight between calls. It must always be used with the same weight.
    pub weight_cache: Option<&'a WeightCache>,
    /// Receives the signs of the ReLU's inputs, for [`Layer::backward_epilogue`].
    pub relu_mask: Option<&'a ReluMask>,
    /// Whether a layer that computes in bf16 may return bf16.
    pub allows_bf16_output: bool,
}

impl Layer {
    /// Describes a linear layer: `x` is `[row_count, in_channels]`, the weight is
    /// `[out_channels, in_channels]`, and `y` is `[row_count, out_channels]`.
    pub fn linear(
        row_count: usize,
        [in_channels, out_channels]: [usize; 2],
        precision: Precision,
    ) -> Result<Self> {
        count_elements("x", &[row_count, in_channels])?;
        count_elements("y", &[row_count, out_channels])?;
        let weight_length = count_elements("weight", &[out_channels, in_channels])?;
        let is_large = row_count >= MIN_BF16_ROWS
            || row_count.saturating_mul(weight_length) >= MIN_BF16_MULTIPLY_ADDS;
        let is_bf16 = uses_bf16(precision) && is_large && out_channels >= LANES;
        Ok(Self {
            convolution: None,
            row_count,
            in_channels,
            out_channels,
            patch_length: in_channels,
            compute_type: select_data_type(is_bf16),
        })
    }

    /// Describes a convolution: `x` is `[batch, height, width, in_channels]`, the weight is
    /// `[out_channels, kernel_size, kernel_size, in_channels]`, and `y` is
    /// `[batch, output height, output width, out_channels]`.
    pub fn conv2d(
        input_shape: [usize; 4],
        out_channels: usize,
        window: Window,
        precision: Precision,
    ) -> Result<Self> {
        window.validate()?;
        count_elements("x", &input_shape)?;
        let [batch_size, height, width, in_channels] = input_shape;
        let input_size = Size { width, height };
        let row_count = batch_size * window.get_output_size(input_size).area();
        let patch_length =
            count_elements("weight", &[window.kernel_size, window.kernel_size, in_channels])?;
        Ok(Self {
            convolution: Some(Convolution { window, batch_size, input_size }),
            in_channels,
            ..Self::linear(row_count, [patch_length, out_channels], precision)?
        })
    }

    /// Returns the multiply-adds of the forward pass, as a direct convolution would do them.
    pub fn count_multiply_adds(&self) -> usize {
        self.row_count * self.out_channels * self.patch_length
    }

    /// Returns whether the layer uses Winograd's algorithm. That always reads `x` in f32, and is
    /// still faster than a direct convolution in bf16.
    pub fn uses_winograd(&self) -> bool {
        self.get_winograd_tiling().is_some()
    }

    /// Returns the data type in which to save `x` for [`Layer::compute_weight_gradient`].
    pub fn get_saved_input_type(&self) -> DataType {
        select_data_type(self.compute_type == DataType::Bf16 && self.in_channels.is_multiple_of(2))
    }

    /// Returns `y = epilogue(x Wᵀ)`, or `epilogue(conv(x))`. It is f32 unless `options` allow bf16.
    pub fn forward(
        &self,
        x: Slice,
        weight: &[f32],
        epilogue: Epilogue,
        options: ForwardOptions,
    ) -> Result<Buffer> {
        self.check_input(x)?;
        self.check_weight(weight)?;
        let converted_x = x.convert_to(self.select_input_type(x))?;
        let x = converted_x.as_ref().map_or(x, Buffer::as_slice);
        let epilogue = EpilogueKernel::new(epilogue, self.get_output_shape(), options.relu_mask)?;
        let epilogue = &|top, left, block: &mut Block| epilogue.apply(top, left, block);

        let weight_matrix = Dense { values: weight, column_count: self.patch_length };
        let weight_rows = Operand::from_rows(&weight_matrix);
        let get_cached = |layout, pack: &dyn Fn() -> Vec<f32>| {
            options.weight_cache?.get_or_pack(weight_matrix, layout, pack)
        };
        if let Some(tiling) = self.get_winograd_tiling() {
            let transform = || winograd::transform_weights(weight_rows);
            let points = get_cached(WeightLayout::Winograd, &transform);
            let points = points.unwrap_or_else(|| Arc::new(transform()));
            let weights = (&points[..], self.out_channels);
            return Ok(Buffer::F32(winograd::convolve(
                tiling,
                x.as_words()?,
                weights,
                None,
                epilogue,
            )));
        }

        let Self { compute_type, .. } = *self;
        let packed_weight =
            get_cached(WeightLayout::Panels(compute_type), &|| weight_rows.pack_all(compute_type));
        let patches = self.view_patches(x)?;
        let gemm = Gemm {
            a: Operand::from_rows(&*patches).with_storage_type(x.get_data_type()),
            b: weight_rows,
            packed_b: packed_weight.as_deref().map(Vec::as_slice),
            compute_type,
        };
        let returns_bf16 = options.allows_bf16_output
            && compute_type == DataType::Bf16
            && self.out_channels.is_multiple_of(LANES)
            && self.patch_length <= MAX_BF16_OUTPUT_DEPTH;
        Ok(if returns_bf16 {
            let length = self.row_count * self.out_channels;
            Buffer::Bf16(bf16::allocate_with(length, |words| gemm.compute_bf16(words, epilogue)))
        } else {
            Buffer::F32(gemm.compute(None, epilogue))
        })
    }

    /// Returns `[tokens or locations, out_channels]`, over the whole batch.
    pub fn get_output_shape(&self) -> [usize; 2] {
        [self.row_count, self.out_channels]
    }

    /// Returns `[tokens or locations, in_channels]`.
    fn get_input_shape(&self) -> [usize; 2] {
        let count_locations =
            |Convolution { batch_size, input_size, .. }| batch_size * input_size.area();
        [self.convolution.map_or(self.row_count, count_locations), self.in_channels]
    }

    fn check_input(&self, x: Slice) -> Result<()> {
        check_length("x", x.count_elements(), &self.get_input_shape())
    }

    fn check_weight(&self, weight: &[f32]) -> Result<()> {
        check_length("weight", weight.len(), &[self.out_channels, self.patch_length])
    }

    fn get_winograd_tiling(&self) -> Option<Tiling> {
        let Convolution { window, batch_size, input_size } = self.convolution?;
        is_winograd_faster(window, input_size.area(), [self.in_channels, self.out_channels])
            .then_some(Tiling { batch_size, size: input_size, dilation: window.dilation })
    }

    fn can_read_bf16(&self) -> bool {
        self.get_saved_input_type() == DataType::Bf16 && !self.uses_winograd()
    }

    /// Returns the data type in which the forward pass reads `x`. A bf16 GEMM converts f32 values
    /// as it packs them, which repeats work if patches overlap.
    fn select_input_type(&self, x: Slice) -> DataType {
        let has_overlap = self.patch_length > self.in_channels;
        select_data_type(
            self.can_read_bf16() && (has_overlap || x.get_data_type() == DataType::Bf16),
        )
    }

    /// Returns `x` as a `[row_count, patch_length]` matrix, without copying it.
    fn view_patches<'a>(&self, x: Slice<'a>) -> Result<Box<dyn Matrix + 'a>> {
        let (values, channel_words) =
            (x.as_words()?, x.get_data_type().count_words(self.in_channels));
        let Some(Convolution { window, input_size, .. }) = self.convolution else {
            return Ok(Box::new(Dense { values, column_count: channel_words }));
        };
        let output = (window.get_output_size(input_size), window.stride);
        Ok(Box::new(Patches::new(
            values,
            (input_size, channel_words),
            output,
            window.get_offsets(),
        )))
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row_count, in_channels, out_channels, .. } = self;
        let window = self.convolution.map_or(Window::new(1, 1), |convolution| convolution.window);
        let (side, stride) = (window.kernel_size, window.stride);
        write!(
            formatter,
            "{side}x{side}/{stride}, {row_count} rows, {in_channels} to {out_channels}"
        )
    }
}

fn select_data_type(is_bf16: bool) -> DataType {
    if is_bf16 { DataType::Bf16 } else { DataType::F32 }
}

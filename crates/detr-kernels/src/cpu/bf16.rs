//! Activations in bf16, which take half the memory. Only linear layers and convolutions read and
//! write them.

use super::buffer::allocate_uninit;
use super::chunks::CHUNK_LENGTH;
use super::gemm::convert_rows_to_bf16;
use super::simd::{LANES, vectorise};
use crate::error::{ArgumentError, Result, ensure};
use crate::runtime::has_bf16;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use half::bf16;
use rayon::prelude::*;

pub use super::gemm::DataType;

/// Borrowed activations of either data type.
#[derive(Clone, Copy, Debug)]
pub enum Slice<'a> {
    /// f32 values.
    F32(&'a [f32]),
    /// bf16 values. A kernel reads them in pairs, so they are even in number and aligned to 4
    /// bytes.
    Bf16(&'a [bf16]),
}

/// Owned activations of either data type.
#[derive(Clone, Debug)]
pub enum Buffer {
    /// f32 values.
    F32(Vec<f32>),
    /// bf16 values.
    Bf16(Vec<bf16>),
}

impl<'a> From<&'a [f32]> for Slice<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::F32(values)
    }
}

impl<'a> Slice<'a> {
    /// Returns the data type of the values.
    pub fn get_data_type(self) -> DataType {
        match self {
            Self::F32(_) => DataType::F32,
            Self::Bf16(_) => DataType::Bf16,
        }
    }

    /// Returns a copy of the values in `data_type`, or `None` if they already have it.
    ///
    /// # Errors
    ///
    /// A conversion to bf16 needs an even number of values, and [`has_bf16`].
    pub fn convert_to(self, data_type: DataType) -> Result<Option<Buffer>> {
        Ok(match (self, data_type) {
            (Self::F32(values), DataType::Bf16) => Some(Buffer::Bf16(convert_to_bf16(values)?)),
            (Self::Bf16(values), DataType::F32) => Some(Buffer::F32(convert_to_f32(values))),
            _ => None,
        })
    }

    pub(super) fn count_elements(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    /// Returns the memory as 32-bit words, each of one f32 or two bf16 values.
    pub(super) fn as_words(self) -> Result<&'a [f32]> {
        match self {
            Self::F32(values) => Ok(values),
            Self::Bf16(values) => bytemuck::try_cast_slice(values).map_err(|_| {
                ArgumentError(format!(
                    "a bf16 slice must have an even length and be aligned to 4 bytes, got length {} at {:p}",
                    values.len(),
                    values.as_ptr()
                ))
            }),
        }
    }
}

impl Buffer {
    /// Borrows the values.
    pub fn as_slice(&self) -> Slice<'_> {
        match self {
            Self::F32(values) => Slice::F32(values),
            Self::Bf16(values) => Slice::Bf16(values),
        }
    }

    /// Returns the values in f32.
    pub fn into_f32(self) -> Vec<f32> {
        match self {
            Self::F32(values) => values,
            Self::Bf16(values) => convert_to_f32(&values),
        }
    }
}

/// Returns an even number of values, which `fill` must write as 32-bit words.
pub(super) fn allocate_with(length: usize, fill: impl FnOnce(&mut [f32])) -> Vec<bf16> {
    let mut values = allocate_uninit(length);
    fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// Rounds an even number of `values` to the nearest bf16. It needs [`has_bf16`].
pub fn convert_to_bf16(values: &[f32]) -> Result<Vec<bf16>> {
    let length = values.len();
    ensure!(
        length > 0 && length.is_multiple_of(2),
        "the length of `values` must be even and positive, got {length}"
    );
    ensure!(has_bf16(), "the conversion to bf16 needs a processor with AVX512-BF16");
    Ok(allocate_with(length, |words| {
        let chunks = values.par_chunks(2 * CHUNK_LENGTH).zip(words.par_chunks_mut(CHUNK_LENGTH));
        chunks.for_each(|(source, destination)| {
            convert_rows_to_bf16((source, 0), (destination, 0), 1, source.len())
        });
    }))
}

pub(super) fn convert_to_f32(values: &[bf16]) -> Vec<f32> {
    let mut converted = allocate_uninit::<f32>(values.len());
    let sources = bytemuck::cast_slice(values).par_chunks(CHUNK_LENGTH);
    sources.zip(converted.par_chunks_mut(CHUNK_LENGTH)).for_each(|(source, destination)| {
        vectorise!(_ => for (value, &bits) in destination.iter_mut().zip(source) {
            *value = widen_bits(bits);
        })
    });
    converted
}

#[inline(always)]
fn widen_bits(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Returns the whole vector of bf16 values at `offset`, in f32.
#[inline(always)]
#[rustfmt::skip]
pub(super) fn load_bf16<S: Simd>(simd: S, bits: &[u16], offset: usize) -> f32x16<S> {
    let bits = &bits[offset..][..LANES];
    f32x16::load_array(simd, std::array::from_fn(#[inline(always)] |lane| widen_bits(bits[lane])))
}

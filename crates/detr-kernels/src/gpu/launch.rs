//! Kernel launches, and the encoding of their parameters. See `kernels/common.cuh`.

use super::Gpu;
use crate::descriptors::DropoutMask;
use candle_core::{DType, Result, Tensor, bail};

pub const BLOCK_SIZE: usize = 256;
pub const WARP_SIZE: usize = 32;
/// Kernels loop over the grid, so more blocks would only add scheduling work.
const MAX_BLOCK_COUNT: usize = 1 << 14;
/// Kernels use 32-bit indices.
const MAX_INDEX: usize = i32::MAX as usize;
/// The number of blocks that fills a large GPU.
const FULL_BLOCK_COUNT: usize = 1024;

/// One or more fields of a kernel's parameter struct.
pub trait Parameter {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()>;
}

/// A null tensor.
pub const NULL: Option<Tensor> = None;

impl Parameter for Tensor {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        if self.elem_count() / 8 > MAX_INDEX {
            bail!("shape {:?} is too large for a GPU kernel; lower the batch size", self.shape());
        }
        words.push(gpu.driver.get_address(self)? | u64::from(self.dtype() == DType::BF16));
        Ok(())
    }
}

impl Parameter for Option<Tensor> {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        self.as_ref().encode(gpu, words)
    }
}

impl Parameter for Option<&Tensor> {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        self.map_or(&0usize as &dyn Parameter, |tensor| tensor).encode(gpu, words)
    }
}

impl Parameter for usize {
    fn encode(&self, _: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        words.push(*self as u64);
        Ok(())
    }
}

impl Parameter for f64 {
    fn encode(&self, _: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        words.push(self.to_bits());
        Ok(())
    }
}

impl Parameter for Option<DropoutMask> {
    fn encode(&self, _: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        words.extend(self.map_or([0, 0], |dropout| {
            let scale_bits = u64::from(dropout.scale.to_bits());
            [dropout.seed.0, u64::from(dropout.threshold) | scale_bits << 32]
        }));
        Ok(())
    }
}

impl<T: Parameter, const N: usize> Parameter for [T; N] {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        self.iter().try_for_each(|parameter| parameter.encode(gpu, words))
    }
}

/// The number of values that a thread loads at once: 8 or 1.
#[derive(Clone, Copy)]
pub struct VectorWidth(pub usize);

impl VectorWidth {
    /// The widest vector that divides all these lengths.
    pub fn dividing(lengths: &[usize]) -> Self {
        Self(if lengths.iter().all(|length| length.is_multiple_of(8)) { 8 } else { 1 })
    }

    pub fn count_vectors(self, tensor: &Tensor) -> usize {
        tensor.elem_count() / self.0
    }

    /// The name of this variant of a `VECTOR_KERNEL`.
    pub fn select_kernel(self, name: &str) -> String {
        [name, if self.0 == 8 { "_x8" } else { "_x1" }].concat()
    }
}

/// The layout of column sums over `[matrix_count, row_count, row_length]` vectors.
#[derive(Clone, Copy)]
pub struct ColumnReduction {
    /// The fields of the struct of this name in `common.cuh`.
    pub fields: [usize; 4],
    pub thread_count: usize,
}

impl ColumnReduction {
    pub fn new(matrix_count: usize, row_count: usize, row_length: usize) -> Result<Self> {
        check_index(matrix_count * row_count * row_length)?;
        let tile_width = row_length.min(WARP_SIZE);
        let tile_count = matrix_count * row_length.div_ceil(tile_width);
        // Each chunk costs an atomic addition for each channel.
        let chunk_count = row_count
            .div_ceil(2 * (BLOCK_SIZE / tile_width))
            .min((FULL_BLOCK_COUNT / 2).div_ceil(tile_count));
        let fields = [matrix_count, row_count, row_length, chunk_count];
        Ok(Self { fields, thread_count: tile_count * chunk_count * BLOCK_SIZE })
    }
}

impl Gpu {
    /// Runs a kernel that has work for `thread_count` threads.
    pub(super) fn launch(
        &self,
        name: &str,
        thread_count: usize,
        parameters: &[&dyn Parameter],
    ) -> Result<()> {
        check_index(thread_count)?;
        let mut words = Vec::with_capacity(24);
        self.encode_parameters(parameters, &mut words)?;
        self.context.counters.count_launch();
        self.driver.launch_kernel(
            name,
            thread_count.div_ceil(BLOCK_SIZE).clamp(1, MAX_BLOCK_COUNT),
            &words,
        )
    }

    pub(super) fn encode_parameters(
        &self,
        parameters: &[&dyn Parameter],
        words: &mut Vec<u64>,
    ) -> Result<()> {
        parameters.iter().try_for_each(|parameter| parameter.encode(self, words))
    }
}

fn check_index(count: usize) -> Result<()> {
    if count > MAX_INDEX {
        bail!("a GPU kernel takes at most {MAX_INDEX} indices, got {count}; lower the batch size");
    }
    Ok(())
}

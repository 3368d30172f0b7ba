//! Copies that change a tensor's dtype or row length, or scale its rows.

use super::Gpu;
use super::launch::{Parameter, VectorWidth};
use candle_core::{Result, Tensor};

/// `output[row] = input[row] * row_scales[row]`, truncated or zero-padded to the output's row length.
pub struct Conversion {
    pub output: Tensor,
    pub input: Tensor,
    pub width: VectorWidth,
    row_scales: Option<Tensor>,
    row_count: usize,
}

impl Conversion {
    pub fn new(output: &Tensor, input: &Tensor, row_count: usize) -> Self {
        let width = VectorWidth::dividing(&[output, input].map(|x| x.elem_count() / row_count));
        Self { output: output.detach(), input: input.detach(), width, row_scales: None, row_count }
    }

    /// `row_scales` is f32.
    pub fn with_row_scales(self, row_scales: Option<&Tensor>) -> Self {
        Self { row_scales: row_scales.map(Tensor::detach), ..self }
    }

    pub fn count_vectors(&self) -> usize {
        self.width.count_vectors(&self.output)
    }

    pub fn run(&self, gpu: &Gpu) -> Result<()> {
        gpu.launch(&self.width.select_kernel("convert"), self.count_vectors(), &[self])
    }
}

impl Parameter for Conversion {
    fn encode(&self, gpu: &Gpu, words: &mut Vec<u64>) -> Result<()> {
        let Self { output, input, width, row_scales, row_count } = self;
        let row_lengths = [output, input].map(|tensor| width.count_vectors(tensor) / row_count);
        gpu.encode_parameters(
            &[output, input, row_scales, &row_lengths, &self.count_vectors()],
            words,
        )
    }
}

//! What a GPU does for the ops, with the library calls described as plain values.

use crate::descriptors::Window;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor};
use detr_core::Size;

/// CUDA, or its emulation.
///
/// Work is queued on one stream, and only the methods that say so wait for it. Tensors are
/// contiguous, and the caller guarantees that every call stays within them.
pub trait Driver: Send + Sync {
    fn get_device(&self) -> &Device;

    /// Whether the GPU has compute capability 8.0 or later.
    fn supports_bf16_and_tf32(&self) -> bool;

    /// Returns uninitialised memory, aligned to at least 16 bytes.
    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<Storage>;

    /// Returns the highest memory use in bytes since the last call.
    fn take_peak_memory(&self) -> Result<usize>;

    /// Returns the address of the tensor's first value.
    fn get_address(&self, tensor: &Tensor) -> Result<u64>;

    /// Runs a kernel of `kernels.cu` in at most `block_count` blocks.
    fn launch_kernel(&self, name: &str, block_count: usize, parameters: &[u64]) -> Result<()>;

    fn run_matmul(&self, call: &Matmul, operands: MatmulOperands) -> Result<()>;

    /// Returns false, with the result unwritten, if none of cuDNN's algorithms can run the call.
    fn try_convolution(&self, call: &Convolution, operands: ConvolutionOperands) -> Result<bool>;

    /// Returns page-locked host memory, which is never freed.
    fn allocate_pinned(&self, byte_count: usize) -> Result<&'static mut [u8]>;

    /// Queues a copy from pinned memory, which must not change before the next synchronisation.
    fn queue_upload(&self, source: &[u8], destination: &Tensor) -> Result<()>;

    /// Queues a copy to pinned memory, which must not be used before the next synchronisation.
    fn queue_download(&self, source: &Tensor, destination: &mut [u8]) -> Result<()>;

    /// Copies pinned memory into a new u8 tensor on a second stream, and waits only for that copy.
    fn upload_concurrently(&self, source: &[u8]) -> Result<Tensor>;

    /// Waits for all queued work.
    fn synchronise(&self) -> Result<()>;
}

/// The dtype of a call's inputs, and how they are multiplied. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Math {
    F32,
    /// f32 inputs, rounded to 10 bits of mantissa for the tensor cores.
    Tf32,
    Bf16,
}

/// `D = relu(op(A) op(B) + C + bias)` in cuBLASLt's terms: dense and column-major, with D `m x n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub transposes_a: bool,
    pub transposes_b: bool,
    pub math: Math,
    pub has_relu: bool,
}

/// `c` and `bias` have the dtype of `d`, and `bias` has `m` values.
#[derive(Clone, Copy)]
pub struct MatmulOperands<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub c: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub d: &'a Tensor,
}

/// The operand that a convolution or a linear layer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    InputGradient,
    WeightGradient,
}

/// A cross-correlation in cuDNN's terms. Shapes are channels first, as its descriptors take them,
/// although all three tensors are channels last in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// Of x, w and y.
    pub shapes: [[usize; 4]; 3],
    pub padding: usize,
    pub stride: usize,
    pub dilation: usize,
    pub math: Math,
    pub direction: Direction,
}

/// x, w and y, or their gradients, all of one dtype.
#[derive(Clone, Copy)]
pub struct ConvolutionOperands<'a> {
    pub x: &'a Tensor,
    pub w: &'a Tensor,
    pub y: &'a Tensor,
    /// A bias and an optional skip. With them, the forward pass is `relu(conv + skip + bias)`.
    pub bias_and_skip: Option<(&'a Tensor, Option<&'a Tensor>)>,
}

impl Convolution {
    pub fn new(
        [batch_size, height, width, input_count]: [usize; 4],
        output_count: usize,
        window: Window,
        math: Math,
        direction: Direction,
    ) -> Self {
        let Window { kernel_size: size, stride, dilation } = window;
        let output = window.get_output_size(Size { width, height });
        let shapes = [
            [batch_size, input_count, height, width],
            [output_count, input_count, size, size],
            [batch_size, output_count, output.height, output.width],
        ];
        Self { shapes, padding: size / 2 * dilation, stride, dilation, math, direction }
    }
}

/// Runs the first of a library's ranked `algorithms` that works, and removes those that fail before
/// it. Returns the last error if none works, or `Ok(false)` if the list was empty.
#[cfg(any(feature = "cuda", test))]
pub fn run_first_working<A, E>(
    algorithms: &mut Vec<A>,
    mut run: impl FnMut(&A) -> std::result::Result<(), E>,
) -> std::result::Result<bool, E> {
    let mut outcome = Ok(false);
    while let Some(algorithm) = algorithms.first() {
        outcome = run(algorithm).map(|()| true);
        if outcome.is_ok() {
            break;
        }
        algorithms.remove(0);
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_size_matches_cudnn_formula() {
        for (size, stride, dilation) in [(7, 2, 1), (3, 1, 1), (3, 2, 1), (1, 2, 1), (3, 1, 2)] {
            for side in 1..40 {
                let window = Window { kernel_size: size, stride, dilation };
                let call =
                    Convolution::new([1, side, 9, 3], 4, window, Math::F32, Direction::Forward);
                let expected = 1 + (side + 2 * call.padding - ((size - 1) * dilation + 1)) / stride;
                assert_eq!(call.shapes[2][2], expected);
            }
        }
    }

    #[test]
    fn failing_algorithms_are_skipped_and_not_retried() {
        let (mut algorithms, mut attempts) = (vec![1, 2, 3, 4], Vec::new());
        for _ in 0..2 {
            let outcome = run_first_working(&mut algorithms, |&algorithm| {
                attempts.push(algorithm);
                if algorithm < 3 { Err(algorithm) } else { Ok(()) }
            });
            assert_eq!(outcome, Ok(true));
        }
        assert_eq!(attempts, [1, 2, 3, 3]);
        assert_eq!(run_first_working(&mut algorithms, |&algorithm| Err(algorithm)), Err(4));
        assert_eq!(run_first_working(&mut algorithms, |&algorithm| Err(algorithm)), Ok(false));
    }
}

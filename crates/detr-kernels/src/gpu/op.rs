//! A differentiable op whose operands have been checked.

use super::Gpu;
use super::gradient::GradientBuffer;
use candle_core::{DType, Result, Shape, Storage, Tensor};

type BackwardFn<const N: usize> =
    Box<dyn FnOnce(&Gpu, Tensor, [Option<GradientBuffer>; N]) -> Result<()> + Send>;

/// An op with `N` differentiable inputs that is ready to run.
pub struct Op<'a, const N: usize> {
    output: OutputLayout,
    forward: Box<dyn FnOnce(Tensor) -> Result<BackwardFn<N>> + 'a>,
}

/// The backward pass of an [`Op`], with the activations that it needs.
pub struct Backward<const N: usize> {
    output: OutputLayout,
    backward: BackwardFn<N>,
}

struct OutputLayout {
    gpu: Gpu,
    shape: Shape,
    dtype: DType,
}

impl<'a, const N: usize> Op<'a, N> {
    /// `forward` fills the output `y`, and returns the backward pass.
    pub(super) fn new<B>(
        gpu: &Gpu,
        (shape, dtype): (&[usize], DType),
        forward: impl FnOnce(Tensor) -> Result<B> + 'a,
    ) -> Self
    where
        B: FnOnce(&Gpu, Tensor, [Option<GradientBuffer>; N]) -> Result<()> + Send + 'static,
    {
        Self {
            output: OutputLayout { gpu: gpu.clone(), shape: shape.into(), dtype },
            forward: Box::new(|y| Ok(Box::new(forward(y)?))),
        }
    }

    /// Returns uninitialised memory for the output, and the output's shape.
    pub fn allocate_output(&self) -> Result<(Storage, Shape)> {
        let OutputLayout { gpu, shape, dtype } = &self.output;
        Ok((gpu.allocate_storage(shape, *dtype)?, shape.clone()))
    }

    /// Writes the output to `y`, a tensor over the memory of [`Op::allocate_output`].
    pub fn run_forward(self, y: Tensor) -> Result<Backward<N>> {
        let OutputLayout { gpu, shape, dtype } = &self.output;
        gpu.check_operand("y", &y, shape.elem_count(), *dtype)?;
        Ok(Backward { backward: (self.forward)(y)?, output: self.output })
    }
}

impl<const N: usize> Backward<N> {
    /// Takes the output's gradient `dy`, in f32 or bf16, and adds each input's gradient to its
    /// buffer. An input without a buffer needs no gradient.
    pub fn run(self, dy: &Tensor, gradients: [Option<GradientBuffer>; N]) -> Result<()> {
        let OutputLayout { gpu, shape, dtype } = &self.output;
        (self.backward)(gpu, gpu.convert_gradient(dy, shape, *dtype)?, gradients)
    }
}

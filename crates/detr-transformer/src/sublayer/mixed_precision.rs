//! Adapters between a plug-in, which computes in f32, and the layer around it, which may be in bf16.

use candle_core::{Result, Tensor, bail};
use detr_nn::ops::{self, Epilogue};

/// Calls `forward` on `x` in f32, and returns its output in the dtype of `x`. `name` describes
/// `forward` in the error for an output of another shape.
pub fn run_in_full_precision(
    name: &str,
    x: &Tensor,
    forward: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let y = forward(&ops::to_full_precision(x)?)?.contiguous()?;
    check_output_shape(name, &y, x)?;
    if y.dtype() == x.dtype() { Ok(y) } else { ops::to_compute_dtype(&y) }
}

/// Returns an error unless the `output` of the module `name` has the shape of its `input`.
pub fn check_output_shape(name: &str, output: &Tensor, input: &Tensor) -> Result<()> {
    if output.shape() != input.shape() {
        bail!("the {name} must return the shape {:?}, got {:?}", input.shape(), output.shape());
    }
    Ok(())
}

/// Computes `relu(dropout(y) + skip)` in separate ops. Each step is optional.
pub fn apply_epilogue(mut y: Tensor, epilogue: Epilogue) -> Result<Tensor> {
    if let Some(dropout) = epilogue.dropout {
        y = dropout.apply(&y)?;
    }
    if let Some(skip) = epilogue.skip {
        y = ops::add(skip, &y.contiguous()?)?;
    }
    if epilogue.relu { y.relu() } else { Ok(y) }
}

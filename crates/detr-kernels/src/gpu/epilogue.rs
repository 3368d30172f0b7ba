//! Bias, dropout, skip and ReLU, where a library call cannot apply them.

use super::Gpu;
use super::launch::{ColumnReduction, VectorWidth};
use crate::descriptors::DropoutMask;
use candle_core::{Result, Tensor};

/// The elementwise ops after a layer's bias: `relu(dropout(y) + skip)`, each part optional.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// Applied first.
    pub dropout: Option<DropoutMask>,
    /// A skip connection, of the output's shape and dtype.
    pub skip: Option<&'a Tensor>,
    /// Applied last.
    pub relu: bool,
}

impl Gpu {
    /// Writes `y = relu(dropout(x + bias) + skip)`, where `bias` repeats along `x`. `y` may be `x`.
    pub(super) fn run_epilogue(
        &self,
        y: &Tensor,
        x: &Tensor,
        bias: Option<&Tensor>,
        Epilogue { dropout, skip, relu }: Epilogue,
    ) -> Result<()> {
        if x.id() == y.id() && bias.or(skip).is_none() && dropout.is_none() && !relu {
            return Ok(());
        }
        let period = bias.unwrap_or(x);
        let width = VectorWidth::dividing(&[period.elem_count()]);
        let counts = [width.count_vectors(x), width.count_vectors(period), relu.into()];
        self.launch(
            &width.select_kernel("epilogue"),
            counts[0],
            &[y, x, &bias, &skip, &counts, &dropout],
        )
    }

    /// Returns `dy` through the ReLU that produced `relu_output` and through the dropout, and adds
    /// the result's column sums to `bias_gradient`.
    pub(super) fn run_epilogue_backward(
        &self,
        dy: Tensor,
        relu_output: Option<&Tensor>,
        dropout: Option<DropoutMask>,
        bias_gradient: Option<&Tensor>,
    ) -> Result<Tensor> {
        let changes_gradient = relu_output.is_some() || dropout.is_some();
        if !changes_gradient && bias_gradient.is_none() {
            return Ok(dy);
        }
        let dx = changes_gradient.then(|| self.allocate_like(&dy)).transpose()?;
        let row_length = bias_gradient.unwrap_or(&dy).elem_count();
        let width = VectorWidth::dividing(&[row_length]);
        let columns = ColumnReduction::new(1, dy.elem_count() / row_length, row_length / width.0)?;
        let (name, thread_count) = match bias_gradient {
            Some(_) => ("epilogue_backward_with_sums", columns.thread_count),
            None => ("epilogue_backward", width.count_vectors(&dy)),
        };
        self.launch(
            &width.select_kernel(name),
            thread_count,
            &[&dx, &dy, &relu_output, &bias_gradient, &columns.fields, &dropout],
        )?;
        Ok(dx.unwrap_or(dy))
    }
}

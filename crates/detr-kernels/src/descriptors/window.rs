use crate::error::{Result, ensure};
use detr_core::Size;

/// The square sliding window of a convolution or a pooling. Its padding is always
/// `dilation * (kernel_size / 2)`, so a stride of 1 preserves the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The side of the kernel: an odd number.
    pub kernel_size: usize,
    /// The distance between neighbouring windows.
    pub stride: usize,
    /// The distance between the locations that one window reads.
    pub dilation: usize,
}

impl Window {
    /// Returns a window without dilation.
    pub const fn new(kernel_size: usize, stride: usize) -> Self {
        Self { kernel_size, stride, dilation: 1 }
    }

    /// Checks that the kernel size is odd, and that no field is 0 or could overflow an index.
    pub fn validate(self) -> Result<()> {
        const MAX: usize = u16::MAX as usize;
        let is_in_range = |value| (1..=MAX).contains(&value);
        ensure!(
            self.kernel_size % 2 == 1
                && [self.kernel_size, self.stride, self.dilation].into_iter().all(is_in_range),
            "the kernel size must be odd, and every field between 1 and {MAX}, got {self:?}"
        );
        Ok(())
    }

    /// Returns the size of the output for an input of size `input`.
    ///
    /// # Panics
    ///
    /// If the stride is 0, which [`Window::validate`] rejects.
    pub fn get_output_size(self, input: Size) -> Size {
        Size::new(input.width.div_ceil(self.stride), input.height.div_ceil(self.stride))
    }

    /// Returns the `(y, x)` offset of each kernel position from the centre, in row-major order.
    pub fn get_offsets(self) -> impl Iterator<Item = (isize, isize)> {
        let side = self.kernel_size;
        let get_offset = move |index| (index as isize - side as isize / 2) * self.dilation as isize;
        (0..side * side).map(move |index| (get_offset(index / side), get_offset(index % side)))
    }
}

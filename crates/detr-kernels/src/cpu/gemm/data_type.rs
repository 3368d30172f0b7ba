/// The element type of a buffer, or the type that a GEMM converts its operands to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    /// IEEE single precision.
    F32,
    /// bfloat16.
    Bf16,
}

impl DataType {
    /// Returns the number of 32-bit words that hold `value_count` values.
    pub(crate) fn count_words(self, value_count: usize) -> usize {
        if self == Self::Bf16 { value_count.div_ceil(2) } else { value_count }
    }
}

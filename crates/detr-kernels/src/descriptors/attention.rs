/// The sizes of one multi-head attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSizes {
    /// The number of sequences.
    pub batch_size: usize,
    /// The number of heads.
    pub head_count: usize,
    /// The length of a sequence of queries.
    pub query_count: usize,
    /// The length of a sequence of keys or values.
    pub key_count: usize,
    /// The channels of one head's query or key.
    pub key_width: usize,
    /// The channels of one head's value.
    pub value_width: usize,
}

impl AttentionSizes {
    /// Returns the shape of the attention weights, `[batch, heads, queries, keys]`.
    pub fn get_weights_shape(self) -> [usize; 4] {
        [self.batch_size, self.head_count, self.query_count, self.key_count]
    }

    /// Returns the multiply-adds of the forward pass.
    pub fn count_multiply_adds(self) -> usize {
        self.get_weights_shape().iter().product::<usize>() * (self.key_width + self.value_width)
    }
}

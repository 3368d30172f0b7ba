use super::Dropout;
use detr_kernels::descriptors::AttentionSizes;
use detr_kernels::descriptors::Padding;

/// The masks and the dropout of one attention.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionOptions<'a> {
    /// The padding of the keys, which every query ignores: PyTorch's `key_padding_mask`.
    pub padding: Option<&'a Padding>,
    /// `[queries, keys]`, row-major: true where the query ignores the key. PyTorch's `attn_mask`.
    pub attention_mask: Option<&'a [bool]>,
    /// Dropout on the attention weights.
    pub dropout: Option<Dropout>,
}

impl AttentionOptions<'_> {
    /// Returns `[batch, keys]`: true where the key is padding.
    pub(crate) fn build_key_padding_mask(&self, sizes: AttentionSizes) -> Option<Vec<bool>> {
        let padding = self.padding?;
        let build_row = |image| (0..sizes.key_count).map(move |key| padding.hides(image, key));
        Some((0..sizes.batch_size).flat_map(build_row).collect())
    }
}

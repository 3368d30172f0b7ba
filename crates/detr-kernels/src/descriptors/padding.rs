use detr_core::Size;

/// The padding mask of a batch of feature maps. Padding is at the bottom and the right.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "key_padding_mask")]
pub struct Padding {
    /// The padded size, which all images of the batch share.
    pub full: Size,
    /// Each image's size without padding.
    pub valid: Vec<Size>,
}

impl Padding {
    /// Returns the padding after a nearest-neighbour resize of the mask to the size `full`.
    pub fn resized(&self, full: Size) -> Self {
        let resize = |valid: &Size| Size {
            width: (valid.width * full.width).div_ceil(self.full.width),
            height: (valid.height * full.height).div_ceil(self.full.height),
        };
        Self { full, valid: self.valid.iter().map(resize).collect() }
    }

    /// Whether the location `token`, in row-major order, of the image at index `image` is padding.
    #[inline]
    #[doc(alias = "is_padding")]
    pub fn hides(&self, image: usize, token: usize) -> bool {
        let valid = self.valid[image];
        token % self.full.width >= valid.width || token / self.full.width >= valid.height
    }

    /// Returns each image's valid size, or a single size to broadcast if all are equal.
    #[doc(alias = "get_broadcast_sizes")]
    pub fn distinct(&self) -> &[Size] {
        let all_equal = self.valid.windows(2).all(|pair| pair[0] == pair[1]);
        &self.valid[..if all_equal { self.valid.len().min(1) } else { self.valid.len() }]
    }

    /// Whether any image of the batch is padded.
    pub fn has_padding(&self) -> bool {
        self.valid.iter().any(|valid| *valid != self.full)
    }
}

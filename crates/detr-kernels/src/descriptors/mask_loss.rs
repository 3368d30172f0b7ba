/// A loss between the `logits` and the `targets` of masks, both `[masks, pixels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaskLoss {
    /// The sigmoid focal loss, averaged over the pixels.
    Focal,
    /// One minus the smoothed dice coefficient.
    Dice,
}

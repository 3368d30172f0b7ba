//! The trait that every loss term implements.

use crate::host::HostLossTerm;
use crate::matched::Matched;
use candle_core::{Result, Tensor};

/// One term of the loss, such as the L1 distance between matched boxes.
pub trait LossTerm: Send + Sync {
    /// Returns the unweighted scalar loss of one matched prediction set, or `None` if the term does
    /// not apply to it.
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>>;

    /// Returns an optional implementation with an analytic gradient, which training uses instead of
    /// [`LossTerm::loss`] and autograd.
    fn as_host_term(&self) -> Option<&dyn HostLossTerm> {
        None
    }

    /// Returns whether the term applies only to sets with masks. It is skipped for the others.
    fn needs_masks(&self) -> bool {
        false
    }

    /// Returns whether the term has a gradient with respect to the predicted boxes. A recipe in which
    /// no term has one is rejected. The default is true.
    fn trains_boxes(&self) -> bool {
        true
    }
}

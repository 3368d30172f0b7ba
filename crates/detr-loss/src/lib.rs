//! DETR's set loss: match each set of predictions to the targets, then score the pairs.
//!
//! ```
//! use detr_loss::candle_core::{DType, Device, Tensor};
//! use detr_loss::detr_core::{Scoring, Target};
//! use detr_loss::Criterion;
//! use detr_loss::detr_nn::PredictionSet;
//!
//! # fn main() -> detr_loss::candle_core::Result<()> {
//! // One picture with one query, whose box is right and which is undecided about its class.
//! let logits = Tensor::zeros((1, 1, 2), DType::F32, &Device::Cpu)?;
//! let boxes = Tensor::new(&[[[0.5f32, 0.5, 0.25, 0.25]]], &Device::Cpu)?;
//! let set = PredictionSet::new(logits.clone(), boxes, logits, Scoring::Softmax);
//! let targets = [Target::new(vec![0], vec![[0.5, 0.5, 0.25, 0.25].into()])];
//!
//! let loss = Criterion::paper().loss(&[set], &targets, 1.0, None)?;
//! assert!((loss.total.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-6);
//! # Ok(()) }
//! ```

mod boxes;
mod class;
mod config;
mod criterion;
mod host;
mod masks;
mod matched;

pub use boxes::{Giou, L1};
pub use class::Class;
pub use config::{LossConfig, TermConfig};
pub use criterion::{Criterion, Loss, SetLoss};
pub use host::{HostLossTerm, HostMatched, MatchedPair, SetGradient};
pub use masks::{Dice, Focal, MaskSource};
pub use matched::Matched;
pub use {candle_core, detr_core, detr_matcher, detr_nn};

use candle_core::{Result, Tensor};
use detr_core::Registry;

/// One summand of the loss.
pub trait LossTerm: Send + Sync {
    /// The unweighted scalar for one matched set, or `None` if the term does not apply to it.
    fn loss(&self, matched: &Matched) -> Result<Option<Tensor>>;

    /// The same term with a hand-written gradient, which training then uses instead. It is optional.
    fn as_host_term(&self) -> Option<&dyn HostLossTerm> {
        None
    }

    /// Whether the term applies only to a set with masks, so that the others need not prepare its inputs.
    fn needs_masks(&self) -> bool {
        false
    }

    /// Whether the term passes a gradient to the predicted boxes. A recipe needs at least one that does.
    ///
    /// The default is true, so that a recipe is never rejected because of a term that does not say.
    fn trains_boxes(&self) -> bool {
        true
    }
}

/// The built-in terms: `class`, `l1`, `giou`, `focal` and `dice`.
pub fn registry() -> Registry<dyn LossTerm> {
    let mut registry = Registry::<dyn LossTerm>::new("loss term");
    registry.register::<Class>("class", |term| Box::new(term));
    registry.register::<L1>("l1", |term| Box::new(term));
    registry.register::<Giou>("giou", |term| Box::new(term));
    registry.register::<Focal>("focal", |term| Box::new(term));
    registry.register::<Dice>("dice", |term| Box::new(term));
    registry
}

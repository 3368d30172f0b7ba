//! DETR's bipartite matching: one query for each ground-truth object.
//!
//! [`Hungarian`] computes the cost of every pair of an object and a query, and [`assign`] finds the
//! one-to-one assignment with the minimum total cost. This crate depends on no tensor library.
//!
//! ```
//! use detr_matcher::detr_core::{Pair, Scoring, Target};
//! use detr_matcher::{Hungarian, Matcher, Predictions, ndarray::array};
//!
//! // Two queries, with logits for one class and for no-object.
//! let logits = array![[0.0, 2.0], [2.0, 0.0]];
//! let boxes = array![[0.2, 0.2, 0.1, 0.1], [0.7, 0.7, 0.2, 0.2]];
//! let predictions = Predictions { logits: logits.view(), boxes: boxes.view(), scoring: Scoring::Softmax };
//! let target = Target::new(vec![0], vec![[0.7, 0.7, 0.25, 0.2].into()]);
//!
//! let pairs = Hungarian::default().assign(&predictions, &target)?;
//! assert_eq!(pairs, [Pair { query: 1, object: 0 }]);
//! # Ok::<(), detr_matcher::Error>(())
//! ```

mod assignment;
mod costs;
mod error;
mod matcher;
mod softmax;

pub use assignment::assign;
pub use costs::Hungarian;
pub use detr_core;
pub use error::Error;
pub use matcher::{Matcher, Predictions};
pub use ndarray;

use detr_core::Registry;

/// Returns a registry with the built-in matcher, `hungarian`.
pub fn registry() -> Registry<dyn Matcher> {
    let mut registry = Registry::<dyn Matcher>::new("matcher");
    registry.register::<Hungarian>("hungarian", |matcher| Box::new(matcher));
    registry
}

//! Evaluation of a model or a result file on a split: AP, PQ and the choice of score thresholds.

mod evaluator;
mod parallel;
pub mod scores;
mod tables;
pub mod thresholds;

pub use evaluator::{Evaluation, Evaluator, RESULT_FILES, choose_detection_cap};
pub use parallel::map_images;

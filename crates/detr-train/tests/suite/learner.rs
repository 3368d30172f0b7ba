//! The learner that the tests of a training step share.

use candle_core::Device;
use detr_train::{Batch, Lab, Learner, Recipe};

/// Returns a new learner, and a batch of two padded images.
pub fn create_learner(recipe: &Recipe) -> (Learner, [Batch; 1]) {
    let lab = Lab::default();
    let scenes = lab.open_data(recipe).unwrap().training().unwrap().dataset;
    let batch = Batch::load(&*scenes, &[0, 1], recipe, 0, &Device::Cpu).unwrap();
    (Learner::from_scratch(&lab, recipe, scenes.categories(), &Device::Cpu).unwrap(), [batch])
}

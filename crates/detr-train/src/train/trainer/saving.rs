//! Saves checkpoints, unless the run has diverged.

use super::Trainer;
use anyhow::{Error, Result, anyhow};
use detr_data::RgbImage;

/// The side of the blank image on which weights are tested before a save between evaluations.
const TEST_IMAGE_SIDE: usize = 64;

impl Trainer<'_> {
    /// Saves weights that have just been evaluated or tested.
    pub(super) fn save_checkpoint(&mut self, is_best: bool) -> Result<()> {
        let Self { writer: Some(writer), recipe, data, learner, evaluation_state, .. } = self
        else {
            return Ok(());
        };
        let image_count = data.training.dataset.len();
        writer.save_checkpoint(recipe, image_count, learner, evaluation_state, is_best)
    }

    /// Saves weights that no forward pass has used yet. The last update may have left them finite
    /// but so large that the outputs are not, so they are first tested on one image.
    pub(super) fn save_between_evaluations(&mut self) -> Result<()> {
        self.finish_queued_step()?;
        if self.writer.is_some() {
            let mut predictor = self.build_predictor()?;
            predictor.tile_size = 0;
            predictor.resize =
                predictor.resize.with_short_side(TEST_IMAGE_SIDE.min(predictor.resize.short_side));
            predictor.predict(&RgbImage::new(TEST_IMAGE_SIDE as u32, TEST_IMAGE_SIDE as u32))?;
        }
        self.save_checkpoint(false)
    }

    /// Saves a checkpoint unless the run has diverged, and returns `error` with how to resume.
    pub(super) fn save_after_error(&mut self, error: Error) -> Error {
        let step = self.learner.optimizer.step_count;
        if matches!(error.downcast_ref(), Some(detr::Error::NonFinite(_))) {
            let error = error.context("nothing was saved, and any checkpoint is intact");
            return self.add_step_context(step.max(1), error);
        }
        match (self.save_between_evaluations(), &self.writer) {
            (Err(save_error), _) => anyhow!("{error:#}; saving failed too: {save_error:#}"),
            (Ok(()), None) => {
                anyhow!("{error:#}; `train --resume` continues from the last checkpoint")
            }
            (Ok(()), Some(writer)) => anyhow!(
                "{error:#}; step {step} is saved, and `train --resume {}` continues from it",
                writer.directory.display()
            ),
        }
    }
}

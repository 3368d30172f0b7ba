//! Errors that only a plug-in part can inject.

use super::TrainerBuilder;
use crate::process::ProcessGroup;
use crate::process::console::Console;
use crate::recipe::Draft;
use crate::train::checkpoint::Checkpoint;
use crate::train::lab::Lab;
use candle_core::{Device, Result, Tensor, bail};
use detr::candle_nn::VarBuilder;
use detr::detr_transformer::{Dimensions, Encoder, EncoderConfig};
use detr_nn::{FeatureMap, Pass};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicUsize, Ordering};

/// An identity encoder that reports a GPU's out-of-memory error in training step `step`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct OutOfMemoryConfig {
    step: usize,
}

struct OutOfMemoryEncoder(AtomicUsize);

impl EncoderConfig for OutOfMemoryConfig {
    fn build(&self, _: &Dimensions, _: VarBuilder) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(OutOfMemoryEncoder(self.step.into())))
    }
}

impl Encoder for OutOfMemoryEncoder {
    fn forward(
        &self,
        features: &FeatureMap,
        _: Option<&Tensor>,
        pass: &mut Pass,
    ) -> Result<FeatureMap> {
        if pass.is_training() && self.0.fetch_sub(1, Ordering::Relaxed) == 1 {
            bail!("DriverError(CUDA_ERROR_OUT_OF_MEMORY)");
        }
        Ok(features.clone())
    }
}

#[test]
fn out_of_memory_error_lists_settings_and_keeps_checkpoint() {
    let (mut lab, directory) = (Lab::default(), tempfile::tempdir().unwrap());
    lab.parts.encoders.register::<OutOfMemoryConfig>("failing", |config| Box::new(config));
    let run_until_error = |step: usize| {
        let mut draft = Draft::load(&lab, "shapes").unwrap();
        let encoder = format!("model.encoder={{kind='failing',step={step}}}");
        for setting in [&encoder, "data={train=6,validation=2}", "train.batch_size=3"] {
            draft.add_edit(&lab, setting.parse().unwrap()).unwrap();
        }
        let (device, process_group, console) =
            (&Device::Cpu, ProcessGroup::SINGLE_PROCESS, Console::Silent);
        let builder = TrainerBuilder {
            lab: &lab,
            device,
            process_group,
            console,
            cancellation: Default::default(),
            feature_cache_directory: None,
            on_recipe_resolved: &|_| Ok(()),
        };
        format!(
            "{:#}",
            builder.start_run(draft, Some(directory.path())).unwrap().run().unwrap_err()
        )
    };
    // A run that fails in its first step leaves the directory free for the next one.
    for message in [run_until_error(1), run_until_error(4)] {
        for expected in [
            "batch size is 3 and the image size is 64",
            "`--batch-size`",
            "train.accumulate",
            "`--image-size`",
            "`--precision bf16`",
            "train.gradient_checkpointing=true",
        ] {
            assert!(message.contains(expected), "{message}");
        }
    }
    assert_eq!(Checkpoint::read(directory.path()).unwrap().unwrap().header.step_count, 2);
}

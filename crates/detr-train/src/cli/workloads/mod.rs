//! The workloads that `bench` and the criterion benchmarks time, on seeded inputs.

mod deformable;
mod inputs;

use crate::eval::map_images;
use crate::process::console::Console;
use crate::train::batch::{Batch, BatchLoader};
use crate::train::checkpoint::EvaluationState;
use crate::train::lab::Lab;
use crate::train::learner::Learner;
use crate::train::run_writer::RunWriter;
use anyhow::{Context, Result, bail};
use candle_core::Device;
use deformable::prepare_deformable_attention;
use detr::{Blueprint, Initialisation, Predictor, Weights};
use detr_core::{Scoring, Seed, Size};
use detr_data::{DatasetConfig, DirectoryConfig, RgbImage, Sample, Task};
use detr_matcher::{Hungarian, Matcher, Predictions};
use detr_nn::{AttentionSite, Pass, Query, runtime};
use inputs::{create_batch, create_samples, create_target, sample_augmented_size, sample_box};
use ndarray::Array2;
use rand::{Rng, RngExt};
use std::hint::black_box;

/// Runs one repeat of a workload.
pub type Workload = Box<dyn FnMut() -> Result<()> + Send>;

/// The number of batches that a workload with random sizes cycles through.
pub const RANDOM_BATCH_COUNT: usize = 64;

/// Each workload's name and description.
pub const WORKLOADS: [(&str, &str); 16] = [
    ("train-step", "DETR-R50 training step: 2 images of 800x640 with 7 objects each"),
    ("deformable-step", "Deformable DETR training step, on the batch of train-step"),
    ("rf-detr-step", "RF-DETR training step: 2 images of 560x560 with 7 objects each"),
    ("deformable-attention", "that op, forward and backward, as in the encoder of deformable-step"),
    ("augment", "decoding and the paper's augmentation of 64 images of --data, on one thread"),
    ("forward", "DETR-R50 forward pass: 1 image of 1066x800"),
    ("predict", "DETR-R50 from 4 JPEG files of 640x480 to their detections, at 1066x800"),
    ("mask-step", "mask-head training step over a frozen DETR-R50, on the batch of train-step"),
    ("mask-forward", "forward pass with the masks of 7 queries: 1 image of 1066x800"),
    ("attention-maps", "forward pass with the weights of all 18 attentions: 1 image of 1066x800"),
    ("checkpoint", "saving DETR-R50's weights, and its state with AdamW's moments, to the disk"),
    ("shapes-step", "training step of the `shapes` model: 16 images of 64x64 with 3 objects each"),
    ("matcher-2x7", "costs and assignment for 100 queries and 92 logits: 2 images of 7 objects"),
    ("matcher-16x7", "16 images of 7 objects"),
    ("matcher-2x50", "2 images of 50 objects"),
    ("matcher-16x50", "16 images of 50 objects"),
];

/// Overrides of a workload's settings. The default has none.
#[derive(Default)]
pub struct WorkloadOptions {
    /// A Hub id or a path of weights to use instead of seeded ones.
    pub weights: Option<String>,
    /// The short side of 4:3 images.
    pub short_side: Option<usize>,
    /// The number of images in a batch.
    pub batch_size: Option<usize>,
    /// Whether every second image has portrait orientation.
    pub has_mixed_orientations: bool,
    /// Whether training steps sample their image sizes as the paper's augmentation does.
    pub has_random_sizes: bool,
    /// Changes to the recipe, as `--set` takes them.
    pub settings: Vec<String>,
    /// The data set that `augment` reads.
    pub data: Option<std::path::PathBuf>,
}

impl WorkloadOptions {
    /// Prepares the workload of this name.
    pub fn prepare(&self, name: &str, device: &Device) -> Result<Workload> {
        let build_detector = || self.build_learner("paper", &[], 91, device);
        let build_mask_model =
            || self.build_learner("panoptic", &["train.freeze_detector=true"], 91, device);
        let image_size = Size::new(800, 640);
        match name {
            "train-step" => self.prepare_training(build_detector()?, 2, image_size, 7),
            "deformable-step" => {
                let learner = self.build_learner("deformable-detr", &[], 91, device)?;
                self.prepare_training(learner, 2, image_size, 7)
            }
            "rf-detr-step" => {
                let learner = self.build_learner("rf-detr", &["train.average=0"], 91, device)?;
                self.prepare_training(learner, 2, Size::new(560, 560), 7)
            }
            "deformable-attention" => {
                prepare_deformable_attention(&self.list_image_sizes(2, image_size), device)
            }
            "mask-step" => self.prepare_training(build_mask_model()?, 2, image_size, 7),
            "shapes-step" => {
                let learner = self.build_learner("shapes", &[], 3, device)?;
                self.prepare_training(learner, 16, Size::new(64, 64), 3)
            }
            "forward" => self.prepare_inference(build_detector()?, 0),
            "mask-forward" => self.prepare_inference(build_mask_model()?, 7),
            "predict" => self.prepare_predict(build_detector()?),
            "attention-maps" => self.prepare_attention_maps(build_detector()?),
            "checkpoint" => prepare_checkpoint(build_detector()?),
            "augment" => self.prepare_augment(),
            "matcher-2x7" => Ok(prepare_matcher(2, 7)),
            "matcher-16x7" => Ok(prepare_matcher(16, 7)),
            "matcher-2x50" => Ok(prepare_matcher(2, 50)),
            "matcher-16x50" => Ok(prepare_matcher(16, 50)),
            _ => bail!(
                "unknown workload `{name}`; expected one of: {}",
                WORKLOADS.map(|(name, _)| name).join(", ")
            ),
        }
    }

    fn build_learner(
        &self,
        recipe: &str,
        settings: &[&str],
        class_count: usize,
        device: &Device,
    ) -> Result<Learner> {
        let weights = self
            .weights
            .as_deref()
            .filter(|_| ["paper", "panoptic"].contains(&recipe))
            .map(Weights::load)
            .transpose()?;
        let initialization = weights.map_or(Initialisation::Scratch, |weights| {
            Initialisation::AlteredModel { weights: Box::new(weights), keep_classes: true }
        });
        let settings: Vec<_> =
            settings.iter().copied().chain(self.settings.iter().map(String::as_str)).collect();
        let lab = Lab::default();
        Learner::new(
            &lab,
            &lab.recipe(recipe, &[], &settings)?,
            &Blueprint::coco().categories[..class_count],
            initialization,
            device,
        )
    }

    fn list_image_sizes(&self, batch_size: usize, default_size: Size) -> Vec<Size> {
        let landscape = self.short_side.map_or(default_size, |side| Size::new(4 * side / 3, side));
        let get_size = |index| {
            if self.has_mixed_orientations && index % 2 == 1 {
                Size::new(landscape.height, landscape.width)
            } else {
                landscape
            }
        };
        (0..self.batch_size.unwrap_or(batch_size)).map(get_size).collect()
    }

    fn prepare_training(
        &self,
        mut learner: Learner,
        batch_size: usize,
        size: Size,
        object_count: usize,
    ) -> Result<Workload> {
        let class_count = learner.get_weights().blueprint.categories.len();
        let (device, sizes) =
            (learner.params.device().clone(), self.list_image_sizes(batch_size, size));
        if self.has_random_sizes {
            let mut rng = Seed(0).create_rng();
            let sample_batch = |_| {
                let sizes = sizes.iter().map(|_| sample_augmented_size(&mut rng)).collect();
                create_samples(sizes, object_count, class_count, learner.model.mask_head.is_some())
            };
            let batches = (0..RANDOM_BATCH_COUNT).map(sample_batch).collect();
            return train_while_loading(learner, batches);
        }
        let batches = [create_batch(sizes, object_count, class_count, &device)?];
        Ok(Box::new(move || learner.queue_step(&batches, 1.0).map(drop)))
    }

    fn prepare_inference(&self, learner: Learner, mask_count: usize) -> Result<Workload> {
        let device = learner.params.device();
        let model = learner.get_weights().into_model(&Lab::default().parts, device)?;
        let batch = create_batch(self.list_image_sizes(1, Size::new(1066, 800)), 0, 1, device)?;
        let queries: Vec<_> = (0..mask_count).map(|index| Query { image: 0, index }).collect();
        Ok(Box::new(move || {
            runtime::run_on_thread_pool(|| {
                let output = model.forward(&batch.images, &mut Pass::inference())?;
                if mask_count > 0 {
                    black_box(model.predict_masks(&output, &queries)?.to_device(&Device::Cpu)?);
                }
                black_box(output.get_final_predictions().to_host()?);
                Ok(())
            })
        }))
    }

    fn build_predictor(&self, learner: Learner) -> Result<Predictor> {
        let mut predictor =
            Predictor::new(learner.get_weights(), &Lab::default().parts, learner.params.device())?;
        predictor.resize = predictor.resize.with_short_side(self.short_side.unwrap_or(800));
        Ok(predictor)
    }

    fn prepare_attention_maps(&self, learner: Learner) -> Result<Workload> {
        let (predictor, image) = (self.build_predictor(learner)?, create_noise_image());
        let kinds = [AttentionSite::Encoder, AttentionSite::Queries, AttentionSite::Cross];
        let sites: Vec<_> = (0..6).flat_map(|layer| kinds.map(|site| site(layer))).collect();
        Ok(Box::new(move || Ok(predictor.attention(&image, &sites).map(drop)?)))
    }

    fn prepare_predict(&self, learner: Learner) -> Result<Workload> {
        // Noise takes longer to decode than any photo.
        let (predictor, file) = (self.build_predictor(learner)?, tempfile::NamedTempFile::new()?);
        create_noise_image().save_with_format(&file, image::ImageFormat::Jpeg)?;
        let count = self.batch_size.unwrap_or(4);
        Ok(Box::new(move || {
            let predict = |_| predictor.predict(&detr::read_picture(&file)?).map(drop);
            Ok(map_images(count, &predictor, Console::Silent, predict)
                .into_iter()
                .collect::<Result<_, _>>()?)
        }))
    }

    /// Each image is a batch by itself, so that its work stays on one thread.
    fn prepare_augment(&self) -> Result<Workload> {
        let path = self.data.clone().context("`augment` needs `--data`")?;
        let dataset = DirectoryConfig { path, images: None }
            .open(Task::Boxes)?
            .get_full_training_split()?
            .dataset;
        let (lab, mut epoch) = (Lab::default(), 0);
        let loader =
            BatchLoader::new(&lab.recipe("paper", &[], &[])?, &lab.transforms, &Device::Cpu)?;
        let thread_pool = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
        Ok(Box::new(move || {
            epoch += 1;
            let load = |index| loader.load(&*dataset, &[index], epoch).map(drop);
            thread_pool.install(|| (0..dataset.len()).cycle().take(64).try_for_each(load))
        }))
    }
}

/// Each step trains on one of `batches` in turn while the next is uploaded, as in a run.
fn train_while_loading(mut learner: Learner, batches: Vec<Vec<Sample>>) -> Result<Workload> {
    let (device, mut index) = (learner.params.device().clone(), 0);
    let mut load_next = move || {
        index += 1;
        Batch::from_sample_slice(&batches[index % batches.len()], &device).map(|batch| [batch])
    };
    let mut current = load_next()?;
    Ok(Box::new(move || {
        let (step, next) = rayon::join(|| learner.queue_step(&current, 1.0), &mut load_next);
        current = next?;
        step.map(drop)
    }))
}

fn create_noise_image() -> RgbImage {
    let mut image = RgbImage::new(640, 480);
    Seed(0).create_rng().fill_bytes(&mut image);
    image
}

fn prepare_checkpoint(learner: Learner) -> Result<Workload> {
    let (recipe, directory) = (Lab::default().recipe("paper", &[], &[])?, tempfile::tempdir()?);
    Ok(Box::new(move || {
        RunWriter::open(directory.path())?.save_checkpoint(
            &recipe,
            1,
            &learner,
            &EvaluationState::default(),
            false,
        )
    }))
}

fn prepare_matcher(image_count: usize, object_count: usize) -> Workload {
    let mut rng = Seed(0).create_rng();
    let create_inputs = |_| {
        let logits = Array2::from_shape_simple_fn((100, 92), || rng.random_range(-3f32..3.0));
        (
            logits,
            Array2::from((0..100).map(|_| sample_box(&mut rng)).collect::<Vec<_>>()),
            create_target(object_count, 91, &mut rng),
        )
    };
    let inputs: Vec<_> = (0..image_count).map(create_inputs).collect();
    Box::new(move || {
        let batch = inputs.iter().map(|(logits, boxes, target)| {
            (
                Predictions {
                    logits: logits.view(),
                    boxes: boxes.view(),
                    scoring: Scoring::Softmax,
                },
                target,
            )
        });
        black_box(Hungarian::default().assign_batch(&batch.collect::<Vec<_>>())?);
        Ok(())
    })
}

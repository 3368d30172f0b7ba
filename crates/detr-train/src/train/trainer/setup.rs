//! Builds the trainer of a new or a resumed run.

use super::Trainer;
use crate::eval::choose_detection_cap;
use crate::process::console::Console;
use crate::process::{CancellationToken, ProcessGroup};
use crate::recipe::{Draft, Edit, Recipe};
use crate::train::batch::BatchLoader;
use crate::train::checkpoint::Checkpoint;
use crate::train::data::RunData;
use crate::train::feature_cache::FeatureCache;
use crate::train::lab::Lab;
use crate::train::learner::Learner;
use crate::train::manifest::{Manifest, digest_labels};
use crate::train::matching_diagnostics::MatchingDiagnostics;
use crate::train::memory::{build_learner_within_limit, explain_out_of_memory};
use crate::train::prepare::PreparedRun;
use crate::train::run_directory::{RECIPE_FILE, create_numbered_directory};
use crate::train::run_writer::RunWriter;
use crate::train::sampler::Sampler;
use anyhow::{Context, Result};
use candle_core::Device;
use detr::Initialisation;
use std::path::Path;

/// What a [`Trainer`] needs besides its recipe.
pub struct TrainerBuilder<'a> {
    pub lab: &'a Lab,
    pub device: &'a Device,
    pub process_group: ProcessGroup,
    pub console: Console,
    /// Makes the run save a checkpoint and return an error after the current step.
    pub cancellation: CancellationToken,
    /// A directory in which to share a frozen backbone's features with other runs.
    pub feature_cache_directory: Option<&'a Path>,
    /// Called with the resolved recipe, before anything else is printed or built.
    pub on_recipe_resolved: &'a dyn Fn(&Recipe) -> Result<()>,
}

impl<'a> TrainerBuilder<'a> {
    /// Prepares a new run in `output_directory`, or else in a new directory under `runs/`.
    /// The directory is created last, so that an error leaves no files.
    pub fn start_run(
        self,
        mut draft: Draft,
        output_directory: Option<&Path>,
    ) -> Result<Trainer<'a>> {
        let is_main_rank = self.process_group.is_main_rank();
        output_directory.filter(|_| is_main_rank).map(RunWriter::check_unused).transpose()?;
        if self.process_group.world_size > 1 {
            draft.set_default("train.ranks", self.process_group.world_size as i64);
        }
        let (mut trainer, manifest) = self.build_from_draft(draft)?;
        if is_main_rank {
            let recipe = &trainer.recipe;
            let name = [std::slice::from_ref(&recipe.name), &recipe.ablations].concat().join("-");
            let directory = match output_directory {
                Some(directory) => directory.into(),
                None => create_numbered_directory(&name)?,
            };
            let mut writer = RunWriter::create(&directory, recipe)?;
            writer.write_manifest(&manifest)?;
            trainer.writer = Some(writer);
        }
        Ok(Trainer { is_new: true, ..trainer })
    }

    /// Resumes the run in `directory` from its checkpoint, or from step 0 if it has none.
    /// `edits` may change the data's paths and `train.gradient_checkpointing`.
    pub fn resume_run(self, directory: &Path, edits: &[Edit]) -> Result<Trainer<'a>> {
        let mut writer =
            self.process_group.is_main_rank().then(|| RunWriter::open(directory)).transpose()?;
        let checkpoint = Checkpoint::read(directory)?;
        let log_length = checkpoint.as_ref().map(|checkpoint| checkpoint.header.metrics_bytes);
        let (trainer, manifest) = match checkpoint {
            Some(checkpoint) => self.build_from_checkpoint(directory, edits, checkpoint)?,
            None => {
                RunWriter::check_restartable(directory)?;
                let recipe_path = directory.join(RECIPE_FILE);
                let mut draft = Draft::load(self.lab, &recipe_path.to_string_lossy())?;
                edits.iter().try_for_each(|edit| draft.add_edit(self.lab, edit.clone()))?;
                self.build_from_draft(draft)?
            }
        };
        let step_count = trainer.learner.optimizer.step_count;
        trainer.console.log_message(format!("resuming after step {step_count}"));
        if let Some(writer) = &mut writer {
            if log_length.is_none() || !edits.is_empty() {
                writer.write_recipe(&trainer.recipe)?;
            }
            writer.write_manifest(&manifest)?;
            writer.truncate_log(log_length.unwrap_or(0))?;
        }
        Ok(Trainer { writer, ..trainer })
    }

    fn build_from_draft(self, draft: Draft) -> Result<(Trainer<'a>, Manifest)> {
        let Self { lab, device, console, .. } = self;
        let prepared = PreparedRun::new(lab, draft, |recipe| RunData::open(lab, recipe))?;
        (self.on_recipe_resolved)(&prepared.recipe)?;
        for ablation in &prepared.dropped_ablations {
            console.log_message(format!("the ablation {ablation}, so the run's name omits it"));
        }
        let mut filtered_data = prepared.data.clone();
        filtered_data.exclude_inherited(&prepared.recipe, &prepared.manifest.inherited)?;
        filtered_data.check_and_log_stats(lab, &prepared.recipe, console)?;
        let learner = prepared.build_learner(lab, device);
        let learner = learner.map_err(|error| explain_out_of_memory(error, &prepared.recipe))?;
        learner.initialization_messages.iter().for_each(|message| console.log_message(message));

        let PreparedRun { recipe, data, mut manifest, .. } = prepared;
        if recipe.train.freeze_detector == Some(false) {
            console.log_message("the detector trains too: it is frozen only if its settings and classes are exactly the weights'");
        }
        if self.process_group.is_main_rank() {
            manifest.record_data(&data, &recipe);
        }
        Ok((self.build_trainer(recipe, filtered_data, learner)?, manifest))
    }

    fn build_from_checkpoint(
        self,
        directory: &Path,
        edits: &[Edit],
        checkpoint: Checkpoint,
    ) -> Result<(Trainer<'a>, Manifest)> {
        let Self { lab, device, .. } = self;
        let recipe = lab.read_run_recipe(directory, edits)?;
        checkpoint.check_recipe(lab, &recipe)?;
        (self.on_recipe_resolved)(&recipe)?;
        let mut data = RunData::open(lab, &recipe).context(
            "could not open the run's data; if it has moved, give its new path with `--data`",
        )?;
        let mut manifest = Manifest::read(directory)?.unwrap_or_default();
        manifest.fingerprint.labels = digest_labels(&data, &recipe)?;
        checkpoint.check_data(&data, manifest.fingerprint.labels)?;
        if self.process_group.is_main_rank() {
            manifest.record_data(&data, &recipe);
        }
        data.exclude_inherited(&recipe, &manifest.inherited)?;

        let Checkpoint { header, weights, optimizer_state } = checkpoint;
        let dataset = &*data.training.dataset;
        let mut learner = build_learner_within_limit(
            lab,
            &recipe,
            dataset,
            Initialisation::Checkpoint(weights),
            device,
        )
        .map_err(|error| explain_out_of_memory(error, &recipe))?;
        learner.optimizer.load_state_dict(&optimizer_state, header.step_count)?;
        let trainer = self.build_trainer(recipe, data, learner)?;
        Ok((Trainer { evaluation_state: header.evaluation_state, ..trainer }, manifest))
    }

    fn build_trainer(
        self,
        recipe: Recipe,
        data: RunData,
        mut learner: Learner,
    ) -> Result<Trainer<'a>> {
        let Self { lab, device, process_group, console, cancellation, .. } = self;
        let sampler = Sampler::new(data.training.dataset.len(), &recipe, &process_group)?;
        let max_detections =
            choose_detection_cap(recipe.eval.max_detections, &*data.validation.dataset, console);
        learner.process_group = process_group;
        let feature_cache =
            FeatureCache::open(&recipe, &learner, self.feature_cache_directory, console)?;
        if let Some(cache) = &feature_cache {
            learner.model.backbone = cache.wrap_backbone(learner.model.backbone);
        }
        let matching_diagnostics = (recipe.eval.matching_diagnostics)
            .then(|| MatchingDiagnostics::new(&recipe, &*data.training.dataset, &sampler, device));
        Ok(Trainer {
            lab,
            feature_cache,
            matching_diagnostics,
            loader: BatchLoader::new(&recipe, &lab.transforms, device)?,
            recipe,
            data,
            max_detections,
            sampler,
            learner,
            writer: None,
            is_new: false,
            evaluation_state: Default::default(),
            running_means: Default::default(),
            console,
            cancellation,
        })
    }
}

//! A transform, a neck and an optimiser that are defined outside the library, on public items only.

#[allow(dead_code, reason = "only the sandbox's file helpers are used")]
#[path = "suite/sandbox.rs"]
mod sandbox;

use candle_core::{Device, Result, Tensor};
use detr::candle_nn::{self, Module, VarBuilder};
use detr::detr_backbone::{Neck, NeckConfig};
use detr_core::{Corners, Mask};
use detr_data::rand::{Rng, RngExt};
use detr_data::{AnnotatedImage, Transform, TransformContext};
use detr_nn::{FeatureMap, Level, Pass};
use detr_train::optim::{AdamW, Optimizer, Parameter, StepOptions, Update};
use detr_train::{Batch, Lab, Learner};
use sandbox::Sandbox;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::process::{Command, ExitCode, Output};

/// Rotates an image with its boxes and masks by 90 degrees clockwise.
#[derive(Serialize, Deserialize)]
struct Rotate {
    probability: f64,
}

impl Transform for Rotate {
    fn apply(
        &self,
        sample: &mut AnnotatedImage,
        _: &TransformContext,
        rng: &mut dyn Rng,
    ) -> detr_data::Result<()> {
        if rng.random::<f64>() >= self.probability {
            return Ok(());
        }
        sample.image = image::imageops::rotate90(&sample.image);
        let size = sample.size();
        for instance in &mut sample.instances {
            let (Corners { x0, y0, x1, y1 }, width) = (instance.bbox, size.width as f32);
            instance.bbox = Corners { x0: width - y1, y0: x0, x1: width - y0, y1: x1 };
            if let Some(mask) = &mut instance.mask {
                let input = mask.to_mask();
                *mask =
                    Mask::from_fn(size, |x, y| input.is_foreground(y, size.width - 1 - x)).into();
            }
        }
        Ok(())
    }
}

/// Projects the backbone's last two feature maps to the transformer's width, and keeps both.
#[derive(Serialize, Deserialize)]
struct PyramidConfig {}

struct Pyramid {
    projections: Vec<candle_nn::Linear>,
    strides: Vec<usize>,
}

impl NeckConfig for PyramidConfig {
    fn build(&self, levels: &[Level], width: usize, vb: VarBuilder) -> Result<Box<dyn Neck>> {
        let levels = &levels[levels.len().saturating_sub(2)..];
        let projections = (0..)
            .zip(levels)
            .map(|(index, level)| candle_nn::linear(level.channels, width, vb.pp(index)));
        Ok(Box::new(Pyramid {
            projections: projections.collect::<Result<_>>()?,
            strides: levels.iter().map(|level| level.stride).collect(),
        }))
    }
}

impl Neck for Pyramid {
    fn list_strides(&self) -> Vec<usize> {
        self.strides.clone()
    }

    fn forward(&self, maps: &[FeatureMap], _: &mut Pass) -> Result<Vec<FeatureMap>> {
        let maps = maps[maps.len() - self.projections.len()..].iter().zip(&self.projections);
        maps.map(|(map, projection)| map.derive(projection.forward(&map.values)?)).collect()
    }
}

/// Has Muon's structure: normalised momentum at its own learning rate for the transformer's
/// matrices, and AdamW for all other parameters.
#[derive(Serialize, Deserialize)]
struct MatrixOptimizer {
    matrix_rate: f64,
    #[serde(flatten)]
    adamw: AdamW,
}

fn is_hidden_matrix(name: &str, weight: &Tensor) -> bool {
    weight.rank() == 2 && name.contains(".layers.")
}

impl Optimizer for MatrixOptimizer {
    fn create_state(&self, name: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
        if !is_hidden_matrix(name, weight) {
            return self.adamw.create_state(name, weight);
        }
        Ok(vec![("momentum", weight.zeros_like()?)])
    }

    fn compute_update(&self, parameter: &Parameter, options: &StepOptions) -> Result<Update> {
        if !is_hidden_matrix(parameter.name, parameter.weight) {
            return self.adamw.compute_update(parameter, options);
        }
        let momentum = ((&parameter.state[0] * 0.95)? + parameter.gradient)?;
        let direction = momentum.broadcast_div(&(momentum.sqr()?.sum_all()?.sqrt()? + 1e-12)?)?;
        let weight =
            (parameter.weight - (direction * (self.matrix_rate * options.schedule_factor))?)?;
        Ok(Update { weight, state: vec![momentum] })
    }
}

/// Declares the state `keys`, and returns none of that state.
#[derive(Serialize, Deserialize)]
struct InvalidOptimizer {
    keys: Vec<String>,
}

impl Optimizer for InvalidOptimizer {
    fn create_state(&self, _: &str, weight: &Tensor) -> Result<Vec<(&'static str, Tensor)>> {
        Ok(self.keys.iter().map(|key| (&*key.clone().leak(), weight.clone())).collect())
    }

    fn compute_update(&self, parameter: &Parameter, _: &StepOptions) -> Result<Update> {
        Ok(Update { weight: parameter.weight.clone(), state: Vec::new() })
    }
}

fn create_lab() -> Lab {
    let mut lab = Lab::default();
    lab.transforms.register::<Rotate>("rotate", |config| Box::new(config));
    lab.parts.necks.register::<PyramidConfig>("pyramid", |config| Box::new(config));
    lab.optimizers.register::<MatrixOptimizer>("matrix", |config| Box::new(config));
    lab.optimizers.register::<InvalidOptimizer>("invalid", |config| Box::new(config));
    lab
}

/// Holds the arguments of the command line that a child process runs instead of its test.
const ARGUMENTS_VARIABLE: &str = "DETR_PLUGIN_ARGUMENTS";

/// The command line with the plug-ins. Each command runs in a child process of the current test.
struct PluginCli {
    sandbox: Sandbox,
}

impl PluginCli {
    /// Writes the COCO data set `data`. In a child process, this runs the command and exits instead.
    fn start() -> Self {
        if let Ok(arguments) = std::env::var(ARGUMENTS_VARIABLE) {
            let exit_code = create_lab().run_with_arguments(arguments.split_whitespace());
            std::process::exit((exit_code != ExitCode::SUCCESS).into());
        }
        let sandbox = Sandbox::new();
        sandbox.write_coco_dataset("data", [1, 2, 3]);
        Self { sandbox }
    }

    fn run_command(&self, arguments: &str) -> Output {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--no-capture",
            "--quiet",
        ]);
        command.env(ARGUMENTS_VARIABLE, format!("plugins {arguments}"));
        command.current_dir(self.sandbox.resolve_path("")).output().unwrap()
    }

    fn run_to_text(&self, arguments: &str) -> String {
        let output = self.run_command(arguments);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The test harness prints its header before the command's output.
    fn run_to_json(&self, arguments: &str) -> Value {
        self.run_to_text(&format!("{arguments} --json")).lines().last().unwrap().parse().unwrap()
    }

    fn read_losses(&self, run: &str) -> Vec<f64> {
        let log = self.sandbox.read_text(&format!("{run}/metrics.jsonl"));
        log.lines().filter_map(|row| row.parse::<Value>().unwrap()["loss"].as_f64()).collect()
    }

    /// Trains `run` with `options`, and asserts that its loss falls and that an interrupted run
    /// resumes to the same files. Returns the top detection in a validation image.
    fn train_resume_and_predict(&self, options: &str) -> Value {
        let arguments = format!("{options} --data data --steps 20 --set eval.every=10");
        let scores = self.run_to_json(&format!("{arguments} --out run"));
        let losses = self.read_losses("run");
        assert!(
            losses[15..].iter().sum::<f64>() < 0.9 * losses[..5].iter().sum::<f64>(),
            "{losses:?}"
        );

        // An image whose header alone is intact stops the run in its first evaluation.
        let image = self.sandbox.read("data/val/scene-1.png");
        self.sandbox.write("data/val/scene-1.png", &image[..200]);
        let output = self.run_command(&format!("{arguments} --out resumed"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("step 10 is saved"), "{message}");
        self.sandbox.write("data/val/scene-1.png", image);
        assert_eq!(self.run_to_json("train --resume resumed"), scores);
        for name in ["metrics.jsonl", "last.safetensors", "state.safetensors"] {
            let read_file = |run: &str| self.sandbox.read(&format!("{run}/{name}"));
            assert!(read_file("resumed") == read_file("run"), "{name} differs");
        }

        let images = self.run_to_json("predict --weights resumed --threshold 0 data/val");
        assert!(images[0]["detections"][0]["score"].as_f64().unwrap() > 0.0);
        images[0]["detections"][0].clone()
    }
}

const INSTANCE_RECIPE: &str = "--recipe shapes-panoptic --set task=instances";

#[test]
fn transform_with_masks_trains_resumes_and_predicts() {
    let cli = PluginCli::start();
    let format_options = |probability: f64| {
        format!(
            "{INSTANCE_RECIPE} --set train.augment=[{{kind='rotate',probability={probability:?}}}]"
        )
    };
    assert!(cli.train_resume_and_predict(&format_options(0.5))["segmentation"].is_object());
    cli.run_to_json(&format!("{} --data data --steps 1 --out unrotated", format_options(0.0)));
    assert_ne!(cli.read_losses("unrotated")[0], cli.read_losses("run")[0]);
}

#[test]
fn multi_scale_neck_trains_resumes_and_predicts() {
    let cli = PluginCli::start();
    let options = format!("{INSTANCE_RECIPE} --set model.neck.kind=pyramid --precision bf16");
    assert!(cli.train_resume_and_predict(&options)["segmentation"].is_object());
    let drawings = cli.run_to_json("attention data/val/scene-0.png --weights run --point 60,60");
    assert_eq!(drawings["files"].as_array().unwrap().len(), 2);

    assert!(cli.run_to_text(&format!("inspect {options}")).contains("GFLOP count is partial"));
    assert_eq!(cli.run_to_json(&format!("inspect {options}"))["is_partial"], true);
    assert_eq!(cli.run_to_json(&format!("inspect {INSTANCE_RECIPE}"))["is_partial"], false);
}

#[test]
fn optimizer_with_two_rules_and_ema_trains_resumes_and_predicts() {
    let cli = PluginCli::start();
    cli.train_resume_and_predict(
        "--recipe shapes --ablation average --set optimizer={kind='matrix',matrix_rate=0.02}",
    );
    let state = detr::TensorFile::read(&cli.sandbox.resolve_path("run/state.safetensors")).unwrap();
    let count_tensors =
        |prefix: &str| state.tensors.keys().filter(|name| name.starts_with(prefix)).count();
    assert!(count_tensors("momentum.") > 0 && count_tensors("mean.") > 0);
    assert_eq!(count_tensors("momentum.") + count_tensors("mean."), count_tensors("average."));
}

const MATRIX_OPTIMIZER: &str = "optimizer={kind='matrix',matrix_rate=0.02}";

/// Returns a learner of the recipe `shapes` after `settings`, and one micro-batch for it.
fn create_learner(settings: &[&str]) -> anyhow::Result<(Learner, [Batch; 1])> {
    let lab = create_lab();
    let recipe = lab.recipe("shapes", &[], &[&["data.train=2"], settings].concat())?;
    let dataset = lab.open_data(&recipe)?.training()?.dataset;
    let learner = Learner::from_scratch(&lab, &recipe, dataset.categories(), &Device::Cpu)?;
    Ok((learner, [Batch::load(&*dataset, &[0, 1], &recipe, 0, &Device::Cpu)?]))
}

fn to_values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn copy_parameters(learner: &Learner) -> BTreeMap<String, Vec<f32>> {
    learner.params.values().into_iter().map(|(name, value)| (name, to_values(&value))).collect()
}

#[test]
fn delegated_parameters_match_built_in_adamw() -> anyhow::Result<()> {
    let settings = ["optimizer.rates.backbone=1e-4", "optimizer.weight_decay=0.5"];
    let (mut built_in, batches) = create_learner(&settings)?;
    let (mut plugin, _) = create_learner(&[settings[0], settings[1], MATRIX_OPTIMIZER])?;
    let (expected, actual) = (built_in.step(&batches, 0.5)?, plugin.step(&batches, 0.5)?);
    assert!((actual.gradient_norm / expected.gradient_norm - 1.0).abs() < 1e-5);
    for ((name, actual), expected) in
        plugin.params.trainable().iter().zip(built_in.params.trainable())
    {
        let error = (actual - expected.1)?.abs()?.flatten_all()?.max(0)?.to_scalar::<f32>()?;
        assert_eq!(error > 1e-6, is_hidden_matrix(name, actual), "{name}: {error}");
    }
    Ok(())
}

#[test]
fn packed_weights_follow_plugin_optimizer() -> anyhow::Result<()> {
    let (mut learner, batches) = create_learner(&[MATRIX_OPTIMIZER])?;
    let build_model =
        |learner: &Learner| learner.get_weights().into_model(&create_lab().parts, &Device::Cpu);
    let compute_logits = |model: &detr::Detr| {
        let output = model.forward(&batches[0].images, &mut Pass::inference()).unwrap();
        to_values(&output.sets.last().unwrap().logits)
    };
    // The model shares the learner's memory, and caches its packed weights from the second pass on.
    let model = build_model(&learner)?;
    let [.., initial_logits] = [(); 3].map(|()| compute_logits(&model));
    learner.step(&batches, 1.0)?;
    assert_ne!(compute_logits(&model), initial_logits);
    assert_eq!(compute_logits(&model), compute_logits(&build_model(&learner)?));
    Ok(())
}

/// A stale bf16 copy of a weight would keep the loss near its initial value.
#[cfg(feature = "emulated-gpu")]
#[test]
fn plugin_optimizer_trains_on_emulated_gpu_as_on_cpu() {
    let compute_losses = |precision: &str| {
        let (mut learner, batches) = create_learner(&[MATRIX_OPTIMIZER, precision]).unwrap();
        [(); 6].map(|()| learner.step(&batches, 1.0).unwrap().loss)
    };
    // The emulation is a setting of one thread, so it gets a thread pool of its own.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).stack_size(64 << 20).build().unwrap();
    let emulation = detr_nn::runtime::Emulation::default();
    let actual = pool.install(|| emulation.run(|| compute_losses("train.bf16=true")));
    let expected = compute_losses("train.bf16=false");
    assert!(expected[5] < 0.85 * expected[0], "{expected:?}");
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert!((actual / expected - 1.0).abs() < 0.05, "{actual}, expected {expected}");
    }
}

#[test]
fn non_finite_gradient_leaves_weights_unchanged() -> anyhow::Result<()> {
    let (mut learner, batches) = create_learner(&[MATRIX_OPTIMIZER, "loss.l1.weight=1e38"])?;
    let expected = copy_parameters(&learner);
    assert!(learner.step(&batches, 1.0).unwrap_err().is::<detr_train::DivergenceError>());
    assert!(copy_parameters(&learner) == expected);
    Ok(())
}

#[test]
fn changing_optimizer_kind_keeps_only_shared_settings() -> anyhow::Result<()> {
    let resolve_optimizer = |setting: &str| {
        let settings = ["optimizer.epsilon=0.5", "optimizer.clip=2", setting];
        create_lab().recipe("paper", &[], &settings).map(|recipe| recipe.optimizer)
    };
    let (adamw, plugin) =
        (resolve_optimizer("optimizer.kind=adamw")?, resolve_optimizer(MATRIX_OPTIMIZER)?);
    assert_eq!(
        [&adamw.settings["epsilon"], &plugin.settings["epsilon"]],
        [&0.5.into(), &1e-8.into()]
    );
    assert_eq!((plugin.max_gradient_norm, plugin.group_learning_rates["backbone"]), (2.0, 1e-5));
    Ok(())
}

#[test]
fn invalid_optimizer_has_specific_error_message() {
    for (setting, expected) in [
        ("optimizer.kind=sgd", "adamw, invalid, matrix"),
        ("optimizer.beta=0.9", "betas, epsilon"),
        (
            "optimizer.betas=[0.9,1]",
            "`optimizer.betas` must be at least 0 and below 1, got [0.9, 1.0]",
        ),
        ("optimizer.betas=[0.9,nan]", "`optimizer.betas[1]` must be a finite number"),
        ("optimizer.rates.encoder=-1", "`optimizer.rates.encoder` cannot be negative, got -1"),
        ("optimizer={kind='invalid',keys=['average']}", "state keys must be distinct"),
        ("optimizer={kind='invalid',keys=['a','a']}", "state keys must be distinct"),
        ("optimizer={kind='invalid',keys=['a.b']}", "contain no dot"),
        ("optimizer={kind='invalid',keys=['a']}", "must have the weight and state"),
    ] {
        let result = create_learner(&[setting])
            .and_then(|(mut learner, batches)| learner.step(&batches, 1.0));
        let message = format!("{:#}", result.unwrap_err());
        assert!(message.contains(expected), "{setting}: {message}");
    }
}

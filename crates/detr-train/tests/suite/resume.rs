//! Nothing overwrites a run's results: not a resume, a second start, divergence or a signal.

use crate::sandbox::{SMALL_RESNET, Sandbox, TINY_DATA, read_tree};
use candle_core::Tensor;
use detr::{TensorFile, Weights};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

#[test]
fn resume_without_state_file_is_rejected_and_changes_nothing() {
    let sandbox = Sandbox::with_fixtures();
    std::fs::remove_file(sandbox.resolve_path("interrupted/state.safetensors")).unwrap();
    let recipe = sandbox.read_text("interrupted/recipe.toml").replace("/example/projects/", "");
    sandbox.write("interrupted/recipe.toml", recipe);
    let before = read_tree(&sandbox.resolve_path("interrupted"));
    sandbox.assert_fails_with("train --resume interrupted", "without its state.safetensors");
    assert!(read_tree(&sandbox.resolve_path("interrupted")) == before);
}

#[test]
fn resume_rejects_changed_labels_and_accepts_moved_data() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let arguments = "--recipe shapes --data data --epochs 2";
    sandbox.run_for_json(&format!("{arguments} --out uninterrupted"));
    sandbox.fail_first_evaluation(&format!("{arguments} --out run"));
    for (split, field, value) in
        [("train", "/bbox/0", 1), ("val", "/bbox/2", 1), ("train", "/image_id", 5)]
    {
        let name = format!("data/annotations/instances_{split}.json");
        let original = sandbox.read(&name);
        sandbox.edit_json(&name, |file| {
            *file["annotations"][0].pointer_mut(field).unwrap() = value.into()
        });
        sandbox.assert_fails_with("train --resume run", "labels or file names have changed");
        sandbox.write(&name, original);
    }
    std::fs::rename(sandbox.resolve_path("data"), sandbox.resolve_path("moved")).unwrap();
    sandbox.assert_fails_with("train --resume run", "give its new path with `--data`");
    sandbox.assert_fails_with("train --resume run --data moved --set seed=1", "own settings");
    let scores = sandbox
        .run_for_json("train --resume run --data moved --set train.gradient_checkpointing=true");
    assert!(sandbox.read("run/last.safetensors") == sandbox.read("uninterrupted/last.safetensors"));
    assert_eq!(sandbox.run_for_json("eval --weights run/last.safetensors"), scores);
}

#[test]
fn concurrent_starts_keep_recipe_of_successful_process() {
    let sandbox = Sandbox::new();
    for attempt in 0..30 {
        let spawn_run = |seed| {
            let arguments =
                format!("{TINY_DATA} --steps 1 --threads 1 --seed {seed} --out {attempt}");
            sandbox
                .build_command(&arguments)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        };
        let successes = [0, 1].map(spawn_run).map(|mut child| child.wait().unwrap().success());
        assert_ne!(successes[0], successes[1]);
        assert_eq!(sandbox.read_recipe(&attempt.to_string())["seed"], u64::from(successes[1]));
    }
}

#[test]
fn locked_output_directory_is_not_written() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.write("locked/metrics.jsonl", "");
    let locks = ["locked/metrics.jsonl", "locked"]
        .map(|name| std::fs::File::open(sandbox.resolve_path(name)).unwrap());
    locks.iter().for_each(|file| file.lock().unwrap());
    for arguments in
        [&format!("{TINY_DATA} --steps 1"), "eval --weights panoptic", "export --weights boxes"]
    {
        sandbox.assert_fails_with(&format!("{arguments} --out locked"), "another process");
    }
    assert_eq!(read_tree(&sandbox.resolve_path("locked")).len(), 1);
}

#[test]
fn weights_that_diverge_before_evaluation_do_not_replace_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.fail_first_evaluation("--recipe shapes --data data --epochs 2 --out run");
    // Huge first moments make the next update diverge, although its loss and gradient are finite.
    let path = sandbox.resolve_path("run/state.safetensors");
    let mut state = TensorFile::read(&path).unwrap();
    let mut header: serde_json::Map<_, _> = state.parse_header(2).unwrap().unwrap();
    let format = header.remove("format").unwrap().as_u64().unwrap() as u32;
    for (_, moment) in state.tensors.iter_mut().filter(|(name, _)| name.starts_with("mean.")) {
        *moment = (moment.ones_like().unwrap() * 1e25).unwrap();
    }
    TensorFile::write(&path, format, &header, &state.tensors).unwrap();

    sandbox.assert_fails_with("train --resume run", "not finite");
    let header: serde_json::Value =
        TensorFile::read(&path).unwrap().parse_header(2).unwrap().unwrap();
    assert_eq!(header["steps"], 1);
    assert!(
        sandbox.run_for_json("eval --weights run/last.safetensors --data data")["bbox"]["ap"]
            .is_number()
    );
}

#[test]
fn corrupt_weights_are_not_saved_evaluated_trained_or_exported() {
    let sandbox = Sandbox::with_fixtures();
    let write_corrupt_weights = |run: &str, name: &str, is_removed: bool| {
        let mut weights = Weights::load(sandbox.resolve_path(run).to_str().unwrap()).unwrap();
        let tensor = weights.tensors.remove(name).unwrap();
        if !is_removed {
            weights.tensors.insert(
                name.into(),
                Tensor::full(f32::NAN, tensor.shape(), tensor.device()).unwrap(),
            );
            assert!(
                weights.save(&sandbox.resolve_path("rejected")).is_err()
                    && !sandbox.resolve_path("rejected").exists()
            );
        }
        let header = serde_json::json!({ "blueprint": weights.blueprint });
        TensorFile::write(&sandbox.resolve_path("corrupt"), 1, &header, &weights.tensors).unwrap();
    };
    write_corrupt_weights("panoptic", "masks.exit.weight", false);
    for arguments in ["eval --data panoptic", "predict data/images", "--data data"] {
        sandbox.assert_fails_with(
            &format!("{arguments} --weights corrupt"),
            "masks.exit.weight are not finite",
        );
    }
    sandbox.run_for_json(&format!("{SMALL_RESNET} --data data --out resnet"));
    for is_removed in [false, true] {
        write_corrupt_weights("resnet", "decoder.norm.weight", is_removed);
        sandbox.assert_fails_with("export --weights corrupt --out exported", "decoder.norm.weight");
        assert!(!sandbox.resolve_path("exported").exists());
    }
}

#[cfg(unix)]
fn send_sigterm(child: &Child) {
    let status =
        std::process::Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status();
    assert!(status.unwrap().success());
}

#[cfg(unix)]
#[test]
fn second_sigterm_exits_during_step() {
    use std::io::BufRead;
    let sandbox = Sandbox::new();
    let arguments = "--set data={train=4000,validation=1} --set train.accumulate=250 --set model.encoder.layers=60 --threads 1 --out run";
    let mut child = sandbox
        .build_command(arguments)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = std::io::BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(" parameters for ")));
    send_sigterm(&child);
    std::thread::sleep(Duration::from_millis(500));
    assert!(child.try_wait().unwrap().is_none());
    send_sigterm(&child);
    let deadline = Instant::now() + Duration::from_secs(5);
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(child.kill().and_then(|()| child.wait()).unwrap().code(), Some(130));
    assert!(!sandbox.resolve_path("run/last.safetensors").exists());
}

//! Training runs are deterministic, resumable, and never overwritten.

use crate::sandbox::{Sandbox, TINY_DATA};
use rand::RngExt;
use std::process::Stdio;
use std::time::Duration;

/// Enables every source of randomness: dropout and augmentation.
const STOCHASTIC: &str = "--set model.transformer.dropout=0.1 --augment paper";

fn assert_same_run(sandbox: &Sandbox, a: &str, b: &str) {
    for file in ["last.safetensors", "best.safetensors", "metrics.jsonl", "scores.json"] {
        assert!(
            sandbox.read(&format!("{a}/{file}")) == sandbox.read(&format!("{b}/{file}")),
            "{file} differs"
        );
    }
}

#[test]
fn seed_determines_run_at_any_thread_count_and_recipe_reproduces_it() {
    let sandbox = Sandbox::new();
    sandbox.run_for_json(&format!(
        "{TINY_DATA} {STOCHASTIC} --steps 6 --seed 1 --threads 2 --out first"
    ));
    sandbox.run_for_json("train --recipe first/recipe.toml --threads 1 --out second");
    assert_same_run(&sandbox, "first", "second");
    sandbox.run_for_json("train --recipe first/recipe.toml --seed 2 --out third");
    assert!(sandbox.read("first/last.safetensors") != sandbox.read("third/last.safetensors"));

    let rows: Vec<serde_json::Value> =
        sandbox.read_text("first/metrics.jsonl").lines().map(|row| row.parse().unwrap()).collect();
    let list_steps = |has_loss| {
        rows.iter()
            .filter(|row| row.get("loss").is_some() == has_loss)
            .map(|row| row["step"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!((list_steps(true), list_steps(false)), (vec![1, 2, 3, 4, 5, 6], vec![4, 6]));
}

#[test]
fn repeatedly_killed_run_equals_uninterrupted_run() {
    let sandbox = Sandbox::new();
    let scores =
        sandbox.run_for_json(&format!("{TINY_DATA} {STOCHASTIC} --epochs 40 --out uninterrupted"));
    sandbox.write("killed/recipe.toml", sandbox.read("uninterrupted/recipe.toml"));
    // Every second kill waits until a file is partly written.
    let partial_files = ["last", "best", "state"]
        .map(|name| sandbox.resolve_path(&format!("killed/{name}.safetensors.partial")));
    let mut rng = detr_core::Seed(0).create_rng();
    for attempt in 0..20 {
        let mut child =
            sandbox.build_command("train --resume killed").stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(rng.random_range(10..120)));
        while attempt % 2 == 1
            && !partial_files[attempt % 3].exists()
            && child.try_wait().unwrap().is_none()
        {
            std::thread::yield_now();
        }
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert_eq!(sandbox.run_for_json("train --resume killed"), scores);
    assert_same_run(&sandbox, "uninterrupted", "killed");
}

#[test]
fn interrupted_evaluation_is_repeated_on_resume() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let arguments = "--recipe shapes --data data --epochs 3";
    sandbox.run_for_json(&format!("{arguments} --out uninterrupted"));
    sandbox.fail_first_evaluation(&format!("{arguments} --out stopped"));
    sandbox.run_for_json("train --resume stopped");
    assert_same_run(&sandbox, "uninterrupted", "stopped");
}

#[cfg(unix)]
#[test]
fn sigterm_saves_checkpoint_and_prints_resume_command() {
    let sandbox = Sandbox::new();
    let arguments = format!("{TINY_DATA} --steps 1000000 --set eval.every=1000000 --out run");
    let child = sandbox
        .build_command(&arguments)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    while !sandbox.resolve_path("run/metrics.jsonl").metadata().is_ok_and(|log| log.len() > 0) {
        std::thread::sleep(Duration::from_millis(10));
    }
    sandbox.assert_fails_with("train --resume run", "another process");
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &format!("kill {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert!(
        String::from_utf8(child.wait_with_output().unwrap().stderr)
            .unwrap()
            .contains("`train --resume run`")
    );
    assert!(sandbox.resolve_path("run/state.safetensors").exists());
}

#[test]
fn existing_run_is_neither_overwritten_nor_changed() {
    let sandbox = Sandbox::new();
    sandbox.run_for_json(&format!("{TINY_DATA} --steps 1 --out run"));
    sandbox.assert_fails_with(&format!("{TINY_DATA} --steps 1 --out run"), "earlier run");
    sandbox.assert_fails_with("ablate ffn --out run", "already holds");
    sandbox.assert_fails_with("eval --weights run --out run", "already holds");
    sandbox.assert_fails_with("train --resume run --steps 2", "own settings");
    sandbox.write(
        "run/recipe.toml",
        sandbox.read_text("run/recipe.toml").replace("steps = 1", "steps = 2"),
    );
    sandbox.assert_fails_with("train --resume run", "was changed");
}

#[test]
fn diverged_run_stops_and_names_step_and_images() {
    Sandbox::new().assert_fails_with(
        &format!("{TINY_DATA} --steps 4 --set optimizer.rate=1e30"),
        "step 2 failed, on scene-",
    );
}

#[test]
fn category_ids_change_no_metric_and_are_preserved() {
    let sandbox = Sandbox::new();
    let [dense, sparse] =
        [("dense", [0, 1, 2]), ("sparse", [7, 9000, 1 << 40])].map(|(name, ids)| {
            sandbox.write_coco_dataset(name, ids);
            // The data set has six images, which is less than one batch.
            sandbox
                .run_for_json(&format!("--recipe shapes --data {name} --steps 3 --out {name}-run"))
        });
    assert_eq!(
        sandbox.read_text("dense-run/metrics.jsonl"),
        sandbox.read_text("sparse-run/metrics.jsonl")
    );
    assert_eq!(sparse["bbox"]["classes"][2]["category_id"], 1u64 << 40);
    assert_eq!(
        sandbox.run_for_json("eval --weights sparse-run/last.safetensors --data dense"),
        dense
    );
}

#[cfg(unix)]
#[test]
fn full_disk_is_reported_and_previous_checkpoint_resumes() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let arguments = "--recipe shapes --data data --epochs 3";
    sandbox.run_for_json(&format!("{arguments} --out uninterrupted"));
    sandbox.fail_first_evaluation(&format!("{arguments} --out full"));

    // A file size limit simulates a full disk: the report fits, and the weights do not.
    let script = format!(
        "trap '' XFSZ; ulimit -f 800; exec {} train --resume full",
        env!("CARGO_BIN_EXE_detr-train")
    );
    let output = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(sandbox.resolve_path(""))
        .output()
        .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("safetensors: could not be written"), "{message}");
    assert!(sandbox.run_for_text("train --resume full").contains("resuming after step 1"));
    assert_same_run(&sandbox, "uninterrupted", "full");
}

#[cfg(target_os = "linux")]
#[test]
fn resident_memory_is_stable_over_twenty_epochs() {
    use std::io::BufRead;
    let sandbox = Sandbox::new();
    let arguments =
        format!("{TINY_DATA} {STOCHASTIC} --set data.train=64 --epochs 100000 --out run");
    let mut child = sandbox.build_command(&arguments).stdout(Stdio::piped()).spawn().unwrap();
    let statm = format!("/proc/{}/statm", child.id());
    let lines = std::io::BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let read_resident_pages =
        |_| std::fs::read_to_string(&statm).unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    let pages: Vec<f64> =
        lines.filter(|line| line.starts_with("epoch")).take(25).map(read_resident_pages).collect();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(pages[24] < 1.25 * pages[4], "{pages:?}");
}

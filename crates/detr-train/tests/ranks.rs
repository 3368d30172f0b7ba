//! Data parallelism over Open MPI, on the CPU.

#[expect(dead_code, reason = "shared with the target `suite`")]
#[path = "suite/sandbox.rs"]
mod sandbox;

use detr::Weights;
use sandbox::Sandbox;
use serde_json::Value;
use std::process::{Command, Stdio};
use std::time::Duration;

const RUN_OPTIONS: &str = "--set data.train=48 --set data.validation=7 --set model.transformer.dropout=0.1 --augment paper --batch-size 3";

/// Starts `line` on `rank_count` ranks. `wrapper` is a shell command that executes its arguments.
fn build_mpirun_command(
    sandbox: &Sandbox,
    rank_count: usize,
    wrapper: &str,
    line: &str,
) -> Command {
    let (binary, mut command) = (sandbox.build_command(line), Command::new("mpirun"));
    command
        .args(
            format!(
                "--allow-run-as-root --oversubscribe --mca btl self,vader -n {rank_count} sh -c"
            )
            .split(' '),
        )
        .args([wrapper, "sh"]);
    command
        .arg(binary.get_program())
        .args(binary.get_args())
        .current_dir(sandbox.resolve_path(""))
        .stdin(Stdio::null());
    command
}

/// Runs `line` on `rank_count` ranks, and returns its JSON output.
fn run_distributed(sandbox: &Sandbox, rank_count: usize, line: &str) -> Value {
    let output = build_mpirun_command(sandbox, rank_count, r#"exec "$@""#, line)
        .arg("--json")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_same_weights(sandbox: &Sandbox, expected_run: &str, actual_run: &str) {
    let [expected, actual] = [expected_run, actual_run].map(|run| {
        Weights::load(sandbox.resolve_path(run).join("last.safetensors").to_str().unwrap())
            .unwrap()
            .tensors
    });
    for (name, weight) in expected {
        let difference = (weight - &actual[&name])
            .and_then(|difference| difference.abs()?.max_all()?.to_scalar::<f32>())
            .unwrap();
        assert!(difference <= 1e-5, "{name}: {difference}");
    }
}

#[test]
fn two_ranks_match_gradient_accumulation_on_one_rank() {
    let sandbox = Sandbox::new();
    let expected = sandbox
        .run_for_json(&format!("{RUN_OPTIONS} --steps 20 --set train.accumulate=2 --out single"));
    assert_eq!(
        run_distributed(&sandbox, 2, &format!("train {RUN_OPTIONS} --steps 20 --out distributed")),
        expected
    );
    assert_same_weights(&sandbox, "single", "distributed");
    assert_eq!(
        sandbox.read_text("single/metrics.jsonl"),
        sandbox.read_text("distributed/metrics.jsonl")
    );
}

#[test]
fn rank_without_objects_does_not_deadlock() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let name = "data/annotations/instances_train.json";
    let mut file: Value = sandbox.read_text(name).parse().unwrap();
    file["annotations"].as_array_mut().unwrap().retain(|object| object["image_id"] == 0);
    sandbox.write(name, file.to_string());

    let line = "train --recipe shapes --data data --batch-size 1 --steps 6";
    assert_eq!(
        run_distributed(&sandbox, 2, &format!("{line} --out distributed")),
        sandbox.run_for_json(&format!("{line} --set train.accumulate=2 --out single"))
    );
    assert_same_weights(&sandbox, "single", "distributed");
}

#[test]
fn killed_rank_aborts_job_which_resumes_on_any_rank_count() {
    let sandbox = Sandbox::new();
    let line = format!("train {RUN_OPTIONS} --steps 100");
    run_distributed(&sandbox, 2, &format!("{line} --out uninterrupted"));

    let record_pid = r#"echo $$ > "pid-$OMPI_COMM_WORLD_RANK"; exec "$@""#;
    let mut job = build_mpirun_command(&sandbox, 2, record_pid, &format!("{line} --out same"))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !sandbox.resolve_path("same/state.safetensors").exists() {
        assert!(job.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -9 {}", sandbox.read_text("pid-1"))])
            .status()
            .unwrap()
            .success()
    );
    assert!(!job.wait().unwrap().success() && !sandbox.resolve_path("same/scores.json").exists());

    for (copy, file) in ["fewer", "more"].into_iter().flat_map(|copy| {
        ["recipe.toml", "state.safetensors", "metrics.jsonl"].map(|file| (copy, file))
    }) {
        sandbox.write(&format!("{copy}/{file}"), sandbox.read(&format!("same/{file}")));
    }
    run_distributed(&sandbox, 2, "train --resume same");
    sandbox.run_for_json("train --resume fewer");
    assert_same_weights(&sandbox, "uninterrupted", "same");
    assert_same_weights(&sandbox, "uninterrupted", "fewer");
    // Three ranks take two images each, so the micro-batches differ but the step count is equal.
    run_distributed(&sandbox, 3, "train --resume more");
    assert_eq!(
        sandbox.read_text("more/metrics.jsonl").lines().count(),
        sandbox.read_text("uninterrupted/metrics.jsonl").lines().count()
    );
}

#[test]
fn cores_are_divided_among_ranks() {
    let (sandbox, core_count) =
        (Sandbox::new(), std::thread::available_parallelism().unwrap().get());
    for rank_count in [1, 2] {
        // Without `exec`, the rank is the child of a wrapper that Open MPI has pinned too.
        let output = build_mpirun_command(
            &sandbox,
            rank_count,
            r#""$@"; true"#,
            &format!("{RUN_OPTIONS} --steps 1"),
        )
        .output()
        .unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let thread_count = stdout
            .split_once("device cpu (")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse::<usize>().ok());
        assert!(
            thread_count.is_some_and(
                |count| ((core_count / rank_count).max(1)..=core_count).contains(&count)
            ),
            "{stdout}"
        );
    }
}

#[test]
fn tasks_that_do_not_join_mpi_are_refused() {
    // Without PMIx, each task of `srun` starts an MPI world of its own.
    let sandbox = Sandbox::new();
    let variables =
        [("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_LOCALID", "0"), ("OMPI_MCA_btl", "self")];
    let output = sandbox
        .build_command(&format!("train {RUN_OPTIONS} --steps 1 --out run"))
        .envs(variables)
        .output()
        .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && message.contains("2 tasks, but MPI's world has 1"),
        "{message}"
    );
    assert!(!sandbox.resolve_path("run").exists());
}

//! The matching diagnostics are logged at each evaluation, and do not change the run.

use crate::sandbox::{Sandbox, TINY_DATA, read_tree};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

fn read_rows(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    let log = sandbox.read_text(&format!("{run}/metrics.jsonl"));
    log.lines().map(|row| row.parse().unwrap()).collect()
}

fn read_diagnostics(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    read_rows(sandbox, run).iter().filter_map(|row| row.get("matching").cloned()).collect()
}

#[test]
fn diagnostics_change_no_weight_and_no_other_metric() {
    let sandbox = Sandbox::new();
    let options = format!(
        "{TINY_DATA} --epochs 2 --augment paper --set model.transformer.dropout=0.1 \
         --ablation denoising --ablation groups --ablation average"
    );
    sandbox.run_for_json(&format!("{options} --out on"));
    sandbox.run_for_json(&format!("{options} --set eval.matching_diagnostics=false --out off"));
    assert!(sandbox.read("on/last.safetensors") == sandbox.read("off/last.safetensors"));
    let mut rows = read_rows(&sandbox, "on");
    let removed = rows.iter_mut().filter_map(|row| row.as_object_mut()?.remove("matching"));
    // Query groups and denoising queries exist only in training.
    assert_eq!(Vec::from_iter(removed.map(|matching| matching["queries"].clone())), [10, 10]);
    assert_eq!(rows, read_rows(&sandbox, "off"));
}

#[test]
fn diagnostics_reach_log_tensorboard_and_report() {
    let sandbox = Sandbox::new();
    sandbox.run_for_json(
        "--set data={train=104,validation=2} --batch-size 52 --image-size 32 --epochs 2 \
         --ablation no-aux-loss --set schedule={warmup=0.5,decay=0.0} --out run",
    );
    let learning_rates = read_rows(&sandbox, "run").into_iter();
    let learning_rates = learning_rates.filter_map(|row| row["learning_rate"].as_f64());
    assert_eq!(Vec::from_iter(learning_rates), [5e-4, 1e-3, 1e-3, 1e-3]);

    let [first, second] = &read_diagnostics(&sandbox, "run")[..] else { panic!("two evaluations") };
    assert!(first.get("instability").is_none() && second["instability"].is_f64());
    assert_eq!([&first["images"], &second["images"]], [2, 2]);
    assert_eq!(first["objects"], second["objects"]);
    assert_eq!(second["layer_agreements"].as_array().unwrap().len(), 2);

    let mut files = read_tree(&sandbox.resolve_path("run")).into_iter();
    let (_, events) = files.find(|(name, _)| name.to_string_lossy().contains("tfevents")).unwrap();
    for (tag, expected_count) in [
        ("matching/instability", 1),
        ("matching/layer_agreements/1", 2),
        ("matching/unmatched_queries", 2),
        ("learning_rate", 4),
    ] {
        assert_eq!(String::from_utf8_lossy(&events).matches(tag).count(), expected_count, "{tag}");
    }
    let report = sandbox.read_text("run/report.html");
    for label in [
        "matching instability",
        "layer agreement",
        "never-matched queries",
        "giou loss",
        "learning rate",
        "gradient norm",
    ] {
        assert!(report.contains(label), "{label}");
    }
}

#[test]
fn constant_weights_have_zero_instability() {
    let sandbox = Sandbox::new();
    // The updates are far below the resolution of f32, or leave a zero parameter negligible.
    sandbox.run_for_json(&format!("{TINY_DATA} --epochs 2 --set optimizer.rate=1e-30 --out run"));
    assert_eq!(read_diagnostics(&sandbox, "run")[1]["instability"], 0.0);
}

#[test]
fn resumed_run_compares_with_evaluation_before_its_checkpoint() {
    let sandbox = Sandbox::new();
    let options = format!("{TINY_DATA} --epochs 12");
    sandbox.run_for_json(&format!("{options} --out uninterrupted"));

    // A supervised run saves and stops when its standard input closes.
    let mut command = sandbox.build_command(&format!("train {options} --supervised --out resumed"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("epoch 1,")));
    child.wait().unwrap();

    sandbox.run_for_json("train --resume resumed");
    let expected = read_diagnostics(&sandbox, "uninterrupted");
    assert!(expected[1..].iter().all(|matching| matching["instability"].is_f64()));
    assert_eq!(read_diagnostics(&sandbox, "resumed"), expected);
}

//! Ablation studies: the `ablate` subcommand and its reports.

use crate::sandbox::{Sandbox, TINY_DATA};
use std::collections::BTreeMap;

const STUDY: &str = r#"
description = "Special <characters>"
ablations = ["no-ffn"]

[[rows]]
name = "=1+1 <b>&\"|../x_"
set.model.decoder.queries = 5

[grid]
"model.decoder.layers" = [1, 3]
model.transformer.norm = ["post"]
"#;

#[test]
fn study_shares_runs_resumes_and_escapes_names() {
    let sandbox = Sandbox::new();
    sandbox.write("special.toml", format!("\u{feff}{}", STUDY.replace('\n', "\r\n")));
    let arguments = format!(
        "ablate ffn special.toml --recipe shapes {TINY_DATA} --steps 2 --seeds 2 --out study"
    );
    sandbox.run_for_json(&format!("{arguments} --shard 0/2"));
    assert!(!sandbox.resolve_path("study/report.md").exists());
    let get_modification_time = || {
        sandbox
            .resolve_path("study/runs/baseline/seed-42/state.safetensors")
            .metadata()
            .unwrap()
            .modified()
            .unwrap()
    };
    let (before, report) = (get_modification_time(), sandbox.run_for_json(&arguments));
    assert_eq!(get_modification_time(), before);

    // The baseline, no-ffn, five queries and one layer. The grid's other row equals the baseline.
    assert_eq!(
        sandbox
            .resolve_path("study/runs")
            .read_dir()
            .unwrap()
            .filter(|entry| entry.as_ref().unwrap().path().is_dir())
            .count(),
        4
    );
    let rows = report["studies"][1]["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 5);
    assert!(rows.iter().all(|row| row["ap_by_seed"].as_array().unwrap().len() == 2));
    assert!(
        rows[1]["margin"].is_number()
            && rows[1]["parameters"].as_u64() < rows[0]["parameters"].as_u64()
    );

    assert!(
        sandbox.read_text("study/report.md").contains("| no-ffn | ")
            && sandbox.read_text("study/report.md").contains(r#"&lt;b\>\&"\|../x\_"#)
    );
    assert!(sandbox.read_text("study/report.csv").contains("\n\"'=1+1"));
    assert!(sandbox.read_text("study/report.tex").contains(r"$<$b$>$\&"));
    assert!(
        sandbox.read_text("study/report.html").contains("<svg")
            && !sandbox.read_text("study/report.html").contains("<b>")
    );
    sandbox.assert_fails_with(&arguments.replace("--steps 2", "--steps 3"), "other settings");
}

#[test]
fn failed_run_is_reported_and_other_runs_finish() {
    let sandbox = Sandbox::new();
    let command = format!("ablate ffn --recipe shapes {TINY_DATA} --steps 1 --seeds 1 --out study");
    let state_path = "study/runs/no-ffn/seed-42/state.safetensors";
    sandbox.write(state_path, "corrupt");
    sandbox.assert_fails_with(&format!("{command} --resolve 2"), "1 runs failed");
    assert!(sandbox.read_text("study/report.md").contains("(0 seeds)"));

    std::fs::remove_file(sandbox.resolve_path(state_path)).unwrap();
    assert!(sandbox.run_for_json(&command)["studies"][0]["rows"][1]["change"].is_number());
}

/// Returns the row at `index` of a report's CSV, by column name.
pub fn read_csv_row(sandbox: &Sandbox, directory: &str, index: usize) -> BTreeMap<String, String> {
    let mut reader =
        csv::Reader::from_path(sandbox.resolve_path(directory).join("report.csv")).unwrap();
    reader.deserialize().nth(index).unwrap().unwrap()
}

#[test]
fn studies_compare_primary_metric_of_their_task_and_name_it() {
    let sandbox = Sandbox::with_fixtures();
    let rows =
        "rows = [{ name = 'fast', set.optimizer.rate = 0.05, set.optimizer.rates.masks = 0.05 }]";
    sandbox.write("primary.toml", rows);
    sandbox.write("small.toml", format!("compare = 'ap_small'\n{rows}"));
    for (options, metric, label, pointer) in [
        (
            "primary.toml --recipe panoptic/recipe.toml --weights panoptic",
            "pq",
            "ΔPQ",
            "/panoptic/pq",
        ),
        (
            "primary.toml --recipe instance --weights boxes --data data",
            "mask_ap",
            "Δmask AP",
            "/segm/ap",
        ),
        ("small.toml --weights boxes --data data", "ap_small", "ΔAPS", "/bbox/ap_small"),
    ] {
        sandbox.run_for_json(&format!("ablate {options} --steps 2 --seeds 1 --out {metric}"));
        let row = read_csv_row(&sandbox, metric, 1);
        for (column, pointer) in [("change", pointer), ("ap_change", "/bbox/ap")] {
            let [baseline, variant] = ["baseline", "fast"].map(|name| {
                let scores =
                    sandbox.read_json(&format!("{metric}/runs/{name}/seed-42/scores.json"));
                scores.pointer(pointer).unwrap().as_f64().unwrap()
            });
            assert_eq!(
                row[column],
                format!("{:.2}", 100.0 * (variant - baseline)),
                "{metric} {column}"
            );
        }
        assert!(row["metric"] == metric && row["change"] != "0.00", "{row:?}");
        assert!(sandbox.read_text(&format!("{metric}/report.md")).contains(label));
    }
}

#[test]
fn report_keeps_earlier_studies_and_changed_inputs_are_rejected() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.write("queries.toml", "grid.model.decoder.queries = [2]");
    let options = "--data data --weights boxes/last.safetensors --steps 1 --seeds 1 --out both";
    for study in ["ffn", "queries.toml", "queries.toml"] {
        sandbox.run_for_json(&format!("ablate {study} {options}"));
    }
    assert_eq!(sandbox.read_text("both/report.csv").lines().count(), 5);
    assert_eq!(
        [1, 3].map(|index| read_csv_row(&sandbox, "both", index)["ablation"].clone()),
        ["no-ffn", "model.decoder.queries=2"]
    );
    assert_eq!(sandbox.read_text("both/report.html").matches("<svg").count(), 8);

    sandbox.run_for_json("--data data --weights boxes --steps 1 --out retrained");
    for (name, contents, expected) in [
        (
            "data/labels.json",
            sandbox
                .read_text("data/labels.json")
                .replacen("\"category_id\":1", "\"category_id\":2", 1)
                .into(),
            "its labels have changed",
        ),
        ("data/images/0.png", sandbox.read("data/images/1.png"), "its images have changed"),
        (
            "boxes/last.safetensors",
            sandbox.read("retrained/last.safetensors"),
            "other starting weights",
        ),
    ] {
        let original = sandbox.read(name);
        sandbox.write(name, contents);
        sandbox.assert_fails_with(&format!("ablate ffn {options}"), expected);
        sandbox.write(name, original);
    }
}

//! The statistics of a study's report: intervals, `--resolve`, divergence, convergence and error types.

use crate::sandbox::{Sandbox, TINY_DATA};
use crate::studies::read_csv_row;
use serde_json::{Value, json};

const FIRST_SEED: usize = 42;

fn format_command(study: &str, options: &str) -> String {
    format!("ablate {study} --recipe shapes {TINY_DATA} {options} --out study")
}

/// Replaces the value at `pointer` in the stored scores of the runs of `row`, in seed order.
fn overwrite_scores(sandbox: &Sandbox, row: &str, pointer: &str, values: Value) {
    for (seed, value) in (FIRST_SEED..).zip(values.as_array().unwrap()) {
        sandbox.edit_json(&format!("study/runs/{row}/seed-{seed}/scores.json"), |scores| {
            *scores.pointer_mut(pointer).unwrap() = value.clone();
        });
    }
}

/// Returns the cells of the CSV row at `index` in these space-separated `columns`.
fn read_csv_cells(sandbox: &Sandbox, index: usize, columns: &str) -> Vec<String> {
    let row = read_csv_row(sandbox, "study", index);
    columns.split(' ').map(|column| row[column].clone()).collect()
}

fn assert_contains(sandbox: &Sandbox, extension: &str, expected: &str) {
    let document = sandbox.read_text(&format!("study/report.{extension}"));
    assert!(document.contains(expected), "expected {expected} in {document}");
}

#[test]
fn report_has_intervals_convergence_and_error_types_of_stored_runs() {
    let sandbox = Sandbox::new();
    let command = format_command("ffn", "--steps 1");
    sandbox.run_for_json(&command);
    assert_contains(&sandbox, "md", "too few evaluations");

    // The differences are -5, -6 and -7 AP, and t is 5.204 for 2 degrees of freedom at 96.5%.
    overwrite_scores(&sandbox, "baseline", "/bbox/ap", json!([0.50, 0.60, 0.70]));
    overwrite_scores(&sandbox, "no-ffn", "/bbox/ap", json!([0.45, 0.54, 0.63]));
    overwrite_scores(&sandbox, "baseline", "/bbox/errors/duplicate/count", json!([10, 20, 30]));
    overwrite_scores(&sandbox, "no-ffn", "/bbox/errors/duplicate/count", json!([15, 26, 37]));
    for (row, gain) in [("baseline", 0.01), ("no-ffn", 0.035)] {
        overwrite_scores(&sandbox, row, "/bbox/errors/missed/ap50_gain", json!([gain, gain, gain]));
    }
    for seed in FIRST_SEED..FIRST_SEED + 3 {
        let mut scores = sandbox.read_json(&format!("study/runs/baseline/seed-{seed}/scores.json"));
        let rows = [(50, 0.4), (100, 0.6)].map(|(step, ap)| {
            (scores["step"], scores["bbox"]["ap"]) = (json!(step), json!(ap));
            format!("{scores}\n")
        });
        sandbox.write(&format!("study/runs/baseline/seed-{seed}/metrics.jsonl"), rows.concat());
    }
    let report = sandbox.run_for_json(&command);
    let columns = "change change_low change_high test is_resolved bound";
    assert_eq!(
        read_csv_cells(&sandbox, 1, columns),
        ["-6.00", "-9.00", "-3.00", "paired_t", "true", ""]
    );
    assert_eq!(
        read_csv_cells(&sandbox, 0, "score_deviation final_gain is_rising"),
        ["10.00", "4.00", "true"]
    );
    assert_contains(&sandbox, "md", "| -6.0 ± 3.0 | paired t | resolved |");
    assert_contains(&sandbox, "md", "| still rising |");
    assert_contains(&sandbox, "html", "<td>26.0 (+6.0 ± 3.0)</td>");
    assert_contains(&sandbox, "html", "<td>3.5 (+2.5 ± 0.0)</td>");
    let duplicates = &report["studies"][0]["rows"][1]["errors"][3];
    assert_eq!(
        (&duplicates["name"], &duplicates["count"]["change"]),
        (&json!("duplicate"), &json!(6.0))
    );

    // Both samples have a deviation of 10 AP, and t is 3.135 for 4 degrees of freedom.
    overwrite_scores(&sandbox, "no-ffn", "/bbox/ap", json!([0.69, 0.59, 0.49]));
    overwrite_scores(&sandbox, "no-ffn", "/bbox/errors", json!([null, null, null]));
    sandbox.run_for_json(&command);
    assert_eq!(
        read_csv_cells(&sandbox, 1, columns),
        ["-1.00", "-26.60", "24.60", "welch_t", "false", "26.60"]
    );
    assert_contains(&sandbox, "md", "| Welch's t | unresolved, within ±26.7 |");
    assert_contains(&sandbox, "html", "<td>no-ffn</td><td>0</td><td>n&#x2f;a</td>");

    overwrite_scores(&sandbox, "baseline", "/bbox/errors", json!([null, null, null]));
    sandbox.run_for_json(&command);
    assert_contains(&sandbox, "html", "No run of this study has stored its error types");
}

#[test]
fn resolve_stops_on_width_or_seed_limit_and_ignores_significance() {
    let sandbox = Sandbox::new();
    let run_study = |options: &str| {
        let report = sandbox.run_for_json(&format_command("ffn", &format!("--steps 1 {options}")));
        let row = &report["studies"][0]["rows"][1];
        assert_eq!(report["seeds"], row["ap_by_seed"].as_array().unwrap().len());
        (report["seeds"].as_u64().unwrap(), row["is_resolved"].as_bool().unwrap())
    };
    assert_eq!(run_study("--resolve 50").0, 5);

    // The interval is narrow, and contains zero.
    overwrite_scores(&sandbox, "baseline", "/bbox/ap", json!([0.1, 0.2, 0.3, 0.4, 0.5]));
    overwrite_scores(&sandbox, "no-ffn", "/bbox/ap", json!([0.101, 0.199, 0.3, 0.4, 0.5]));
    assert_eq!(run_study("--resolve 1"), (5, false));

    // The interval is 12 ± 11.7 AP. A sixth seed, whose runs score about 0, narrows it to ± 10.5.
    overwrite_scores(&sandbox, "no-ffn", "/bbox/ap", json!([0.1, 0.3, 0.4, 0.6, 0.7]));
    assert_eq!(run_study("--resolve 11 --seeds 5"), (5, true));
    assert_eq!(run_study("--resolve 11").0, 6);
    assert!(!sandbox.resolve_path("study/runs/baseline/seed-48").exists());
    // Seeds that have finished stay in the report.
    assert_eq!(run_study("--resolve 50").0, 6);
}

#[test]
fn invalid_resolve_options_are_rejected() {
    let sandbox = Sandbox::new();
    for value in ["0", "-2", "nan", "inf", "two"] {
        sandbox.assert_fails_with(&format!("ablate ffn --resolve {value}"), "above 0");
    }
    sandbox.assert_fails_with("ablate ffn --resolve 2 --shard 0/2 --out study", "--shard");
}

#[test]
fn diverged_run_scores_zero_and_is_not_retrained() {
    // After 1 step the evaluation detects the divergence, and otherwise the second step does.
    for step_count in [1, 3] {
        let sandbox = Sandbox::new();
        sandbox.write("rates.toml", "rows = [{ name = 'unstable', set.optimizer.rate = 1e30 }]");
        let command = format_command("rates.toml", &format!("--steps {step_count} --seeds 2"));
        let report = sandbox.run_for_json(&command);
        let row = &report["studies"][0]["rows"][1];
        assert_eq!(row["diverged_seeds"], json!([42, 43]));
        assert_eq!(row["ap_by_seed"], json!([0.0, 0.0]));
        assert!(sandbox.read_text("study/runs/unstable/seed-42/diverged.txt").contains("finite"));

        // With scores, seed 42 counts as a run that has converged.
        let [source, destination] =
            ["baseline", "unstable"].map(|row| format!("study/runs/{row}/seed-42/scores.json"));
        sandbox.write(&destination, sandbox.read(&source));
        overwrite_scores(&sandbox, "unstable", "/bbox/ap", json!([0.6]));
        let read_output = || sandbox.read_text("study/runs/unstable/seed-43/output.log");
        let output = read_output();
        sandbox.run_for_json(&command);
        assert_eq!(read_output(), output);
        assert_eq!(
            read_csv_cells(&sandbox, 1, "ap ap_by_seed diverged_seeds"),
            ["30.00", "60.00 0.00", "43"]
        );
        assert_contains(&sandbox, "md", "; 1 diverged |");
        assert_contains(&sandbox, "tex", "The row unstable diverged with seed 43.");
    }
}

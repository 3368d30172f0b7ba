//! A run or a report row is labelled with an ablation only if the ablation is in effect.

use crate::sandbox::{Sandbox, TINY_DATA};
use serde_json::json;

#[test]
fn ablations_listed_in_file_or_setting_are_applied() {
    let sandbox = Sandbox::new();
    sandbox.write("listed.toml", "base = 'shapes'\nablations = ['no-encoder']");
    sandbox.write(
        "resolved.toml",
        sandbox
            .run_for_text("inspect --toml")
            .replace("ablations = []", "ablations = ['no-encoder']"),
    );
    for options in
        ["--recipe listed.toml", "--recipe resolved.toml", "--set ablations=['no-encoder']"]
    {
        let recipe = sandbox.run_for_json(&format!("inspect --toml {options}"));
        assert_eq!(
            (&recipe["model"]["encoder"]["layers"], &recipe["ablations"]),
            (&json!(0), &json!(["no-encoder"]))
        );
    }
    sandbox.write("unknown.toml", "ablations = ['no-decoder']");
    sandbox.assert_fails_with("inspect --recipe unknown.toml", "unknown ablation `no-decoder`");
}

#[test]
fn overridden_and_ineffective_ablations_are_not_labelled() {
    let sandbox = Sandbox::new();
    for (options, expected) in [
        ("--ablation no-encoder --set model.encoder.layers=1", &[][..]),
        ("--ablation no-giou --set loss.giou.weight=2", &[]),
        ("--ablation no-giou --set loss.giou.weight=0", &["no-giou"]),
        ("--recipe fast --ablation mixed-queries", &[]),
        ("--ablation no-encoder --ablation no-encoder-pos", &["no-encoder"]),
        ("--ablation no-aux-loss --set model.decoder.layers=1", &[]),
        ("--ablation no-ffn --ablation no-ffn --ablation average", &["no-ffn", "average"]),
    ] {
        assert_eq!(
            sandbox.run_for_json(&format!("inspect --toml {options}"))["ablations"],
            json!(expected),
            "{options}"
        );
    }
    let output = sandbox.run_for_text(&format!(
        "{TINY_DATA} --steps 1 --ablation no-encoder --set model.encoder.layers=1"
    ));
    assert!(
        output.starts_with("recipe shapes, ") && output.contains("no-encoder is overridden"),
        "{output}"
    );
    assert!(sandbox.resolve_path("runs/shapes-1").exists());
}

#[test]
fn report_rows_state_ablations_that_are_not_in_effect() {
    let sandbox = Sandbox::new();
    let row =
        "rows = [{ name = 'shallow', ablations = ['no-encoder'], set.model.encoder.layers = 3 }]";
    sandbox.write("study.toml", format!("ablations = ['encoder-3']\n{row}"));
    let report = sandbox.run_for_json(&format!(
        "ablate study.toml --recipe shapes {TINY_DATA} --set model.encoder.layers=3 --steps 1 --seeds 1"
    ));
    let rows = &report["studies"][0]["rows"];
    assert_eq!(
        (&rows[1]["name"], &rows[1]["paper_change"]),
        (&json!("encoder-3 (encoder-3 has no effect)"), &json!(null))
    );
    assert_eq!(rows[2]["name"], "shallow (no-encoder is overridden by a later setting)");
}

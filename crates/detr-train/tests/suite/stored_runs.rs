//! Runs that earlier releases stored: they load, reproduce their metrics, and resume.

use crate::sandbox::Sandbox;
use serde_json::Value;

/// Asserts that `actual` has every field of `expected`, with a relative tolerance of 1e-4.
fn assert_close(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| assert_close(&actual[key], value, &format!("{path}.{key}"))),
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            (0..items.len()).for_each(|index| assert_close(&actual[index], &items[index], path));
        }
        Value::Number(number) => {
            let (actual, expected) = (actual.as_f64().expect(path), number.as_f64().unwrap());
            assert!(
                (actual - expected).abs() <= 1e-4 * expected.abs().max(1.0),
                "{path}: {actual}, expected {expected}"
            );
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

fn read_losses(sandbox: &Sandbox, name: &str) -> Value {
    let text = sandbox.read_text(name);
    text.lines().map(|row| row.parse::<Value>().unwrap()["loss"].take()).collect()
}

#[test]
fn format_1_weights_reproduce_predictions_and_metrics() {
    let sandbox = Sandbox::with_fixtures();
    for run in ["boxes", "panoptic", "fast"] {
        let actual = sandbox.run_for_json(&format!(
            "predict --weights {run}/last.safetensors --threshold 0 data/images/0.png"
        ));
        assert_close(&actual, &sandbox.read_json(&format!("{run}/expected-prediction.json")), run);
    }
    for (run, data) in [("boxes", "--data data"), ("panoptic", "")] {
        let expected = sandbox.read_json(&format!("{run}/scores.json"));
        assert!(expected["bbox"]["ap"].as_f64() > Some(0.0));
        assert_close(
            &sandbox.run_for_json(&format!("eval --weights {run} {data}")),
            &expected,
            run,
        );
        assert_eq!(sandbox.run_for_json(&format!("train --resume {run} {data}")), expected);
    }
}

#[test]
fn format_1_runs_resume_with_losses_of_uninterrupted_runs() {
    let sandbox = Sandbox::with_fixtures();
    for run in ["interrupted", "fast"] {
        assert!(
            sandbox
                .run_for_text(&format!("train --resume {run} --data data"))
                .contains("resuming after step 3")
        );
        let [actual, expected] = ["metrics", "expected-metrics"]
            .map(|name| read_losses(&sandbox, &format!("{run}/{name}.jsonl")));
        assert_close(&actual, &expected, run);
    }
}

#[test]
fn format_1_recipe_reproduces_its_run() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json("--recipe interrupted/recipe.toml --data data --out again");
    let expected = read_losses(&sandbox, "interrupted/expected-metrics.jsonl");
    assert_close(&read_losses(&sandbox, "again/metrics.jsonl"), &expected, "loss");
}

#[test]
fn format_1_run_keeps_its_hold_out() {
    let sandbox = Sandbox::with_fixtures();
    let expected = [0, 7].into();
    std::fs::copy(
        sandbox.resolve_path("boxes/last.safetensors"),
        sandbox.resolve_path("copy.safetensors"),
    )
    .unwrap();
    assert_eq!(sandbox.list_evaluated_images("--weights copy.safetensors --data data"), expected);

    sandbox.run_for_json("--weights boxes --data data --steps 1 --out after-move");
    sandbox.run_for_json("train --resume boxes --data data");
    std::fs::remove_file(sandbox.resolve_path("boxes/data.json")).unwrap();
    sandbox.run_for_json("--weights boxes --data data --steps 1 --out second");
    for run in ["boxes", "after-move", "second"] {
        assert_eq!(sandbox.list_evaluated_images(&format!("--weights {run}")), expected);
    }
    crate::hold_out::remove_image(&sandbox, 0);
    sandbox.assert_fails_with("eval --weights boxes", "its hold-out is lost");
}

#[test]
fn format_1_study_keeps_its_runs_and_its_report() {
    let sandbox = Sandbox::with_fixtures();
    for name in ["baseline", "no-ffn"].map(|row| format!("study/runs/{row}/seed-42/recipe.toml")) {
        let root = sandbox.resolve_path("").canonicalize().unwrap();
        sandbox.write(
            &name,
            sandbox.read_text(&name).replace("/example/projects", root.to_str().unwrap()),
        );
    }
    let report = sandbox.read_text("study/report.md");
    let model = "--image-size 32 --set model.backbone={kind='small',stages=[[4],[8],[8]],groups=2} \
        --set model.transformer={width=8,heads=2,feed_forward=8} --set model.encoder.layers=1 --set model.decoder.layers=1";
    sandbox.run_for_json(&format!(
        "ablate ffn --recipe shapes {model} --data data --steps 1 --seeds 2 --out study"
    ));
    assert!(!sandbox.resolve_path("study/runs/baseline/seed-42/last.safetensors").exists());
    assert_eq!(sandbox.read_recipe("study/runs/baseline/seed-43")["eval"]["hold_out"], "shuffle");
    assert_eq!(sandbox.read_text("study/format-1-report.md"), report);
}

#[test]
fn format_2_run_and_study_archive_load() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.copy_fixtures("format-2");
    let expected = sandbox.read_json("run/scores.json");
    let weights = detr::Weights::load(sandbox.resolve_path("run").to_str().unwrap()).unwrap();
    assert_eq!(
        weights.blueprint.thresholds.detection,
        expected["threshold"].as_f64().map(|value| value as f32)
    );
    assert_close(
        &sandbox.run_for_json("eval --weights run --data data")["bbox"],
        &expected["bbox"],
        "bbox",
    );
    let output = sandbox.run_for_text("eval --weights run --data data/labels.json");
    assert!(output.contains("trained on 18 of the requested images"), "{output}");
    assert_eq!(sandbox.run_for_json("train --resume run --data data"), expected);

    sandbox.write("queries.toml", "grid.model.decoder.queries = [2]");
    sandbox.run_for_json("ablate queries.toml --weights run --set data={train=2,validation=2} --steps 1 --seeds 1 --out archived");
    assert!(sandbox.read_text("archived/report.md").contains("| no-ffn | "));
}

//! The plug-in trains, and its checkpoint rebuilds it.

use std::process::Command;

#[test]
fn loss_decreases_and_saved_weights_reproduce_metrics() {
    let directory = tempfile::tempdir().unwrap();
    let run = |arguments: &str| {
        let output = Command::new(env!("CARGO_BIN_EXE_fourier-positions"))
            .current_dir(&directory)
            .args(arguments.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    let metrics =
        run("--ablation fourier-pos --steps 80 --set data.validation=20 --out run --json");
    assert_eq!(run("eval --weights run --json"), metrics);

    let log = std::fs::read_to_string(directory.path().join("run/metrics.jsonl")).unwrap();
    let losses: Vec<_> = log
        .lines()
        .filter_map(|row| row.parse::<serde_json::Value>().unwrap()["loss"].as_f64())
        .collect();
    assert!(losses[70..].iter().sum::<f64>() < 0.8 * losses[..10].iter().sum::<f64>());
}

//! The plug-in trains, and runs as a row of a study.

use std::process::Command;

#[test]
fn conv_head_learns_in_study_with_padded_batches() {
    let directory = tempfile::tempdir().unwrap();
    let arguments = "ablate conv-head --recipe shapes --augment paper --steps 250 --batch-size 8 --seeds 1 --set data.validation=40 --json";
    let output = Command::new(env!("CARGO_BIN_EXE_conv-head"))
        .current_dir(&directory)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let row = &report["studies"][0]["rows"][2];
    assert_eq!(row["name"], "conv-head");
    assert!(row["ap50"].as_f64().unwrap() > 0.1, "{row}");
}

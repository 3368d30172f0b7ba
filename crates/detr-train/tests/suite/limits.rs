//! A run that exceeds the memory or a size limit is rejected before its first step.

use crate::sandbox::{Sandbox, TINY_DATA};

#[cfg(target_os = "linux")]
#[test]
fn oversized_model_or_batch_is_rejected_without_creating_output_directory() {
    let sandbox = Sandbox::new();
    for (arguments, expected) in [
        ("--image-size 4096", "image size is 4096"),
        ("--batch-size 16000", "batch size is 16000"),
        ("--set model.decoder.queries=1000000", "`model.decoder.queries` must be at most"),
        ("--set model.transformer.width=16384", "lower `model.transformer.width`"),
        ("ablate ffn --image-size 4096", "image size is 4096"),
    ] {
        // 8 GiB of address space, so that the outcome does not depend on the machine.
        let script = format!(
            "ulimit -v 8388608; exec {} {arguments} --threads 1 --out run",
            env!("CARGO_BIN_EXE_detr-train")
        );
        let mut command = std::process::Command::new("sh");
        let output =
            command.args(["-c", &script]).current_dir(sandbox.resolve_path("")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains(expected),
            "{arguments}: {message}"
        );
        assert!(!sandbox.resolve_path("run").exists());
    }
}

#[test]
fn too_many_tiles_are_rejected_before_training() {
    let sandbox = Sandbox::new();
    sandbox.assert_fails_with(
        &format!("{TINY_DATA} --steps 1 --set data.size=512 --set model.tile=16 --out run"),
        "raise `model.tile`",
    );
    assert!(!sandbox.resolve_path("run").exists());
}

//! The plug-in through its command line.

#[path = "../../test_support.rs"]
mod test_support;

#[test]
fn trains_resumes_and_predicts() {
    test_support::assert_trains_resumes_and_predicts(
        env!("CARGO_BIN_EXE_rotary-positions"),
        "--ablation rotary-pos",
    );
}

//! Ctrl-C and SIGTERM during training.

use crate::process::CancellationToken;
use anyhow::Result;
use std::io::Write;
use std::time::{Duration, Instant};

/// Signals within this interval count as one: `timeout` signals the process and then its whole group.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(50);
/// The shell's status for a process that Ctrl-C ended.
const INTERRUPTED_STATUS: i32 = 130;

/// From now on, the first signal cancels `cancellation`, and a second exits immediately.
/// Files are replaced atomically, so that leaves the last checkpoint intact.
pub fn install_signal_handler(cancellation: CancellationToken) -> Result<()> {
    let mut first_signal_time: Option<Instant> = None;
    let print = |message: &str| drop(writeln!(std::io::stderr(), "{message}"));
    Ok(ctrlc::set_handler(move || match first_signal_time {
        None => {
            first_signal_time = Some(Instant::now());
            cancellation.cancel();
            print("saving after this step; a second signal exits at once");
        }
        Some(time) if time.elapsed() < DEBOUNCE_INTERVAL => {}
        Some(_) => {
            print("error: interrupted twice; `train --resume` continues from the last checkpoint");
            std::process::exit(INTERRUPTED_STATUS);
        }
    })?)
}

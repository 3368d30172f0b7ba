//! What belongs to the running process: console output, cancellation and the process group.

mod cancellation;
pub mod console;
pub mod group;

pub use cancellation::CancellationToken;
pub use group::ProcessGroup;

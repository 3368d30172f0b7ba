//! Ablation studies: plans the runs, trains them in worker processes, and reports their metrics.

mod archive;
mod catalog;
mod config;
mod curves;
mod directory;
mod error_types;
mod formats;
mod metric;
mod outcome;
mod plan;
mod report;
mod statistics;
mod workers;

pub use config::Study;
pub use directory::keep_format_1_settings;
pub use metric::ComparisonMetric;
pub use plan::{Plan, Run};
pub use report::StudyReport;
pub use statistics::MIN_SEQUENTIAL_SEED_COUNT;
pub use workers::WorkerPool;

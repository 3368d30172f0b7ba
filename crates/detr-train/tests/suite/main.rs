//! The workspace's tests that need more than one crate, in one binary so that it is linked once.

mod ablations;
mod command;
mod commands;
mod descendants;
mod fine_tuning;
mod foreign_configs;
mod gpu;
mod hold_out;
mod hub;
mod labels;
mod layering;
mod limits;
mod masks;
mod own_data;
mod ranks;
mod recipes;
mod reference;
mod resume;
mod runs;
mod stored_runs;
mod streams;
mod studies;
mod thresholds;
mod weights;

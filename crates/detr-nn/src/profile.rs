//! A profiler for the CPU ops.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static RECORDED_CALLS: Mutex<Vec<OpTime>> = Mutex::new(Vec::new());

/// The totals over all calls of one op at one shape.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct OpTime {
    /// The op, its shape, and whether the pass is forward or backward.
    pub name: String,
    /// The number of calls.
    pub calls: usize,
    /// Their total wall-clock time.
    pub seconds: f64,
    /// Their total multiply-adds. A Winograd convolution counts as a direct one.
    pub multiply_adds: usize,
}

/// Runs `body`, and times the linear layers, convolutions, attention and optimiser steps of all
/// threads meanwhile. The totals are sorted by decreasing time.
pub fn time_ops<T>(body: impl FnOnce() -> T) -> (T, Vec<OpTime>) {
    IS_ENABLED.store(true, Relaxed);
    let result = body();
    IS_ENABLED.store(false, Relaxed);
    let calls = RECORDED_CALLS.lock().map(|mut calls| std::mem::take(&mut *calls));
    let mut totals = HashMap::<_, OpTime>::new();
    for OpTime { name, calls, seconds, multiply_adds } in calls.unwrap_or_default() {
        let total = totals.entry(name.clone()).or_insert(OpTime { name, ..OpTime::default() });
        total.calls += calls;
        total.seconds += seconds;
        total.multiply_adds += multiply_adds;
    }
    let mut totals: Vec<_> = totals.into_values().collect();
    totals.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    (result, totals)
}

/// Times one call of an op until it is dropped.
pub(crate) struct Timer {
    call: OpTime,
    start_time: Instant,
}

impl Timer {
    /// Returns `None` unless [`time_ops`] is running.
    pub fn start(format_name: impl FnOnce() -> String, multiply_adds: usize) -> Option<Self> {
        IS_ENABLED.load(Relaxed).then(|| Self {
            call: OpTime { name: format_name(), calls: 1, seconds: 0.0, multiply_adds },
            start_time: Instant::now(),
        })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.call.seconds = self.start_time.elapsed().as_secs_f64();
        if let Ok(mut calls) = RECORDED_CALLS.lock() {
            calls.push(std::mem::take(&mut self.call));
        }
    }
}

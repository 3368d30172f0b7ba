//! The smoothed loss and throughput in the progress bar.

use std::time::Duration;

/// The approximate number of steps that the means span.
const MAX_WINDOW_LENGTH: f64 = 20.0;

#[derive(Default)]
pub struct RunningMeans {
    window_length: f64,
    loss: Option<f64>,
    step_seconds: f64,
}

impl RunningMeans {
    pub fn add_loss(&mut self, loss: f64) {
        let mean = self.loss.get_or_insert(loss);
        *mean += (loss - *mean) / self.window_length.max(1.0);
    }

    pub fn add_duration(&mut self, duration: Duration) {
        self.window_length = (self.window_length + 1.0).min(MAX_WINDOW_LENGTH);
        self.step_seconds += (duration.as_secs_f64() - self.step_seconds) / self.window_length;
    }

    /// Returns the mean loss with trailing spaces, or an empty string before the first one.
    pub fn format_loss(&self) -> String {
        self.loss.map_or(String::new(), |loss| format!("loss {loss:.3}  "))
    }

    /// Returns the mean loss, and the throughput for steps of `image_count` images.
    pub fn format(&self, image_count: usize) -> String {
        format!("{}{:.1} images/s", self.format_loss(), image_count as f64 / self.step_seconds)
    }
}

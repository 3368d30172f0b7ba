//! The writer of TensorBoard's event files: protocol buffers in TFRecord framing.

use anyhow::{Context, Result};
use prost::Message;
use serde_json::Value;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

/// The value `START` of `SessionLog.status`.
const SESSION_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// An open event file. Each start or resumption of a run creates its own.
pub struct EventWriter(File);

impl EventWriter {
    /// Creates an event file in `run_directory`. TensorBoard discards the events of earlier files
    /// whose step is `step` or later.
    pub fn create(run_directory: &Path, step: u64) -> Result<Self> {
        let path = run_directory.join(format!("events.out.tfevents.{:.6}.detr", get_unix_time()));
        let mut writer = Self(
            File::create(&path).with_context(|| format!("could not create {}", path.display()))?,
        );
        writer.write_event(Event {
            file_version: Some("brain.Event:2".into()),
            ..Event::default()
        })?;
        writer.write_event(Event {
            step,
            session_log: Some(SessionLog { status: SESSION_START }),
            ..Event::default()
        })?;
        Ok(writer)
    }

    /// Writes each number in `row`, a row of the metrics log, as a scalar, except `step` and `epoch`.
    /// Its tag is its key path, such as `bbox/ap` or `matching/layer_agreements/0`.
    pub fn write_scalars(&mut self, step: u64, row: &Value) -> Result<()> {
        let mut values = collect_scalars("", row);
        values.retain(|scalar| !["step", "epoch"].contains(&scalar.tag.as_str()));
        self.write_event(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write_event(&mut self, event: Event) -> Result<()> {
        let compute_masked_crc = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let payload = Event { wall_time: get_unix_time(), ..event }.encode_to_vec();
        let length = (payload.len() as u64).to_le_bytes();
        let record =
            [&length[..], &compute_masked_crc(&length), &payload, &compute_masked_crc(&payload)]
                .concat();
        self.0.write_all(&record).context("could not write to the TensorBoard event file")
    }
}

/// Returns the numeric leaves of `value`, tagged with their key paths under `path`.
fn collect_scalars(path: &str, value: &Value) -> Vec<Scalar> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| collect_scalars(&format!("{path}/{key}"), value))
            .collect(),
        // The other arrays, such as a reliability diagram's bins, are not series over steps.
        Value::Array(items) if path.starts_with("/matching/") => (items.iter().enumerate())
            .flat_map(|(index, item)| collect_scalars(&format!("{path}/{index}"), item))
            .collect(),
        Value::Number(number) => vec![Scalar {
            tag: path.trim_start_matches('/').into(),
            value: number.as_f64().map(|value| value as f32),
        }],
        _ => Vec::new(),
    }
}

/// Returns the seconds since the Unix epoch.
fn get_unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

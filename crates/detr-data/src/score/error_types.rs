//! The error types of TIDE (Bolya et al. 2020), and what each costs in AP50.

use serde::{Deserialize, Serialize};

/// The minimum IoU at which a detection matches an object.
pub(super) const MATCH_IOU: f64 = 0.5;
/// The IoU up to which a detection is on the background.
pub(super) const BACKGROUND_IOU: f64 = 0.1;

/// The type of an error at an IoU threshold of 0.5. The first five are false positives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ErrorType {
    /// The detection has an IoU of at least 0.5 with an object of another class.
    Classification,
    /// The detection has an IoU from 0.1 to 0.5 with an object of its class.
    Localization,
    /// The detection has an IoU from 0.1 to 0.5 with an object of another class.
    Both,
    /// The detection's object is matched by a detection with a higher score.
    Duplicate,
    /// The detection has an IoU of at most 0.1 with every object.
    Background,
    /// An object has no match, and no classification or localization error refers to it.
    Missed,
}

impl ErrorType {
    /// All types, in the order in which they are reported.
    pub const ALL: [Self; 6] = [
        Self::Classification,
        Self::Localization,
        Self::Both,
        Self::Duplicate,
        Self::Background,
        Self::Missed,
    ];

    /// Returns the name in tables, which is also the key in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Classification => "classification",
            Self::Localization => "localization",
            Self::Both => "both",
            Self::Duplicate => "duplicate",
            Self::Background => "background",
            Self::Missed => "missed",
        }
    }
}

/// The frequency and the cost of one [`ErrorType`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ErrorMetrics {
    /// The number of errors.
    pub count: u64,
    /// The increase in AP50, as a fraction, if all errors of this type and no others were fixed.
    pub ap50_gain: f64,
}

/// The metrics of each [`ErrorType`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ErrorTypes {
    /// See [`ErrorType::Classification`].
    pub classification: ErrorMetrics,
    /// See [`ErrorType::Localization`].
    pub localization: ErrorMetrics,
    /// See [`ErrorType::Both`].
    pub both: ErrorMetrics,
    /// See [`ErrorType::Duplicate`].
    pub duplicate: ErrorMetrics,
    /// See [`ErrorType::Background`].
    pub background: ErrorMetrics,
    /// See [`ErrorType::Missed`].
    pub missed: ErrorMetrics,
}

impl ErrorTypes {
    /// Returns the metrics of `error_type`.
    pub fn get(&self, error_type: ErrorType) -> ErrorMetrics {
        match error_type {
            ErrorType::Classification => self.classification,
            ErrorType::Localization => self.localization,
            ErrorType::Both => self.both,
            ErrorType::Duplicate => self.duplicate,
            ErrorType::Background => self.background,
            ErrorType::Missed => self.missed,
        }
    }

    /// Iterates over the types and their metrics, in the order of [`ErrorType::ALL`].
    pub fn iter(&self) -> impl Iterator<Item = (ErrorType, ErrorMetrics)> {
        ErrorType::ALL.into_iter().map(|error_type| (error_type, self.get(error_type)))
    }
}

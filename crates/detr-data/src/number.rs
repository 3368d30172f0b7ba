//! Numbers as annotation tools write them: as JSON numbers, or as strings that contain one.

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

/// Parses a finite number, ignoring surrounding white space.
pub fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// A finite number.
#[derive(Clone, Copy)]
pub struct Number(pub f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = deserialize_optional_number(deserializer)?;
        number.map(Self).ok_or_else(|| Error::custom("expected a number, got an empty value"))
    }
}

impl Number {
    /// Converts to an id or a pixel count.
    pub fn to_index<E: Error>(self) -> Result<u32, E> {
        let index = self.0 as u32;
        let expected = &"an integer from 0 to 4294967295";
        let error = || E::invalid_value(Unexpected::Float(self.0), expected);
        (f64::from(index) == self.0).then_some(index).ok_or_else(error)
    }
}

/// Deserialises a finite number, or `None` for `null` and the empty string.
pub fn deserialize_optional_number<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserializer.deserialize_any(NumberVisitor)
}

/// Deserialises an integer that fits in `u32`, which may be written as `3.0` or `"3"`.
pub fn deserialize_index<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    Number::deserialize(deserializer)?.to_index()
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = Option<f64>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a finite number")
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(Some(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(Some(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(Some(number as f64))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        match parse_number(text) {
            None if !text.trim().is_empty() => Err(E::invalid_value(Unexpected::Str(text), &self)),
            number => Ok(number),
        }
    }
}

/// A boolean, which may be written as a number or a string.
#[derive(Clone, Copy)]
pub struct Flag(pub bool);

impl Flag {
    /// Parses `true`, `false`, `yes`, `no` or a number. An empty string is false.
    pub fn parse(text: &str) -> Option<Self> {
        match &*text.trim().to_lowercase() {
            "true" | "yes" => Some(Self(true)),
            "false" | "no" | "" => Some(Self(false)),
            number => parse_number(number).map(|number| Self(number != 0.0)),
        }
    }
}

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde_json::Value;
        let value = Value::deserialize(deserializer)?;
        let flag = match &value {
            Value::Bool(flag) => Some(Self(*flag)),
            Value::Number(number) => Some(Self(number.as_f64() != Some(0.0))),
            other => other.as_str().and_then(Self::parse),
        };
        flag.ok_or_else(|| Error::custom(format!("expected 0, 1, true or false, got {value}")))
    }
}

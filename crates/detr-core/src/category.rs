//! Object categories, and the ids of annotation files.

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::fmt;

/// An image or category id from an annotation file. Outputs preserve it unchanged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(untagged)]
pub enum Id {
    /// An integer, which may have been written as `3.0`.
    Number(i128),
    /// A string.
    Text(String),
}

impl Id {
    /// Returns the canonical form for comparisons, in which `7` and `"7"` are equal.
    pub fn to_canonical(&self) -> Self {
        match self {
            Self::Text(text) => match text.parse::<i128>() {
                Ok(number) if number.to_string() == *text => Self::Number(number),
                _ => self.clone(),
            },
            Self::Number(_) => self.clone(),
        }
    }
}

impl From<usize> for Id {
    fn from(number: usize) -> Self {
        Self::Number(number as i128)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IdVisitor)
    }
}

struct IdVisitor;

impl Visitor<'_> for IdVisitor {
    type Value = Id;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an id: an integer or a string")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Id, E> {
        Ok(Id::Number(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Id, E> {
        Ok(Id::Number(number.into()))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Id, E> {
        // Above 2^53, an f64 cannot represent every integer.
        if number.fract() == 0.0 && number.abs() <= 2f64.powi(53) {
            Ok(Id::Number(number as i128))
        } else {
            Err(E::invalid_value(de::Unexpected::Float(number), &self))
        }
    }

    fn visit_str<E>(self, text: &str) -> Result<Id, E> {
        Ok(Id::Text(text.to_owned()))
    }
}

/// A class of objects. Its position in a list of categories is its class index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Category {
    /// The id in the annotation files.
    pub id: Id,
    /// The name shown in outputs.
    pub name: String,
    /// True for countable things; false for stuff, such as sky.
    pub is_thing: bool,
}

impl Category {
    /// Returns a category of countable things.
    pub fn thing(id: impl Into<Id>, name: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), is_thing: true }
    }
}

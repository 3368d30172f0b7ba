//! Looks up the config of a replaceable component, such as a backbone, by its name in a recipe.

use crate::format::format_truncated_list;
use crate::table::deserialize_table;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use toml::Table;

/// The untyped config of a replaceable component: its registered name and its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[doc(alias = "component")]
pub struct Part {
    /// The registered name.
    pub kind: String,
    /// The fields of the part's config.
    #[serde(flatten)]
    pub settings: Table,
}

impl Part {
    /// Returns the part registered as `kind`, with default settings.
    pub fn new(kind: &str) -> Self {
        Self { kind: kind.to_owned(), settings: Table::new() }
    }

    /// Returns the part with the setting `key` set to `value`.
    pub fn with(mut self, key: &str, value: impl Into<toml::Value>) -> Self {
        self.settings.insert(key.to_owned(), value.into());
        self
    }
}

/// An error in parsing a [`Part`] into its config.
#[derive(Debug, thiserror::Error)]
pub enum PartError {
    /// Nothing is registered under the name.
    #[error("unknown {part_type} `{kind}`; expected one of: {registered_kinds}")]
    UnknownKind {
        /// What the registry holds, such as `backbone`.
        part_type: &'static str,
        /// The requested name.
        kind: String,
        /// The registered names, separated by commas.
        registered_kinds: String,
    },
    /// A setting is unknown, missing or of the wrong type.
    #[error("in the {part_type} `{kind}`: {reason}")]
    InvalidSettings {
        /// What the registry holds, such as `backbone`.
        part_type: &'static str,
        /// The part's registered name.
        kind: String,
        /// The setting, and why it is invalid.
        reason: String,
    },
}

/// Parses settings into a config, and also returns them with the defaults filled in.
type Parser<T> = Box<dyn Fn(Table) -> Result<(Box<T>, Table), String> + Send + Sync>;

/// Maps names to the config types of one extension point, such as the backbone.
pub struct Registry<T: ?Sized> {
    part_type: &'static str,
    parsers: BTreeMap<String, Parser<T>>,
}

impl<T: ?Sized + 'static> Registry<T> {
    /// Returns an empty registry. `part_type` names its contents in error messages.
    pub fn new(part_type: &'static str) -> Self {
        Self { part_type, parsers: BTreeMap::new() }
    }

    /// Registers the config type `C` as `kind`. `into_box` is `|config| Box::new(config)`.
    pub fn register<C>(&mut self, kind: &str, into_box: fn(C) -> Box<T>)
    where
        C: Serialize + DeserializeOwned + 'static,
    {
        let parse = move |settings: Table| {
            let config: C =
                deserialize_table(settings.clone()).map_err(|error| error.to_string())?;
            let all_settings = Table::try_from(&config).map_err(|error| error.to_string())?;
            // This catches a misspelt key even if `C` lacks `deny_unknown_fields`.
            if let Some(key) = settings.keys().find(|key| !all_settings.contains_key(*key)) {
                let valid_keys = format_truncated_list(all_settings.keys(), usize::MAX);
                return Err(format!("unknown setting `{key}`; expected one of: [{valid_keys}]"));
            }
            Ok((into_box(config), all_settings))
        };
        self.parsers.insert(kind.to_owned(), Box::new(parse));
    }

    /// Returns the typed config that `part` describes.
    pub fn parse_config(&self, part: &Part) -> Result<Box<T>, PartError> {
        Ok(self.parse_part(part)?.0)
    }

    /// Validates `part`, and adds the default of every setting that it omits.
    pub fn fill_defaults(&self, part: &mut Part) -> Result<(), PartError> {
        part.settings = self.parse_part(part)?.1;
        Ok(())
    }

    fn parse_part(&self, part: &Part) -> Result<(Box<T>, Table), PartError> {
        let (part_type, kind) = (self.part_type, part.kind.clone());
        let Some(parse) = self.parsers.get(&kind) else {
            let registered_kinds = format_truncated_list(self.parsers.keys(), usize::MAX);
            return Err(PartError::UnknownKind { part_type, kind, registered_kinds });
        };
        parse(part.settings.clone()).map_err(|reason| PartError::InvalidSettings {
            part_type,
            kind,
            reason,
        })
    }
}

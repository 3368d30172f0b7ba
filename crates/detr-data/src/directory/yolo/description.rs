//! The file that describes a YOLO data set: a YAML file, or Darknet's `obj.data`.

use crate::directory::file_tree::FileTree;
use crate::error::{Error, Result};
use crate::files::{has_extension, read_prefix, read_text, split_lines};
use crate::raw::RawCategory;
use crate::splits::normalize_split_name;
use serde::de::{Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::path::{Path, PathBuf};

const EXPECTED_NAMES: &str =
    "`names` to be a list of class names, or a map from class index to name";

#[derive(Default)]
pub struct Description {
    /// The path of the file.
    pub file: PathBuf,
    /// YAML's `names`.
    pub categories: Option<Vec<RawCategory>>,
    /// Darknet's `names`: the path of a class list.
    pub class_list: Option<String>,
    /// YAML's `path`: the directory that `entries` are relative to.
    pub base: Option<String>,
    /// Split names, each with the path of an image directory or an image list.
    pub entries: Vec<(&'static str, String)>,
    /// Whether keypoints follow the box in each row.
    pub has_keypoints: bool,
}

impl Description {
    /// Reads `description_path`, or else the only description under `labels`, if there is one.
    pub fn find(labels: &FileTree, description_path: Option<&Path>) -> Result<Option<Self>> {
        if let Some(path) = description_path {
            let description = Self::parse(path, &read_text(path)?)?;
            if description.categories.is_none() && !has_extension(path, &["data"]) {
                return Err(Error::file(path, format!("expected {EXPECTED_NAMES}")));
            }
            return Ok(Some(description));
        }
        for extensions in [&["yaml", "yml"][..], &["data"]] {
            let mut descriptions = Vec::new();
            for path in labels.filter_by_extension(extensions).map(|file| labels.root.join(file)) {
                // Other programs use the extension `data` for large binary files.
                if read_prefix(&path, 1 << 20)?.contains("names") {
                    descriptions.push(Self::parse(&path, &read_text(&path)?)?);
                }
            }
            descriptions.retain(|description| {
                description.categories.is_some() || description.class_list.is_some()
            });
            if let [first, second, ..] = &descriptions[..] {
                let reason = format!(
                    "{} also lists class names; pass one of the two as `--data`",
                    second.file.display()
                );
                return Err(Error::file(&first.file, reason));
            } else if !descriptions.is_empty() {
                return Ok(descriptions.pop());
            }
        }
        Ok(None)
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let description = match has_extension(path, &["data"]) {
            true => Self::parse_darknet(text),
            false => Self::parse_yaml(text).map_err(|error| Error::file(path, error))?,
        };
        Ok(Self { file: path.into(), ..description })
    }

    /// Parses lines of `key = value`.
    fn parse_darknet(text: &str) -> Self {
        let mut description = Self::default();
        for (key, value) in split_lines(text).filter_map(|(_, line)| line.split_once('=')) {
            let (key, value) = (key.trim(), value.trim().to_owned());
            if key == "names" {
                description.class_list = Some(value);
            } else if let Some(split) = normalize_split_name(key) {
                description.entries.push((split, value));
            }
        }
        description
    }

    fn parse_yaml(text: &str) -> Result<Self, serde_saphyr::Error> {
        let options = serde_saphyr::options! { null_as_string: true };
        let yaml: Yaml = serde_saphyr::from_str_with_options(text, options)?;
        let mut entries = Vec::new();
        for (split, value) in [("train", &yaml.train), ("val", &yaml.val), ("test", &yaml.test)] {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let paths = values.iter().filter_map(|value| match value {
                Value::Number(number) => Some(number.to_string()),
                other => Some(other.as_str()?.trim().to_owned()),
            });
            entries.extend(paths.filter(|path| !path.is_empty()).map(|path| (split, path)));
        }
        Ok(Self {
            categories: yaml.names.map(|names| names.0),
            base: yaml.path,
            entries,
            has_keypoints: yaml.kpt_shape.is_some(),
            ..Self::default()
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Yaml {
    names: Option<Names>,
    path: Option<String>,
    /// A path or a list of paths, like the next two.
    train: Value,
    #[serde(alias = "valid", alias = "validation")]
    val: Value,
    test: Value,
    kpt_shape: Option<IgnoredAny>,
}

/// Class names, deserialised as strings so that `no`, `007` and `1.50` stay as written.
struct Names(Vec<RawCategory>);

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = deserializer.deserialize_any(Self(Vec::new()))?;
        if names.0.is_empty() || names.0.iter().any(|category| category.name.is_empty()) {
            return Err(D::Error::custom(format!("expected {EXPECTED_NAMES}")));
        }
        Ok(names)
    }
}

impl<'de> Visitor<'de> for Names {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(EXPECTED_NAMES)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(name) = list.next_element::<String>()? {
            self.0.push(RawCategory::new(self.0.len(), &name));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((id, name)) = map.next_entry::<String, String>()? {
            let error = |_| A::Error::invalid_value(serde::de::Unexpected::Str(&id), &self);
            let id = id.parse().map_err(error)?;
            self.0.push(RawCategory::new(id, &name));
        }
        Ok(self)
    }
}

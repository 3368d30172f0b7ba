//! `docs/recipes.md` lists every recipe key and every built-in `kind`.
//!
//! The keys come from the configs themselves: the error for an unknown key or kind lists the valid
//! ones, so setting one in each table in turn enumerates them, including those that are unset.

use crate::markdown::Page;
use crate::workspace::resolve_path;
use detr_train::Lab;
use std::collections::BTreeSet;

const UNKNOWN_NAME: &str = "zzz";

#[derive(Default)]
struct Schema {
    lab: Lab,
    /// The dotted keys of all values. `list[].key` is a key of a list's elements.
    keys: BTreeSet<String>,
    kinds: BTreeSet<String>,
}

impl Schema {
    /// Resolves a recipe that has every optional part, and returns it as a TOML tree.
    fn resolve_recipe(&self, settings: &[String]) -> anyhow::Result<toml::Value> {
        let settings: Vec<_> = settings.iter().map(String::as_str).collect();
        Ok(toml::Value::try_from(self.lab.recipe("shapes-panoptic", &[], &settings)?)?)
    }

    /// Returns the valid names, if `setting` fails because `UNKNOWN_NAME` is not a key or a kind.
    fn list_valid_names(&self, settings: &[String], setting: String) -> Option<BTreeSet<String>> {
        let error = self.resolve_recipe(&[settings, &[setting]].concat()).err()?;
        let message = format!("{error:#}");
        let (cause, list) = message.rsplit_once(&format!("`{UNKNOWN_NAME}`"))?;
        let cause = cause.rsplit(':').next().unwrap();
        if !cause.contains("unknown") || cause.contains("variant") {
            return None;
        }
        // A registry lists the names after a colon, and serde in backticks.
        let names: Vec<_> = match list.rsplit_once(':') {
            Some((_, names)) => names.split(',').collect(),
            None => list.split('`').skip(1).step_by(2).collect(),
        };
        let names = names.iter().map(|name| name.trim_matches([' ', '`', '[', ']']));
        Some(names.filter(|name| !name.is_empty()).map(String::from).collect())
    }

    /// Adds `key`, or the keys under it, in the recipe that `settings` select.
    fn visit_key(&mut self, key: &str, settings: &[String]) {
        if let Some(kinds) = self.list_valid_names(settings, format!("{key}.kind={UNKNOWN_NAME}")) {
            self.keys.insert(format!("{key}.kind"));
            for kind in &kinds {
                let settings = [settings, &[format!("{key}.kind={kind}")]].concat();
                assert!(self.visit_table(&format!("{key}."), &settings), "{settings:?}");
            }
            self.kinds.extend(kinds);
        } else if !self.visit_table(&format!("{key}."), settings) {
            self.keys.insert(key.into());
            self.visit_list(key, settings);
        }
    }

    /// Adds the keys that start with `prefix`. Returns false unless it is a table with fixed keys.
    fn visit_table(&mut self, prefix: &str, settings: &[String]) -> bool {
        let setting = format!("{prefix}{UNKNOWN_NAME}={{weight=1.0}}");
        let Some(mut names) = self.list_valid_names(settings, setting) else { return false };
        // A struct with a flattened map, such as `loss`, lists only the map's keys.
        if let Ok(recipe) = self.resolve_recipe(settings) {
            let value = prefix.split_terminator('.').try_fold(&recipe, |value, key| value.get(key));
            let table = value.and_then(toml::Value::as_table);
            names.extend(table.into_iter().flat_map(|table| table.keys().cloned()));
        }
        names.iter().for_each(|name| self.visit_key(&format!("{prefix}{name}"), settings));
        true
    }

    /// Adds the keys of the elements of `key`, if it takes a list of parts.
    fn visit_list(&mut self, key: &str, settings: &[String]) {
        let setting = format!("{key}=[{{kind='{UNKNOWN_NAME}'}}]");
        for kind in self.list_valid_names(settings, setting).unwrap_or_default() {
            let setting = format!("{key}=[{{kind='{kind}',{UNKNOWN_NAME}=1}}]");
            let names = self.list_valid_names(settings, setting).expect(&kind);
            let names = names.iter().map(String::as_str).chain(["kind"]);
            self.keys.extend(names.map(|name| format!("{key}[].{name}")));
            self.kinds.insert(kind);
        }
    }
}

#[test]
fn every_key_and_kind_is_documented() {
    let mut schema = Schema::default();
    assert!(schema.visit_table("", &[]));

    let page = Page::read(&resolve_path("docs/recipes.md"));
    let first_columns = page.table_rows.iter().filter(|row| row.section.ends_with("-keys"));
    let documented: BTreeSet<_> = first_columns.flat_map(|row| row.columns[0].clone()).collect();
    let missing_keys: Vec<_> = schema.keys.difference(&documented).collect();
    let stale_keys: Vec<_> = documented.difference(&schema.keys).collect();
    let missing_kinds: Vec<_> =
        schema.kinds.iter().filter(|kind| !page.code_spans.contains(kind)).collect();
    assert!(
        missing_keys.is_empty() && stale_keys.is_empty() && missing_kinds.is_empty(),
        "docs/recipes.md lacks the keys {missing_keys:?} and the kinds {missing_kinds:?}, \
         and has the unknown keys {stale_keys:?}"
    );
}

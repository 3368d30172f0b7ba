//! A recipe before it is resolved, which still distinguishes the user's settings from the defaults.

use super::resolve::get_stored_format;
use super::{Catalog, Edit, Recipe, migrate_format};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;
use toml::{Table, Value};

const MAX_BASE_DEPTH: usize = 16;

/// A built-in recipe and the user's edits to it: files, ablations, flags and `--set`, in that order.
#[derive(Clone)]
pub(crate) struct Draft {
    /// The values that the user did not set. Fitting to the data and the initial weights may change them.
    pub defaults: Table,
    pub(super) overrides: Vec<Override>,
}

/// One of the user's edits.
#[derive(Clone)]
pub(super) struct Override {
    pub edit: Edit,
    /// The name of the ablation, if the edit is one.
    pub ablation_name: Option<String>,
    /// Whether it is listed in a resolved recipe, whose keys already contain its effect.
    pub is_stored: bool,
}

impl Draft {
    /// Loads the built-in recipe or the file `name`, and the chain of its `base` recipes.
    pub fn load(catalog: &dyn Catalog, name: &str) -> Result<Self> {
        let (mut files, mut next_name) = (Vec::new(), name.to_owned());
        loop {
            ensure!(
                files.len() < MAX_BASE_DEPTH,
                "the recipe `{name}` is its own base, or has a chain of more than {MAX_BASE_DEPTH} bases"
            );
            let mut file = migrate_format(catalog.find_recipe(&next_name)?);
            let stem = Path::new(&next_name).file_stem().unwrap_or_default().to_string_lossy();
            file.entry("name").or_insert(stem.as_ref().into());
            file.entry("description").or_insert("".into());
            let stored_format = get_stored_format(&file);
            let base = file.insert("base".into(), "none".into()).unwrap_or("paper".into());
            files.push((Edit(file), catalog.is_built_in_recipe(&next_name), stored_format));
            match base.as_str() {
                Some("none") => break,
                Some(base) if catalog.is_built_in_recipe(base) => next_name = base.into(),
                Some(base) => {
                    next_name = Path::new(&next_name).with_file_name(base).to_string_lossy().into()
                }
                None => bail!("`base` must be the name or the path of a recipe, got {base}"),
            }
        }
        let mut draft = Self { defaults: Recipe::create_default_tree(), overrides: Vec::new() };
        for (file, is_built_in, stored_format) in files.into_iter().rev() {
            match stored_format {
                _ if is_built_in => file.apply(&mut draft.defaults),
                None => draft.add_edit(catalog, file)?,
                Some(format) => draft.add_stored_recipe(catalog, file, format)?,
            }
        }
        Ok(draft)
    }

    /// Adds the user's `edit`, and after it the ablations that it lists under `ablations`.
    pub fn add_edit(&mut self, catalog: &dyn Catalog, mut edit: Edit) -> Result<()> {
        let names = take_ablation_names(&mut edit)?;
        self.overrides.push(Override { edit, ablation_name: None, is_stored: false });
        self.add_ablations(catalog, &names)
    }

    /// Adds ablations, unless two of them contradict each other.
    pub fn add_ablations(
        &mut self,
        catalog: &dyn Catalog,
        names: &[impl AsRef<str>],
    ) -> Result<()> {
        let start = self.overrides.len();
        for name in names.iter().map(AsRef::as_ref) {
            let edit = catalog.find_ablation(name)?.edit.clone();
            for earlier in &self.overrides[start..] {
                if let Some((other, key)) =
                    earlier.ablation_name.as_ref().zip(earlier.edit.find_conflict(&edit))
                {
                    bail!(
                        "the ablations `{other}` and `{name}` do not combine: they disagree on `{key}`"
                    );
                }
            }
            self.overrides.push(Override {
                edit,
                ablation_name: Some(name.into()),
                is_stored: false,
            });
        }
        Ok(())
    }

    fn add_stored_recipe(
        &mut self,
        catalog: &dyn Catalog,
        mut file: Edit,
        format: i64,
    ) -> Result<()> {
        let start = self.overrides.len();
        if format == 1 {
            // Its list is only a record, so its keys take precedence.
            for name in take_ablation_names(&mut file)?
                .iter()
                .filter(|name| catalog.find_ablation(name).is_ok())
            {
                self.add_ablations(catalog, &[name])?;
            }
        }
        self.add_edit(catalog, file)?;
        self.overrides[start..].iter_mut().for_each(|entry| entry.is_stored = true);
        Ok(())
    }

    /// Sets the dotted `key`, unless the user sets it.
    pub fn set_default(&mut self, key: &str, value: impl Into<Value>) {
        Edit::set(key, value).apply(&mut self.defaults);
    }

    /// Returns whether the user set the dotted `key`, or a key under it.
    pub fn is_set_by_user(&self, key: &str) -> bool {
        self.overrides.iter().any(|entry| entry.edit.has_key(key))
    }

    /// Returns the TOML tree after all edits.
    pub fn to_tree(&self) -> Table {
        let mut tree = self.defaults.clone();
        self.overrides.iter().for_each(|entry| entry.edit.apply(&mut tree));
        tree
    }

    /// Returns the recipe, without the names of its ablations, and with `train.fit` not yet applied.
    pub fn resolve(&self, catalog: &dyn Catalog) -> Result<Recipe> {
        Recipe::resolve(self.to_tree(), catalog)
    }
}

fn take_ablation_names(edit: &mut Edit) -> Result<Vec<String>> {
    let names = edit.0.remove("ablations").map(Value::try_into).transpose();
    Ok(names.context("`ablations` must be a list of names")?.unwrap_or_default())
}

//! Determines which of the requested ablations are in effect in a recipe.

use super::{Catalog, Draft, Recipe};
use anyhow::Result;
use detr::Parts;
use std::fmt;

/// A recipe whose `ablations` are all in effect.
pub(crate) struct ResolvedRecipe {
    pub recipe: Recipe,
    pub dropped_ablations: Vec<DroppedAblation>,
}

/// A requested ablation that is not in effect, and that the recipe's `ablations` therefore omit.
pub(crate) struct DroppedAblation {
    pub name: String,
    reason: &'static str,
}

impl fmt::Display for DroppedAblation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.reason)
    }
}

impl Draft {
    /// Resolves the draft with `resolve`, and fills in `ablations`. An ablation is dropped if applying
    /// it again would change the recipe, or if omitting it would not.
    pub fn resolve_with_ablations(
        &self,
        catalog: &dyn Catalog,
        resolve: impl Fn(&Self) -> Result<Recipe>,
    ) -> Result<ResolvedRecipe> {
        let (mut draft, mut dropped_ablations) = (self.clone(), Vec::new());
        let normalize = |draft: &Self| remove_inert_settings(resolve(draft)?, catalog.get_parts());
        let expected = normalize(self)?;
        let is_equivalent = |other: &Self| normalize(other).is_ok_and(|other| other == expected);
        for (index, entry) in self.overrides.iter().enumerate() {
            // `baseline` is empty, and is not expected to have an effect.
            let Some(name) = entry.ablation_name.clone().filter(|_| !entry.edit.0.is_empty())
            else {
                continue;
            };
            let (mut repeated, mut omitted) = (draft.clone(), draft.clone());
            repeated.overrides.push(entry.clone());
            omitted.overrides[index].edit = Default::default();
            let reason = if !is_equivalent(&repeated) {
                "is overridden by a later setting"
            } else if !entry.is_stored && is_equivalent(&omitted) {
                draft = omitted;
                "has no effect"
            } else {
                continue;
            };
            draft.overrides[index].ablation_name = None;
            dropped_ablations.push(DroppedAblation { name, reason });
        }
        let ablations =
            draft.overrides.iter().filter_map(|entry| entry.ablation_name.clone()).collect();
        Ok(ResolvedRecipe { recipe: Recipe { ablations, ..resolve(&draft)? }, dropped_ablations })
    }
}

/// Removes the settings that have no effect given the others, so that equivalent recipes compare equal.
fn remove_inert_settings(mut recipe: Recipe, parts: &Parts) -> Result<Recipe> {
    if recipe.train.freeze_detector == Some(true) || !recipe.model.has_auxiliary_outputs(parts)? {
        recipe.loss.auxiliary = false;
    }
    recipe.model.remove_inert_settings(parts)?;
    Ok(recipe)
}

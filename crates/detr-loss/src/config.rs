//! Builds a criterion from a recipe's `[loss]` table.

use crate::boxes::{Giou, L1};
use crate::class::Class;
use crate::criterion::Criterion;
use crate::masks::{Dice, Focal};
use crate::term::LossTerm;
use detr_core::{Part, PartError, Registry};
use detr_matcher::{Hungarian, Matcher};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The `[loss]` table of a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossConfig {
    /// Whether every decoder layer has a loss (auxiliary decoding losses), or only the last.
    pub auxiliary: bool,
    /// The terms, by their registered names.
    #[serde(flatten)]
    pub terms: BTreeMap<String, TermConfig>,
}

/// One term of a [`LossConfig`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(expecting = "a loss term: a table with a `weight`")]
pub struct TermConfig {
    /// Its weight in the total loss. Zero disables the term.
    pub weight: f64,
    /// The fields of the term's config.
    #[serde(flatten)]
    pub settings: toml::Table,
}

impl Default for LossConfig {
    fn default() -> Self {
        let make_entry = |(name, weight): (&str, f64)| {
            (name.into(), TermConfig { weight, settings: toml::Table::new() })
        };
        Self {
            auxiliary: true,
            terms: [("class", 1.0), ("l1", 5.0), ("giou", 2.0)].map(make_entry).into(),
        }
    }
}

impl LossConfig {
    /// Validates each term, and adds the default of every setting that it omits.
    pub fn fill_defaults(&mut self, registry: &Registry<dyn LossTerm>) -> Result<(), PartError> {
        for (name, term) in &mut self.terms {
            let mut part = term.to_part(name);
            registry.fill_defaults(&mut part)?;
            term.settings = part.settings;
        }
        Ok(())
    }

    /// Returns whether any term with a positive weight has a gradient with respect to the predicted boxes.
    pub fn trains_boxes(&self, registry: &Registry<dyn LossTerm>) -> Result<bool, PartError> {
        for (name, term) in self.terms.iter().filter(|(_, term)| term.weight > 0.0) {
            if registry.parse_config(&term.to_part(name))?.trains_boxes() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Builds the criterion from `matcher` and the terms with a non-zero weight.
    pub fn build(
        &self,
        matcher: Box<dyn Matcher>,
        registry: &Registry<dyn LossTerm>,
    ) -> Result<Criterion, PartError> {
        let mut enabled_terms = self.terms.iter().filter(|(_, term)| term.weight != 0.0);
        enabled_terms.try_fold(
            Criterion::new(matcher, self.auxiliary),
            |criterion, (name, term)| {
                Ok(criterion.with_term(
                    name,
                    term.weight,
                    registry.parse_config(&term.to_part(name))?,
                ))
            },
        )
    }
}

impl TermConfig {
    fn to_part(&self, name: &str) -> Part {
        Part { kind: name.into(), settings: self.settings.clone() }
    }
}

impl Criterion {
    /// Returns the paper's criterion: the Hungarian matcher, the class, L1 and GIoU terms with weights
    /// 1, 5 and 2, and auxiliary losses.
    pub fn paper() -> Self {
        let matcher = Box::new(Hungarian::default());
        LossConfig::default().build(matcher, &registry()).expect("the default terms are built in")
    }
}

/// Returns a registry with the built-in terms: `class`, `l1`, `giou`, `focal` and `dice`.
pub fn registry() -> Registry<dyn LossTerm> {
    let mut registry = Registry::<dyn LossTerm>::new("loss term");
    registry.register::<Class>("class", |term| Box::new(term));
    registry.register::<L1>("l1", |term| Box::new(term));
    registry.register::<Giou>("giou", |term| Box::new(term));
    registry.register::<Focal>("focal", |term| Box::new(term));
    registry.register::<Dice>("dice", |term| Box::new(term));
    registry
}

//! Selects the activations of a trained model that are set to zero, by name.

use crate::error::{Error, Result};
use detr_core::format_truncated_list;
use detr_nn::{AblationSite, Branch, Pass};
use std::collections::{BTreeMap, BTreeSet};

/// A set of branches and attention heads whose output is zero. The default is the intact model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ZeroAblation {
    sites: Vec<AblationSite>,
}

impl ZeroAblation {
    /// Selects those of `valid_sites`, from [`Predictor::list_ablation_sites`], that match one of
    /// `patterns`. A pattern that matches none is an error that lists the valid ones.
    ///
    /// A pattern is `encoder.N.attention`, `encoder.N.ffn`, `decoder.N.self_attention`,
    /// `decoder.N.cross_attention` or `decoder.N.ffn`. The suffix `.head.H` selects one attention
    /// head. `N` and `H` count from 0, or are `*` for all.
    ///
    /// [`Predictor::list_ablation_sites`]: crate::Predictor::list_ablation_sites
    pub fn parse(patterns: &[&str], valid_sites: &[AblationSite]) -> Result<Self> {
        let is_known = |pattern: &str| valid_sites.iter().any(|site| is_match(pattern, site));
        if let Some(pattern) = patterns.iter().find(|pattern| !is_known(pattern)) {
            let expected = describe_sites(valid_sites);
            return Err(Error::Invalid(format!("unknown ablation site `{pattern}`; {expected}")));
        }
        let is_selected =
            |site: &AblationSite| patterns.iter().any(|pattern| is_match(pattern, site));
        Ok(Self { sites: valid_sites.iter().copied().filter(is_selected).collect() })
    }

    /// Returns the selected sites, in order of execution.
    pub fn get_sites(&self) -> &[AblationSite] {
        &self.sites
    }

    /// Lists the names of the selected sites, without wildcards.
    pub fn list_site_names(&self) -> Vec<String> {
        self.sites.iter().map(AblationSite::to_string).collect()
    }

    /// Returns a pass in inference mode that applies this ablation.
    pub fn create_pass(&self) -> Pass<'static> {
        Pass::inference().with_zero_ablation(&self.sites)
    }

    pub(crate) fn changes_encoder(&self) -> bool {
        self.sites.iter().any(|site| site.branch.is_in_encoder())
    }
}

/// Returns the pattern that matches the module of `branch` in every layer, such as `encoder.*.ffn`.
pub fn format_all_layers_pattern(branch: Branch) -> String {
    let (stack, _, module) = branch.split_name();
    format!("{stack}.*.{module}")
}

/// Whether `pattern` is the name of `site`, with any of its indices replaced by `*`.
fn is_match(pattern: &str, site: &AblationSite) -> bool {
    let name = site.to_string();
    let is_component_match = |(expected, actual): (&str, &str)| {
        expected == actual || (expected == "*" && actual.parse::<usize>().is_ok())
    };
    pattern.split('.').count() == name.split('.').count()
        && pattern.split('.').zip(name.split('.')).all(is_component_match)
}

/// Lists the branches of `sites` and the ranges of their heads, for an error message.
fn describe_sites(sites: &[AblationSite]) -> String {
    if sites.is_empty() {
        return "the model's encoder and decoder declare no sites".into();
    }
    let branches = sites.iter().filter(|site| site.head.is_none());
    let mut description = format!(
        "expected one of: {}. Layers count from 0, and `*` stands for every layer",
        format_truncated_list(branches, usize::MAX)
    );
    // The heads of a branch are in ascending order, so the last entry of each pattern remains.
    let max_heads: BTreeMap<_, _> = sites
        .iter()
        .filter_map(|site| Some((format_all_layers_pattern(site.branch), site.head?)))
        .collect();
    for max_head in BTreeSet::from_iter(max_heads.values()) {
        let patterns = max_heads.keys().filter(|pattern| max_heads[*pattern] == *max_head);
        description += &format!(
            ". The suffix `.head.H`, with H from 0 to {max_head}, selects one head of {}",
            format_truncated_list(patterns, usize::MAX)
        );
    }
    description
}

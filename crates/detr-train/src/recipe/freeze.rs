//! Whether a mask head may train over a frozen detector.

use super::{Catalog, Recipe};
use anyhow::{Result, bail};
use detr::Blueprint;
use detr_core::{Category, format_truncated_list};
use detr_data::match_classes;

impl Recipe {
    /// Returns the value of `train.freeze_detector` for a run on `categories` that starts from `pretrained`.
    /// A detector with a new or altered layer is never frozen, and requesting that is an error.
    pub(super) fn resolve_freeze_detector(
        &self,
        catalog: &dyn Catalog,
        categories: &[Category],
        pretrained: Option<&Blueprint>,
    ) -> Result<Option<bool>> {
        let requested = self.train.freeze_detector;
        if self.model.masks.is_none() || requested == Some(false) {
            return Ok(requested);
        }
        let difference = match pretrained {
            Some(pretrained) => self.find_detector_difference(catalog, categories, pretrained)?,
            None => Some("it has no trained `--weights`".into()),
        };
        if let Some(difference) = difference.as_ref().filter(|_| requested == Some(true)) {
            bail!("`train.freeze_detector` is true, but the detector must train: {difference}");
        }
        Ok(pretrained.map(|_| difference.is_none()))
    }

    /// Returns a description of one way in which the run's detector would differ from `pretrained`.
    fn find_detector_difference(
        &self,
        catalog: &dyn Catalog,
        categories: &[Category],
        pretrained: &Blueprint,
    ) -> Result<Option<String>> {
        let mut changes = self.model.list_changes(&pretrained.model, catalog.get_parts())?;
        changes.retain(|change| !change.is_in_mask_head());
        let get_query_count =
            |decoder| anyhow::Ok(catalog.get_parts().decoders.parse_config(decoder)?.queries());
        let source_indices = match_classes(categories, &pretrained.categories);
        let added = categories.iter().zip(&source_indices).filter(|(_, source)| source.is_none());
        let added = format_truncated_list(added.map(|(category, _)| &category.name), 5);
        // Without its row, a class's objects would be given the next best class.
        let removed = (0..pretrained.categories.len()).filter(|&index| {
            !source_indices.contains(&Some(index)) && !pretrained.is_unused_class(index)
        });
        let removed =
            format_truncated_list(removed.map(|index| &pretrained.categories[index].name), 5);
        Ok(if !changes.is_empty() {
            Some(format_truncated_list(changes, 5))
        } else if get_query_count(&self.model.decoder)?
            != get_query_count(&pretrained.model.decoder)?
        {
            Some("`model.decoder.queries` differs from the weights'".into())
        } else if !self.train.keep_classes {
            Some("`train.keep_classes` is false".into())
        } else if !added.is_empty() {
            Some(format!("the weights lack the classes {added}"))
        } else {
            (!removed.is_empty()).then(|| format!("the data lacks the weights' classes {removed}"))
        })
    }
}

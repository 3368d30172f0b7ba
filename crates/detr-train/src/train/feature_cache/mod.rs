//! Caches the feature maps of a frozen backbone between epochs, evaluations and runs.
//!
//! The cache is a [`Backbone`] that wraps the model's own, so training, evaluation and the matching
//! diagnostics use it unchanged. An entry holds one image's feature maps. Its key is a digest of
//! everything that they depend on, so a hit has the bits that the backbone would return.

mod cached_backbone;
mod directory;
mod fingerprint;
mod store;

pub use directory::remove_directory;

use super::learner::Learner;
use super::run_directory::create_directory;
use crate::process::console::Console;
use crate::recipe::Recipe;
use anyhow::{Context, Result};
use cached_backbone::CachedBackbone;
use detr::detr_backbone::Backbone;
use detr_core::Seed;
use detr_data::{Augment, AugmentConfig};
use directory::CacheDirectory;
use std::path::Path;
use std::sync::Arc;
use store::Store;

/// The name of the cache's directory in that of a run, or among a study's runs. No slug has a dot.
pub const DIRECTORY_NAME: &str = "feature.cache";

/// The feature cache of one run. Clones share their entries.
#[derive(Clone)]
pub struct FeatureCache {
    store: Arc<Store>,
    /// The digest that every key is derived from.
    fingerprint: Seed,
    /// The number of leading levels that the model does not read, and that entries omit.
    skipped_level_count: usize,
    max_disk_bytes: u64,
}

impl FeatureCache {
    /// Returns the cache of a run, or `None` if it should have none. With a `shared_directory`, all
    /// entries are files in it, and stay there. Otherwise they are in memory.
    pub fn open(
        recipe: &Recipe,
        learner: &Learner,
        shared_directory: Option<&Path>,
        console: Console,
    ) -> Result<Option<Self>> {
        let has_repeated_inputs = recipe.model.tile_size == 0
            && matches!(recipe.train.augment, AugmentConfig::Preset(Augment::None | Augment::Flip));
        // On a GPU, a lookup would synchronise the step.
        let is_default = has_repeated_inputs && learner.params.device().is_cpu();
        if !recipe.train.feature_cache.unwrap_or(is_default) {
            return Ok(None);
        }
        let fingerprint = match fingerprint::compute_fingerprint(recipe, learner) {
            Err(_) if recipe.train.feature_cache.is_none() => return Ok(None),
            result => result
                .context("`train.feature_cache` is true, but the features cannot be cached")?,
        };
        let model = &learner.model;
        let read_level_count =
            model.neck.count_input_levels().filter(|_| model.mask_head.is_none());
        let skipped_level_count =
            read_level_count.map_or(0, |count| model.backbone.levels().len().saturating_sub(count));
        let cache = Self {
            store: Store::new(shared_directory.is_none(), console).into(),
            fingerprint: fingerprint.fold_in(skipped_level_count as u64),
            skipped_level_count,
            max_disk_bytes: (recipe.train.max_feature_cache_gib * f64::from(1 << 30)) as u64,
        };
        let location = match shared_directory {
            Some(path) => {
                create_directory(path)?;
                cache
                    .store
                    .directory
                    .get_or_init(|| CacheDirectory::new(path, cache.max_disk_bytes));
                path.display().to_string()
            }
            None => "memory".into(),
        };
        console.log_message(format!(
            "the backbone is frozen, so its features are cached in {location}"
        ));
        Ok(Some(cache))
    }

    /// Lets the entries that exceed memory go to a subdirectory of `run_directory`, which is removed
    /// with the cache. It has no effect on a cache with a shared directory.
    pub fn allow_overflow_to(&self, run_directory: &Path) {
        let path = run_directory.join(DIRECTORY_NAME);
        self.store
            .directory
            .get_or_init(|| CacheDirectory::new_temporary(&path, self.max_disk_bytes));
    }

    /// Returns `backbone` behind the cache. It must have the weights of the learner's backbone.
    pub fn wrap_backbone(&self, backbone: Box<dyn Backbone>) -> Box<dyn Backbone> {
        Box::new(CachedBackbone {
            backbone,
            store: self.store.clone(),
            fingerprint: self.fingerprint,
            skipped_level_count: self.skipped_level_count,
        })
    }
}

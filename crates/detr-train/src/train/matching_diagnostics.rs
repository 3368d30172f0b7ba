//! How stable the assignment of queries to objects is, on a fixed sample of training images.

use super::batch::BatchLoader;
use super::learner::Learner;
use super::sampler::Sampler;
use crate::recipe::Recipe;
use crate::report::metrics::MatchingMetrics;
use anyhow::Result;
use candle_core::Device;
use detr_core::{Assignment, Seed, Target};
use detr_data::Dataset;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The sample has one image for this many that are trained on between evaluations. A forward pass
/// costs less than a training step, so the diagnostics take less than 2% of a run, unless the
/// minimum of one image applies.
const TRAINED_IMAGES_PER_SAMPLE_IMAGE: usize = 50;
const MAX_SAMPLE_SIZE: usize = 256;

/// The index of the query that each object of the sample is matched with. An object has none if its
/// image has more objects than the model has queries.
pub type MatchedQueries = Vec<Option<usize>>;

/// The sample of a run.
pub struct MatchingDiagnostics {
    image_indices: Vec<usize>,
    batch_size: usize,
    loader: BatchLoader,
}

/// The assignments of some of the sample's images.
#[derive(Default, Serialize, Deserialize)]
struct Matching {
    query_count: usize,
    /// One entry for each decoder layer.
    layers: Vec<MatchedQueries>,
}

impl MatchingDiagnostics {
    /// Selects the sample among the images of `dataset` that have objects. It depends on neither
    /// the seed nor the model, so the runs of a study are comparable.
    pub fn new(recipe: &Recipe, dataset: &dyn Dataset, sampler: &Sampler, device: &Device) -> Self {
        let step_count = recipe.count_steps(dataset.len());
        let evaluation_count =
            step_count.div_ceil(sampler.steps_per_epoch).div_ceil(recipe.eval.epoch_interval);
        let trained_count = step_count.saturating_mul(sampler.global_batch_size) / evaluation_count;
        let sample_size =
            (trained_count / TRAINED_IMAGES_PER_SAMPLE_IMAGE).clamp(1, MAX_SAMPLE_SIZE);
        let mut indices: Vec<_> = (0..dataset.len()).collect();
        indices.shuffle(&mut Seed(0).named("matching").create_rng());
        let has_objects = |&index: &usize| dataset.record(index).count_training_objects() > 0;
        Self {
            image_indices: indices.into_iter().filter(has_objects).take(sample_size).collect(),
            batch_size: sampler.micro_batch_size,
            loader: BatchLoader::without_augmentation(recipe, device),
        }
    }

    /// Matches the sample with the current weights of `learner`. Returns the metrics, and the last
    /// layer's assignment, which is `previous` in the next call. Every rank must call it.
    pub fn measure(
        &self,
        learner: &Learner,
        dataset: &dyn Dataset,
        previous: &[Option<usize>],
    ) -> Result<(MatchingMetrics, MatchedQueries)> {
        // Ranks share whole batches, so that the padding does not depend on their number.
        let batches: Vec<_> = self.image_indices.chunks(self.batch_size).collect();
        let match_batch = |indices: &&[usize]| {
            let batch = self.loader.load(dataset, indices, 0)?;
            let (query_count, layers) = learner.match_layers(&batch)?;
            let layers = layers.iter().map(|layer| list_matched_queries(layer, &batch.targets));
            Ok(Matching { query_count, layers: layers.collect() })
        };
        let shards = (learner.process_group)
            .map_shards(batches.len(), |shard| batches[shard].iter().map(match_batch).collect())?;
        let mut matching = shards.into_iter().fold(Matching::default(), Matching::concatenate);
        let metrics = matching.compute_metrics(previous, self.image_indices.len());
        Ok((metrics, matching.layers.pop().unwrap_or_default()))
    }
}

impl Matching {
    /// Appends the objects of `other`.
    fn concatenate(mut self, other: Self) -> Self {
        self.layers.resize(other.layers.len(), Vec::new());
        self.layers.iter_mut().zip(other.layers).for_each(|(layer, more)| layer.extend(more));
        Self { query_count: self.query_count.max(other.query_count), ..self }
    }

    fn compute_metrics(&self, previous: &[Option<usize>], image_count: usize) -> MatchingMetrics {
        let last_layer = self.layers.last().map_or(&[][..], Vec::as_slice);
        let layer_agreements: Vec<_> = (self.layers.array_windows())
            .filter_map(|[lower, upper]| Some(1.0 - compute_changed_fraction(lower, upper)?))
            .collect();
        let matched_queries: BTreeSet<_> = last_layer.iter().flatten().collect();
        MatchingMetrics {
            instability: compute_changed_fraction(previous, last_layer),
            layer_agreement: (!layer_agreements.is_empty())
                .then(|| layer_agreements.iter().sum::<f64>() / layer_agreements.len() as f64),
            layer_agreements,
            unmatched_query_count: self.query_count.saturating_sub(matched_queries.len()),
            query_count: self.query_count,
            image_count,
            object_count: last_layer.len(),
        }
    }
}

/// Flattens one layer's `assignments`, which has one entry for each of `targets`.
fn list_matched_queries(assignments: &[Assignment], targets: &[Target]) -> MatchedQueries {
    let images = assignments.iter().zip(targets);
    let queries = images.flat_map(|(pairs, target)| {
        let find_query = |object| Some(pairs.iter().find(|pair| pair.object == object)?.query);
        (0..target.len()).map(find_query)
    });
    queries.collect()
}

/// Returns the fraction of objects whose query differs, among those that `before` or `after` matches.
/// It is `None` if there are none, or if the two have different lengths.
fn compute_changed_fraction(before: &[Option<usize>], after: &[Option<usize>]) -> Option<f64> {
    let pairs = before.iter().zip(after).filter(|(a, b)| a.is_some() || b.is_some());
    let (object_count, changed_count) =
        (pairs.clone().count(), pairs.filter(|(a, b)| a != b).count());
    (before.len() == after.len() && object_count > 0)
        .then(|| changed_count as f64 / object_count as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use detr_core::Pair;

    fn create_matching(query_count: usize, layers: &[[usize; 4]]) -> Matching {
        Matching {
            query_count,
            layers: layers.iter().map(|layer| layer.map(Some).into()).collect(),
        }
    }

    #[test]
    fn instability_is_fraction_of_objects_whose_final_query_changed() {
        let matching = create_matching(6, &[[5, 5, 5, 5], [0, 1, 2, 3]]);
        let compute_instability =
            |previous: &[_]| matching.compute_metrics(previous, 2).instability;
        assert_eq!(compute_instability(&[0, 1, 2, 3].map(Some)), Some(0.0));
        assert_eq!(compute_instability(&[1, 0, 2, 4].map(Some)), Some(0.75));
        assert_eq!(compute_instability(&[]), None);
    }

    #[test]
    fn objects_that_are_unmatched_on_both_sides_are_not_counted() {
        let (before, after) = ([Some(0), Some(1), None, None], [Some(0), None, Some(1), None]);
        assert_eq!(compute_changed_fraction(&before, &after), Some(2.0 / 3.0));
        assert_eq!(compute_changed_fraction(&[None], &[None]), None);
    }

    #[test]
    fn agreement_compares_consecutive_layers() {
        let layers = [[0, 1, 2, 3], [0, 2, 1, 4], [0, 2, 1, 3]];
        let metrics = create_matching(6, &layers).compute_metrics(&[], 2);
        assert_eq!(metrics.layer_agreements, [0.25, 0.75]);
        assert_eq!(metrics.layer_agreement, Some(0.5));
        assert_eq!(create_matching(6, &layers[..1]).compute_metrics(&[], 2).layer_agreement, None);
    }

    #[test]
    fn unmatched_queries_are_counted_over_all_images_in_last_layer() {
        let first = create_matching(6, &[[1, 2, 3, 5], [0, 4, 4, 0]]);
        let second = create_matching(6, &[[1, 2, 3, 5], [4, 0, 2, 4]]);
        let metrics = first.concatenate(second).compute_metrics(&[], 4);
        // The queries 1, 3 and 5.
        assert_eq!((metrics.unmatched_query_count, metrics.object_count), (3, 8));
    }

    #[test]
    fn assignments_are_flattened_by_image_and_object() {
        let targets =
            [3, 0, 1].map(|count| Target { classes: vec![0; count], ..Target::default() });
        let create_pair = |object, query| Pair { query, object };
        let assignments =
            [vec![create_pair(0, 1), create_pair(2, 0)], vec![], vec![create_pair(0, 1)]];
        assert_eq!(list_matched_queries(&assignments, &targets), [Some(1), None, Some(0), Some(1)]);
    }
}

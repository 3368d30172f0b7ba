//! Queued steps and gradient checkpointing give the results of an ordinary training step.

use crate::learner::create_learner;
use detr_nn::runtime::{Precision, run_on_thread_pool, with_precision};
use detr_nn::{Pass, backward};
use detr_train::Lab;

#[test]
fn queued_step_returns_metrics_of_previous_step() {
    let recipe = Lab::default().recipe("shapes-panoptic", &[], &[]).unwrap();
    let [(mut queued, batches), (mut waited, _)] = [(); 2].map(|()| create_learner(&recipe));
    let [first, second] = [(); 2].map(|()| queued.queue_step(&batches, 1.0).unwrap());
    assert!(first.is_none());
    assert_eq!(second.unwrap().loss, waited.step(&batches, 1.0).unwrap().loss);
}

#[test]
fn checkpointing_gives_identical_gradients_and_recomputes() {
    let common = ["model.transformer.dropout=0.1", "train.augment=paper"];
    let resnet = ["model.backbone.kind=resnet", "model.backbone.depth=18"];
    let dab = ["model.encoder.scaled_positions=true", "model.transformer.prelu=true"];
    for (settings, precision) in
        [(resnet, Precision::Exact), (resnet, Precision::Bf16), (dab, Precision::Exact)]
    {
        let recipe = Lab::default().recipe("shapes", &[], &[common, settings].concat()).unwrap();
        let (learner, [batch]) = create_learner(&recipe);
        let compute_gradients = |uses_checkpointing| {
            let pass = Pass::training(detr_core::Seed(1), &batch.targets);
            let output = learner
                .model
                .forward(&batch.images, &mut pass.with_gradient_checkpointing(uses_checkpointing));
            let loss = learner.compute_loss(&output.unwrap(), &batch, 3.0).unwrap().total;
            let (store, recomputed) =
                detr_nn::ops::count_multiply_adds(|| backward(&loss).unwrap());
            let read = |(_, weight): (_, _)| {
                store.get(&weight).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap()
            };
            (learner.params.trainable().into_iter().map(read).collect::<Vec<_>>(), recomputed)
        };
        let [(expected, _), (actual, recomputed)] = [false, true].map(|uses_checkpointing| {
            run_on_thread_pool(|| {
                with_precision(precision, || compute_gradients(uses_checkpointing))
            })
        });
        assert!(actual == expected && recomputed > 0, "{settings:?}, {precision:?}");
    }
}

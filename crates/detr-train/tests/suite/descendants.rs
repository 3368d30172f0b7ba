//! The components from DETR's successors: query groups, denoising, anchors, proposals and others.

use crate::sandbox::{Sandbox, TINY_DATA};
use candle_core::Device;
use detr::Weights;
use detr_core::{Seed, Size, Target};
use detr_nn::check::compute_relative_error;
use detr_nn::ops::count_multiply_adds;
use detr_nn::{FeatureMap, Pass, PredictionSet};
use detr_train::{Batch, Lab, Learner};

pub fn create_learner_and_batch(ablations: &[&str]) -> (Learner, Batch) {
    let lab = Lab::default();
    let recipe = lab.recipe("shapes", ablations, &["model.transformer.dropout=0.1"]).unwrap();
    let scenes = lab.open_data(&recipe).unwrap().training().unwrap().dataset;
    let batch = Batch::load(&*scenes, &[0, 1, 2], &recipe, 0, &Device::Cpu).unwrap();
    (Learner::from_scratch(&lab, &recipe, scenes.categories(), &Device::Cpu).unwrap(), batch)
}

fn are_identical(a: &PredictionSet, b: &PredictionSet) -> bool {
    [(&a.logits, &b.logits), (&a.boxes, &b.boxes)]
        .iter()
        .all(|(a, b)| compute_relative_error(a, b).unwrap() == 0.0)
}

#[test]
fn training_only_queries_change_neither_predictions_nor_inference_cost() {
    for (base, extra) in [
        ("baseline", &["groups"][..]),
        ("conditional", &["groups"]),
        ("anchors", &["groups", "denoising"]),
        ("proposals", &["groups", "denoising"]),
    ] {
        let [without_extra, with_extra] =
            [&[base][..], &[&[base], extra].concat()].map(|ablations| {
                let (learner, batch) = create_learner_and_batch(ablations);
                let forward =
                    |mut pass: Pass| learner.model.forward(&batch.images, &mut pass).unwrap();
                let (_, multiply_add_count) = count_multiply_adds(|| forward(Pass::inference()));
                (forward(Pass::training(Seed(0), &batch.targets)), multiply_add_count)
            });
        assert_eq!(
            (with_extra.0.sets.len(), with_extra.1),
            (3 + usize::from(base == "proposals") + 3 * extra.len(), without_extra.1)
        );
        assert!(
            are_identical(
                with_extra.0.get_final_predictions(),
                without_extra.0.get_final_predictions()
            ),
            "{base}"
        );
    }
}

#[test]
fn groups_are_matched_independently_and_denoising_has_fixed_assignment() {
    let (mut learner, mut batch) = create_learner_and_batch(&["groups", "denoising"]);
    batch.targets[1] = Target::default();
    let output =
        learner.model.forward(&batch.images, &mut Pass::training(Seed(0), &batch.targets)).unwrap();
    let loss = learner.compute_loss(&output, &batch, 1.0).unwrap();
    for (set, set_loss) in output.sets.iter().zip(&loss.sets) {
        let group_size = set.logits.dim(1).unwrap() / set.groups;
        for (pairs, target) in set_loss.assignment.iter().zip(&batch.targets) {
            let actual = pairs.iter().map(|pair| (pair.query / group_size, pair.object));
            assert!(
                actual.eq((0..set.groups)
                    .flat_map(|group| (0..target.len()).map(move |object| (group, object))))
            );
        }
    }
    assert_eq!(
        [0, 3, 6].map(|index| (output.sets[index].groups, output.sets[index].assignment.is_some())),
        [(5, true), (3, false), (1, false)]
    );
    batch.targets.fill(Target::default());
    assert!(learner.step(&[batch], 1.0).unwrap().loss.is_finite());
}

#[test]
fn queries_are_initialised_from_top_k_unpadded_tokens() {
    let (learner, _) = create_learner_and_batch(&["proposals"]);
    // The second image has 3x2 of the batch's 8x8 tokens, which is fewer than the query count.
    let bytes = Vec::from_iter((0..3 * 64 * 64).map(|index| (index * index % 251) as u8));
    let images = [(&bytes[..], Size::new(64, 64)), (&bytes[..3 * 24 * 16], Size::new(24, 16))];
    let images = FeatureMap::from_pictures(&images, &Device::Cpu).unwrap();
    let forward = |mut pass: Pass| learner.model.forward(&images, &mut pass).unwrap().sets;
    assert_eq!(forward(Pass::inference()).len(), 3);
    let sets = forward(Pass::training(Seed(0), &[]));
    let [proposals, first_layer] = [0, 1].map(|index| sets[index].to_host().unwrap());
    for (image, valid_count) in [64, 6].into_iter().enumerate() {
        let get_max_logit = |token: usize| {
            proposals.logits(image)[3 * token..][..3].iter().copied().fold(f32::MIN, f32::max)
        };
        let mut ranked = Vec::from_iter((0..64).filter(|&token| get_max_logit(token) > -50.0));
        assert_eq!(ranked.len(), valid_count);
        ranked.sort_by(|&a, &b| get_max_logit(b).total_cmp(&get_max_logit(a)));
        // An untrained layer returns its anchor unchanged.
        for (actual, &token) in first_layer.boxes(image).iter().zip(ranked.iter().cycle()) {
            assert!(
                actual.iter().zip(proposals.boxes(image)[token]).all(|(a, b)| (a - b).abs() < 1e-5)
            );
        }
    }
}

#[test]
fn proposal_model_fine_tunes_on_new_classes_and_rejects_export() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    sandbox.run_for_json(&format!(
        "--recipe shapes-panoptic {TINY_DATA} --steps 1 --ablation proposals --out first"
    ));
    let scores = sandbox.run_for_json("--data data --weights first --steps 2 --out second");
    assert!(scores["bbox"]["ap"].is_number());
    let weights = Weights::load(sandbox.resolve_path("second").to_str().unwrap()).unwrap();
    let row_count = weights.tensors["decoder.proposals.class_head.bias"].dim(0).unwrap();
    assert_eq!(row_count, weights.blueprint.categories.len());
    let error = weights.export(&sandbox.resolve_path("out"), &Lab::default().parts).unwrap_err();
    assert!(error.to_string().contains("model.decoder.proposals = true"));
}

#[test]
fn weight_average_is_updated_and_restored_on_resume() {
    let (mut learner, batch) = create_learner_and_batch(&["average"]);
    let name = "decoder.class_head.bias";
    let (before, batches) = (learner.params.values()[name].copy().unwrap(), [batch]);
    learner.step(&batches, 1.0).unwrap();
    let expected =
        ((before * 0.1).unwrap() + (&learner.params.values()[name] * 0.9).unwrap()).unwrap();
    assert!(
        compute_relative_error(&learner.get_weights().tensors[name], &expected).unwrap() < 1e-6
    );

    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let ablations =
        ["average", "denoising", "groups", "iou-aware", "proposals", "stride-16", "no-aux-loss"]
            .join(" --ablation ");
    let arguments = format!(
        "--recipe shapes --data data --epochs 3 --set model.tile=40 --ablation {ablations}"
    );
    let scores = sandbox.run_for_json(&format!("{arguments} --out uninterrupted"));
    assert_eq!(
        sandbox.run_for_json("eval --weights uninterrupted/last.safetensors --data data"),
        scores
    );
    sandbox.fail_first_evaluation(&format!("{arguments} --out stopped"));
    sandbox.run_for_json("train --resume stopped");
    assert!(
        sandbox.read("uninterrupted/last.safetensors") == sandbox.read("stopped/last.safetensors")
    );
}

#[test]
fn stride_16_doubles_resolution_and_supports_mask_head() {
    let (learner, batch) = create_learner_and_batch(&["stride-16"]);
    let output = learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
    assert_eq!(output.memory.values.dims(), [3, 16, 16, 64]);
    let arguments = format!(
        "--recipe shapes-panoptic {TINY_DATA} --steps 1 --ablation stride-16 --set model.masks.channels=[32,16]"
    );
    assert!(Sandbox::new().run_for_json(&arguments)["panoptic"]["pq"].is_number());
}

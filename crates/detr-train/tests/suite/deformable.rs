//! The parts of Deformable DETR, DINO and RF-DETR that transformers has no reference for.

use crate::descendants::create_learner_and_batch;
use crate::sandbox::{Sandbox, TINY_DATA};
use candle_core::{Device, Tensor};
use detr::Weights;
use detr_core::{Corners, Seed, Size};
use detr_data::{InputFormat, Resize};
use detr_nn::check::{compute_relative_error, sample_normal};
use detr_nn::ops::{self, SamplingPoints};
use detr_nn::{FeatureMap, Padding, Pass};
use detr_train::{Lab, Learner};

/// Makes the recipe `rf-detr` small, and needs no download.
const TINY_RF_DETR: [&str; 5] = [
    "model.backbone={width=32,head_width=16,outputs=[1,2],positions=3,windows=2,pretrained='none'}",
    "model.transformer={width=32,heads=2,feed_forward=32}",
    "model.decoder={layers=2,queries=6,groups=2}",
    "model.input.multiple=28",
    "pictures={short_side=56,long_side=56}",
];

#[test]
fn dense_weights_give_the_output_of_deformable_attention() {
    let levels = [[Size::new(5, 4), Size::new(3, 4)], [Size::new(3, 2), Size::new(2, 2)]]
        .map(|sizes| Padding { full: sizes[0], valid: sizes.into() });
    let sample = |shape: &[usize], seed| sample_normal(shape, Seed(seed)).unwrap();
    let (values, references) =
        (sample(&[2, 26, 8], 0), sample(&[2, 3, 2], 1).affine(0.2, 0.5).unwrap());
    let (offsets, logits) = (&sample(&[2, 3, 24], 2), &sample(&[2, 3, 12], 3));
    let points =
        SamplingPoints { levels: &levels, head_count: 2, references: &references, offsets, logits };
    let weights = ops::deformable_attention_weights(points).unwrap();
    let heads =
        values.reshape((2, 26, 2, 4)).unwrap().transpose(1, 2).unwrap().contiguous().unwrap();
    let expected =
        weights.matmul(&heads).unwrap().transpose(1, 2).unwrap().flatten_from(2).unwrap();
    let actual = ops::deformable_attention(&values, points).unwrap();
    assert!(compute_relative_error(&actual, &expected).unwrap() < 1e-5);
    let error = ops::deformable_attention(&values.narrow(1, 0, 25).unwrap(), points).unwrap_err();
    assert!(error.to_string().contains("`values`"), "{error}");
}

#[test]
fn look_forward_twice_trains_only_the_previous_layer_from_a_box_loss() {
    for (ablation, expected) in
        [("baseline", [false, false, true]), ("look-forward-twice", [false, true, true])]
    {
        let (learner, batch) = create_learner_and_batch(&["box-refinement", ablation]);
        let output = learner.model.forward(&batch.images, &mut Pass::inference()).unwrap();
        let gradients =
            detr_nn::backward(&output.get_final_predictions().boxes.sum_all().unwrap()).unwrap();
        let parameters = learner.params.trainable();
        let has_gradient = |layer| {
            let name = format!("decoder.layers.{layer}.box_head.2.bias");
            gradients.get(&parameters.iter().find(|(key, _)| *key == name).unwrap().1).is_some()
        };
        assert_eq!([0, 1, 2].map(has_gradient), expected);
    }
}

#[test]
fn contrastive_denoising_assigns_only_the_positive_queries_and_leaks_no_target() {
    let (learner, batch) = create_learner_and_batch(&["contrastive-denoising", "mixed-queries"]);
    let forward = |targets| {
        learner.model.forward(&batch.images, &mut Pass::training(Seed(0), targets)).unwrap()
    };
    let (output, other_targets) = (forward(&batch.targets), vec![Default::default(); 3]);
    let final_logits = [&output, &forward(&other_targets)]
        .map(|output| output.get_final_predictions().logits.clone());
    assert_eq!(compute_relative_error(&final_logits[0], &final_logits[1]).unwrap(), 0.0);

    // An untrained layer returns its noised boxes unchanged.
    let set = output.sets.iter().find(|set| set.assignment.is_some()).unwrap();
    let (host, slot_count) = (set.to_host().unwrap(), set.logits.dim(1).unwrap() / set.groups / 2);
    let mut iou_sums = [0.0; 2];
    for (image, (pairs, target)) in set.assignment.iter().flatten().zip(&batch.targets).enumerate()
    {
        assert_eq!(pairs.len(), 5 * target.len());
        for pair in pairs {
            assert_eq!(pair.query % (2 * slot_count), pair.object);
            for (sum, query) in iou_sums.iter_mut().zip([pair.query, pair.query + slot_count]) {
                let noised = detr_core::Centered::from(host.boxes(image)[query]);
                *sum += Corners::from(noised).iou(&target.boxes[pair.object].into());
            }
        }
    }
    assert!(iou_sums[0] > 2.0 * iou_sums[1], "{iou_sums:?}");
}

#[test]
fn objectness_is_trained_on_every_token_without_classes() {
    let (mut learner, batch) = create_learner_and_batch(&["two-stage"]);
    let output =
        learner.model.forward(&batch.images, &mut Pass::training(Seed(0), &batch.targets)).unwrap();
    assert_eq!(
        (output.sets[0].logits.dims(), output.sets[0].is_class_agnostic),
        (&[3, 64, 1][..], true)
    );
    assert!(batch.targets.iter().any(|target| target.classes.iter().any(|&class| class > 0)));
    assert!(learner.step(&[batch], 1.0).unwrap().loss.is_finite());
}

#[test]
fn layer_decay_scales_the_learning_rates_of_earlier_layers() {
    let lab = Lab::default();
    let settings = [
        &TINY_RF_DETR[..],
        &["optimizer={rate=1e-2,rates.backbone=1e-3,layer_decay=0.5,clip=0.0}"],
    ]
    .concat();
    let recipe = lab.recipe("rf-detr", &[], &settings).unwrap();
    let (source, batch) = create_learner_and_batch(&[]);
    let categories = source.get_weights().blueprint.categories;
    let mut learner = Learner::from_scratch(&lab, &recipe, &categories, &Device::Cpu).unwrap();
    learner.step(&[batch], 1.0).unwrap();
    // These biases start at zero, and AdamW's first step has the size of the learning rate.
    for (name, expected) in [
        ("backbone.embedding.patches.bias", 2.5e-4),
        ("backbone.layers.0.ffn.fc2.bias", 5e-4),
        ("backbone.layers.1.ffn.fc2.bias", 1e-3),
        ("projection.norm.bias", 1e-2),
    ] {
        let step: f32 =
            learner.params.values()[name].abs().unwrap().max_all().unwrap().to_scalar().unwrap();
        assert!((step / expected - 1.0).abs() < 0.01, "{name}: {step}");
    }
}

#[test]
fn windows_confine_attention_until_a_global_layer() {
    let lab = Lab::default();
    let recipe = lab.recipe("rf-detr", &[], &TINY_RF_DETR).unwrap();
    let model =
        Learner::from_scratch(&lab, &recipe, &detr::Blueprint::coco().categories, &Device::Cpu)
            .unwrap()
            .model;
    // 5x3 patches, in windows of 3x2. The images differ in their first pixel.
    let size = Size::new(70, 40);
    let [first, second] = [0, 255].map(|value| {
        let mut pixels = vec![100; 3 * size.area()];
        pixels[..3].fill(value);
        let images = FeatureMap::from_pictures(&[(&pixels, size)], &Device::Cpu).unwrap();
        model.extract_features(&images, &mut Pass::inference()).unwrap()
    });
    let list_changes = |a: &Tensor, b: &Tensor| {
        a.ne(b).unwrap().max(3).unwrap().get(0).unwrap().to_vec2::<u8>().unwrap()
    };
    assert_eq!(
        list_changes(&first[0].values, &second[0].values),
        [[1, 1, 1, 0, 0], [1, 1, 1, 0, 0], [0; 5]]
    );
    assert_eq!(list_changes(&first[1].values, &second[1].values), [[1; 5]; 3]);
}

#[test]
fn input_format_stretches_to_multiples_and_squares() {
    let (resize, original) = (Resize { short_side: 100, long_side: 400 }, Size::new(600, 200));
    for (square, multiple, expected) in [
        (false, 1, [300, 100]),
        (false, 28, [308, 112]),
        (true, 32, [96, 96]),
        (true, 512, [512, 512]),
    ] {
        let size =
            InputFormat { square, multiple, antialias: true }.compute_input_size(resize, original);
        assert_eq!([size.width, size.height], expected);
    }
}

#[test]
fn rf_detr_exports_and_its_export_is_fine_tuned_and_zero_ablated() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let settings = TINY_RF_DETR.map(|setting| format!("--set {setting}")).join(" ");
    sandbox.run_for_json(&format!("--recipe rf-detr --data data --steps 2 {settings} --out run"));
    let weights = Weights::load(sandbox.resolve_path("run").to_str().unwrap()).unwrap();
    weights.export(&sandbox.resolve_path("export"), &Lab::default().parts).unwrap();
    let scores = sandbox.run_for_json("eval --weights run --data data");
    assert_eq!(sandbox.run_for_json("eval --weights export --data data"), scores);
    let ablated = sandbox.run_for_json(
        "eval --weights export --data data --zero-ablate decoder.*.cross_attention.head.15",
    );
    assert!(ablated["bbox"]["ap"].is_number());
    assert!(
        sandbox.run_for_json("--weights export --data data --steps 2 --out tuned")["bbox"]["ap"]
            .is_number()
    );

    let mut blueprint = weights.blueprint.clone();
    blueprint.model.decoder = blueprint.model.decoder.with("refine_boxes", true);
    let error = Weights { blueprint, ..weights }
        .export(&sandbox.resolve_path("other"), &Lab::default().parts)
        .unwrap_err();
    assert!(error.to_string().contains("model.decoder.refine_boxes = true"), "{error}");
}

#[test]
fn dino_parts_train_with_a_mask_head() {
    let ablations = [
        "multi-scale",
        "deformable-encoder",
        "mixed-queries",
        "look-forward-twice",
        "contrastive-denoising",
        "groups",
    ];
    let arguments = format!(
        "--recipe shapes-panoptic {TINY_DATA} --steps 1 --ablation {} --set model.neck={{inputs=2,extra_levels=0}}",
        ablations.join(" --ablation ")
    );
    assert!(Sandbox::new().run_for_json(&arguments)["panoptic"]["pq"].is_number());
}

#[test]
fn invalid_settings_are_named() {
    let sandbox = Sandbox::new();
    for (arguments, message) in [
        ("--set model.sublayers.cross_attention.kind=deformable", "`model.decoder.deformable`"),
        ("--set model.sublayers.decoder_self_attention.kind=deformable", "decoder_self_attention"),
        ("--set model.decoder.refine_boxes=true", "needs `model.decoder.deformable`"),
        (
            "--ablation deformable-decoder --set model.decoder.denoising=2",
            "needs `model.decoder.proposals`",
        ),
        ("--ablation multi-scale --set model.neck.inputs=4", "`model.neck.inputs`"),
        ("--ablation dinov2 --set model.backbone.outputs=[3,2]", "`model.backbone.outputs`"),
        ("--ablation dinov2 --set model.backbone.head_width=0", "`model.backbone.head_width`"),
        ("--set model.input.multiple=0", "`model.input.multiple`"),
        ("--set optimizer.layer_decay=0.0", "`optimizer.layer_decay`"),
    ] {
        sandbox.assert_fails_with(&format!("inspect --recipe shapes {arguments}"), message);
    }
}

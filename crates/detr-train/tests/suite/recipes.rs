//! The built-in recipes against the paper's tables, and the resolution of recipes.

use detr::Blueprint;
use detr_train::{Lab, ModelSize};

#[test]
fn model_sizes_match_paper() {
    let lab = Lab::default();
    for (recipe, ablation, parameter_count, gflops) in [
        ("r50", "baseline", 41_302_368, Some(86.0)),
        ("r50-dc5", "baseline", 41_302_368, Some(187.0)),
        ("r101", "baseline", 60_242_272, Some(152.0)),
        ("r101-dc5", "baseline", 60_242_272, Some(253.0)),
        ("paper", "no-encoder", 33_411_936, Some(76.0)),
        ("paper", "encoder-3", 37_357_152, Some(81.0)),
        ("paper", "encoder-12", 49_192_800, Some(95.0)),
        ("paper", "no-ffn", 28_685_664, None),
        ("paper", "no-spatial-pos", 41_302_368, None),
        ("paper", "pos-at-input", 41_302_368, None),
        ("paper", "learned-pos", 41_315_168, None),
        ("paper", "no-encoder-pos", 41_302_368, None),
        ("paper", "no-giou", 41_302_368, None),
        ("paper", "no-l1", 41_302_368, None),
        ("paper", "no-aux-loss", 41_302_368, None),
    ] {
        let size = ModelSize::measure(
            &lab,
            &lab.recipe(recipe, &[ablation], &[]).unwrap(),
            &Blueprint::coco().categories,
        )
        .unwrap();
        assert_eq!(size.parameter_count, parameter_count, "{recipe} {ablation}");
        assert!(
            gflops.is_none_or(|expected| (size.gflops / expected - 1.0).abs() < 0.1),
            "{recipe} {ablation}: {}",
            size.gflops
        );
    }
}

#[test]
fn resolved_recipe_round_trips() {
    let (lab, file) = (Lab::default(), tempfile::NamedTempFile::new().unwrap());
    for name in [
        "shapes",
        "shapes-study",
        "shapes-panoptic",
        "paper",
        "paper-short",
        "finetune",
        "shapes-small",
        "dab-detr",
        "fast",
        "deformable-detr",
        "dino",
        "rf-detr",
        "r101-dc5",
        "instance",
        "panoptic",
    ] {
        let recipe = lab.recipe(name, &["learned-pos"], &["train.steps=7"]).unwrap();
        std::fs::write(&file, recipe.to_toml().unwrap()).unwrap();
        assert_eq!(lab.recipe(file.path().to_str().unwrap(), &[], &[]).unwrap(), recipe);
    }
}

#[test]
fn paper_learning_rate_drops_after_200_of_300_epochs() {
    let schedule = Lab::default().recipe("paper", &[], &[]).unwrap().schedule;
    assert_eq!(
        [0, 199, 200, 299].map(|epoch| schedule.compute_factor(epoch, 300)),
        [1.0, 1.0, 0.1, 0.1]
    );
}

#[test]
fn learned_positions_grow_for_dc5_and_use_backbone_learning_rate() {
    let lab = Lab::default();
    let recipe = lab
        .recipe("r50-dc5", &["learned-pos"], &["model.encoder.layers=0", "model.backbone.depth=18"])
        .unwrap();
    assert_eq!(
        ModelSize::measure(&lab, &recipe, &Blueprint::coco().categories).unwrap().parts[2]
            .parameter_count,
        2 * 85 * 128
    );
    assert_eq!(
        ["position.rows.table", "projection.weight"]
            .map(|name| recipe.optimizer.get_learning_rate(name)),
        [1e-5, 1e-4]
    );
}

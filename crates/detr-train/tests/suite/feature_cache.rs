//! The cache of a frozen backbone's features changes no result.

use crate::sandbox::{Sandbox, TINY_DATA, read_tree};
use detr_data::files::list_entries;
use std::process::Stdio;

const FROZEN: &str = "--set optimizer.rates.backbone=0 --set model.transformer.dropout=0.1";
const UNCACHED: &str = "--set train.feature_cache=false";
const CACHE_MESSAGE: &str = "features are cached";

fn assert_same_results(sandbox: &Sandbox, expected_run: &str, actual_run: &str) {
    for name in ["metrics.jsonl", "last.safetensors"] {
        let [expected, actual] =
            [expected_run, actual_run].map(|run| sandbox.read(&format!("{run}/{name}")));
        assert!(expected == actual, "{actual_run}/{name} differs");
    }
}

fn count_entries(sandbox: &Sandbox) -> usize {
    list_entries(&sandbox.resolve_path("cache")).unwrap().len()
}

/// Writes a data set to `data` whose training images have three aspect ratios.
fn write_mixed_size_dataset(sandbox: &Sandbox) {
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    for (index, width, height) in [(0, 96, 64), (1, 64, 80)] {
        let path = sandbox.resolve_path(&format!("data/train/scene-{index}.png"));
        let mut canvas = image::RgbImage::new(width, height);
        image::imageops::replace(&mut canvas, &detr_data::read_picture(&path).unwrap(), 0, 0);
        canvas.save(path).unwrap();
        sandbox.edit_json("data/annotations/instances_train.json", |file| {
            file["images"][index]["width"] = width.into();
            file["images"][index]["height"] = height.into();
        });
    }
}

#[test]
fn cached_run_equals_uncached_run() {
    let sandbox = Sandbox::new();
    write_mixed_size_dataset(&sandbox);
    let resnet = "--set model.backbone={kind='resnet',depth=18,pretrained='none'}";
    for (name, variant) in [
        ("padded", "--recipe shapes --data data --batch-size 2"),
        ("bf16", &format!("--recipe shapes --data data --batch-size 3 {resnet} --precision bf16")),
        ("fused", "--recipe shapes --data data --batch-size 1 --ablation stride-16"),
        ("masks", "--recipe shapes-panoptic --set data={train=4,validation=2} --batch-size 2"),
    ] {
        let options = format!("{variant} {FROZEN} --epochs 3");
        let output = sandbox.run_for_text(&format!("{options} {UNCACHED} --out {name}"));
        assert!(!output.contains(CACHE_MESSAGE), "{output}");
        // The run `warm` finds every image in the cache.
        for run in ["cold", "warm"].map(|state| format!("{name}-{state}")) {
            let output =
                sandbox.run_for_text(&format!("{options} --feature-cache cache --out {run}"));
            assert!(output.contains(CACHE_MESSAGE), "{output}");
            assert_same_results(&sandbox, name, &run);
        }
    }
}

#[test]
fn default_cache_leaves_no_file() {
    let sandbox = Sandbox::new();
    let options = format!("{TINY_DATA} {FROZEN} --epochs 3");
    sandbox.run_for_json(&format!("{options} {UNCACHED} --out uncached"));
    assert!(sandbox.run_for_text(&format!("{options} --out cached")).contains(CACHE_MESSAGE));
    assert_same_results(&sandbox, "uncached", "cached");
    let count_files = |run| list_entries(&sandbox.resolve_path(run)).unwrap().len();
    assert_eq!(count_files("cached"), count_files("uncached"));
}

#[test]
fn entries_are_shared_by_ablations_but_not_by_other_backbones_or_pixels() {
    let sandbox = Sandbox::new();
    sandbox.write_coco_dataset("data", [1, 2, 3]);
    let count_entries_after = |run: &str, options: &str| {
        sandbox.run_for_json(&format!(
            "--recipe shapes --data data {FROZEN} --augment none --batch-size 1 --epochs 1 \
             --feature-cache cache {options} --out {run}"
        ));
        count_entries(&sandbox)
    };
    // Six training and four validation images.
    assert_eq!(count_entries_after("first", ""), 10);
    assert_eq!(count_entries_after("ablated", "--ablation no-encoder"), 10);
    // An entry has only the last level: 8x8 locations of 64 channels in f32, and a header.
    let entries = read_tree(&sandbox.resolve_path("cache"));
    assert!(entries.values().all(|bytes| (16384..17000).contains(&bytes.len())));
    // This backbone is random, so the seed changes its weights.
    assert_eq!(count_entries_after("reseeded", "--seed 1"), 20);
    assert_eq!(count_entries_after("regrouped", "--set model.backbone.groups=4"), 30);

    let path = sandbox.resolve_path("data/train/scene-0.png");
    let mut image = detr_data::read_picture(&path).unwrap();
    image[(63, 63)][2] ^= 1;
    image.save(path).unwrap();
    assert_eq!(count_entries_after("edited", ""), 31);
}

#[test]
fn concurrent_runs_damaged_entries_and_size_limit_change_no_result() {
    let sandbox = Sandbox::new();
    let options = format!("{TINY_DATA} {FROZEN} --epochs 2 --threads 1");
    sandbox.run_for_json(&format!("{options} {UNCACHED} --out uncached"));
    let children = ["first", "second", "third"].map(|run| {
        let arguments = format!("{options} --feature-cache cache --out {run}");
        (run, sandbox.build_command(&arguments).stdout(Stdio::null()).spawn().unwrap())
    });
    for (run, mut child) in children {
        assert!(child.wait().unwrap().success());
        assert_same_results(&sandbox, "uncached", run);
    }

    let entries = read_tree(&sandbox.resolve_path("cache"));
    for (index, (name, mut bytes)) in entries.clone().into_iter().enumerate() {
        match index % 2 {
            0 => bytes.truncate(1000),
            _ => bytes[1000..2000].fill(0x7f),
        }
        sandbox.write(&format!("cache/{}", name.display()), bytes);
    }
    sandbox.run_for_json(&format!("{options} --feature-cache cache --out repaired"));
    assert_same_results(&sandbox, "uncached", "repaired");
    assert!(read_tree(&sandbox.resolve_path("cache")) == entries);

    // 1e-4 GiB holds six entries of 16 KiB.
    let output = sandbox.run_for_text(&format!(
        "{options} --feature-cache small --set train.feature_cache_gib=1e-4 --out limited"
    ));
    assert_eq!(output.matches("has reached `train.feature_cache_gib`").count(), 1, "{output}");
    assert_eq!(read_tree(&sandbox.resolve_path("small")).len(), 6);
    assert_same_results(&sandbox, "uncached", "limited");
}

#[test]
fn cache_is_unused_where_it_cannot_help_and_bad_requests_are_errors() {
    let sandbox = Sandbox::new();
    let options = format!("{TINY_DATA} --steps 1");
    for variant in ["--out trainable", &format!("{FROZEN} --augment paper --out cropped")] {
        sandbox.run_for_json(&format!("{options} --feature-cache cache {variant}"));
        assert!(!sandbox.resolve_path("cache").exists());
    }
    sandbox.write("file", "");
    for (variant, expected) in [
        ("--set train.feature_cache=true", "the backbone is not frozen"),
        ("--set train.feature_cache_gib=-1", "cannot be negative, got -1"),
        (&format!("{FROZEN} --feature-cache file"), "could not create the directory file"),
    ] {
        sandbox.assert_fails_with(&format!("{options} {variant} --out rejected"), expected);
        assert!(!sandbox.resolve_path("rejected").exists());
    }
}

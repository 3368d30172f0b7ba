//! Resolving annotations to image files, and keeping the splits disjoint.

use crate::fixture::{Fixture, create_bndbox, create_coco, create_voc};
use detr_data::Task;

#[test]
fn missing_image_is_not_replaced_by_one_of_the_same_name() {
    for (images, names, missing) in [
        ("camA/3.png camB/4.png", "camA/3.png camB/3.png", "camB/3.png"),
        ("camA/3.png", "camB/3.png", "camB/3.png"),
        ("camA/frames/3.png", "camB\\frames\\3.png", "camB\\frames\\3.png"),
        ("3.png camB/4.png", "camB/3.png", "camB/3.png"),
        ("camA/3.png camB/4.png", "/old/camB/3.png", "/old/camB/3.png"),
        ("camA/1.png camA/3.png", "/old/camA/1.png /old/camB/3.png", "/old/camB/3.png"),
        ("images/3.png", "camA/3.png camB/3.png", "camA/3.png, camB/3.png"),
        ("train/3.png val/4.png", "3.png 4.png", "3.png"),
    ] {
        let fixture =
            Fixture::new(images, &[("annotations/instances_val.json", &create_coco(names))]);
        fixture.assert_error("", Task::Boxes, &format!("directory): {missing}"));
    }
}

#[test]
fn moved_image_is_found() {
    for (images, names) in [
        ("photos/3.png", "C:\\Users\\me\\Desktop\\3.PNG 4.png"),
        ("photos/3.png", "images/3.png 4.png"),
        ("images/3.png", "upload/7/3.png 4.png"),
        ("x/camA/3.png x/camB/3.png", "/old/camB/3.png camA/3.png"),
        ("val/3.png train/5.png", "/old/train/3.png 4.png"),
    ] {
        let images = format!("{images} 4.png");
        let fixture =
            Fixture::new(&images, &[("annotations/instances_val.json", &create_coco(names))]);
        assert_eq!(fixture.summarize_splits(""), "val 2/1");
    }
}

#[test]
fn label_file_is_not_paired_with_the_image_of_another() {
    let voc = create_voc("3.png", &create_bndbox([2.0, 3.0, 6.0, 8.0]));
    for (images, files, missing) in [
        ("camA/3.png", ["camA/3.xml", "camB/3.xml"], "camB/3.png"),
        ("camA/3.png camB/4.png", ["camB/4.xml", "camB/3.xml"], "camB/3.png"),
        ("JPEGImages/3.png", ["Annotations/3.xml", "Annotations/4.xml"], "4.png"),
    ] {
        let fixture = Fixture::new(images, &files.map(|file| (file, &*voc)));
        fixture.assert_error("", Task::Boxes, &format!("directory): {missing}"));
    }
    let separate = Fixture::new(
        "img/train/3.png img/val/3.png",
        &[("xml/train/3.xml", &voc), ("xml/val/renamed.xml", &voc)],
    );
    assert_eq!(separate.summarize_splits(""), "train 1/1, val 1/1");
}

#[test]
fn coco_images_are_never_in_train_and_a_scored_split() {
    for (scored, names, expected, warning) in [
        ("val", "c.png a.png b.png", "train 3/1", "`val` duplicates the images of `train`"),
        ("val", "./images/b.png d.png", "train 2/1, val 2/1", "1 images of `val` are removed"),
        ("test", "C:\\set\\a.png", "train 2/0, test 1/1", "1 images of `test` are removed"),
    ] {
        let fixture = Fixture::new(
            "images/a.png images/b.png images/c.png images/d.png",
            &[
                ("train.json", &create_coco("a.png b.png c.png")),
                (&format!("{scored}.json"), &create_coco(names)),
            ],
        );
        assert_eq!(fixture.summarize_splits(""), expected);
        assert!(fixture.open_dataset(Task::Boxes).warnings()[0].contains(warning));
    }
    let coco = create_coco("a.png");
    let distinct =
        Fixture::new("train/a.png val/a.png", &[("train.json", &coco), ("val.json", &coco)]);
    assert_eq!(distinct.summarize_splits(""), "train 1/1, val 1/1");
}

#[test]
fn records_of_one_file_get_one_name_and_a_warning() {
    let fixture =
        Fixture::new("a.png b.png", &[("labels.json", &create_coco("a.png b.png ./a.png"))]);
    let dataset = fixture.open_dataset(Task::Boxes);
    assert_eq!(
        [0, 1, 2].map(|index| dataset.record(index).name.clone()),
        ["a.png", "b.png", "a.png"]
    );
    assert!(dataset.warnings()[0].contains("more than one image id (1): a.png"));
}

#[test]
fn decomposed_and_composed_names_are_equal() {
    let (composed, decomposed) = ("\u{e9}", "e\u{301}");
    let image = format!("{decomposed}.png");
    let coco = Fixture::new(&image, &[("labels.json", &create_coco(&format!("{composed}.png")))]);
    assert_eq!(coco.summarize_splits(""), "labels 1/1");

    let voc = create_voc("", &create_bndbox([2.0, 3.0, 6.0, 8.0]));
    let [first, second] = [composed, decomposed].map(|name| voc.replace("cat", name));
    let texts = [(&*format!("{composed}.xml"), &*first), ("b.xml", &second)];
    let dataset = Fixture::new(&format!("{image} b.png"), &texts).open_dataset(Task::Boxes);
    assert_eq!((dataset.len(), dataset.categories().len()), (2, 1));
}

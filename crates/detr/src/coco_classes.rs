//! The classes of the released models.

use detr_core::Category;

/// COCO's name for each category id, with `N/A` for the ids that it does not use.
const NAMES: &str = "N/A,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,\
    fire hydrant,N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,\
    giraffe,N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,\
    kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,wine glass,cup,\
    fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,\
    chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,mouse,remote,keyboard,\
    cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,scissors,teddy bear,\
    hair drier,toothbrush";

/// The class count of the released detectors: one for each category id.
pub const DETECTION_CLASS_COUNT: usize = 91;
/// The class count of the released panoptic models. The classes after the detectors' are stuff.
pub const PANOPTIC_CLASS_COUNT: usize = 250;

/// Returns the categories of a model with `count` unnamed classes: COCO's if `count` is that of a
/// released model, and placeholders otherwise.
pub fn create_categories(count: usize) -> Vec<Category> {
    let mut names =
        NAMES.split(',').filter(|_| matches!(count, DETECTION_CLASS_COUNT | PANOPTIC_CLASS_COUNT));
    let create_category = |id| Category {
        is_thing: count != PANOPTIC_CLASS_COUNT || id < DETECTION_CLASS_COUNT,
        ..Category::thing(id, names.next().map_or_else(|| format!("LABEL_{id}"), String::from))
    };
    (0..count).map(create_category).collect()
}

/// Whether `categories[index]` only fills a gap between COCO's ids. Some configs name those gaps.
pub fn is_unused(categories: &[Category], index: usize) -> bool {
    let coco = create_categories(categories.len());
    let is_gap = |category: &Category| category.name == "N/A";
    let is_coco = || coco.iter().zip(categories).all(|(a, b)| is_gap(a) || a.name == b.name);
    is_gap(&categories[index]) || (is_gap(&coco[index]) && is_coco())
}

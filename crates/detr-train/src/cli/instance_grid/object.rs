//! Crops the object that is tiled, from an image file or from a data set.

use anyhow::{Context, Result, ensure};
use detr::Predictor;
use detr_core::{Category, Corners, Id, Size, format_truncated_list};
use detr_data::{Dataset, Record, RgbImage, Split, get_image_size, match_classes, read_picture};
use image::imageops;
use std::path::Path;

/// The pixels inside an object's box.
pub struct ObjectCrop {
    pub image: RgbImage,
    /// The index of its class among the model's.
    pub class: usize,
    /// The name of the image that it was cropped from.
    pub file: String,
    /// Its box in that image, in whole pixels.
    pub bbox: Corners,
}

impl ObjectCrop {
    /// Crops `bbox`, or else all, of the image at `path`. Without `class_name`, the class is that
    /// of the top detection on the crop.
    pub fn from_file(
        path: &Path,
        bbox: Option<Corners>,
        class_name: Option<&str>,
        predictor: &Predictor,
    ) -> Result<Self> {
        let source = read_picture(path)?;
        let (image, bbox) =
            crop_image(&source, bbox.unwrap_or(get_bounds(get_image_size(&source))))?;
        let class = match class_name {
            Some(name) => {
                find_class(&create_category(name), &predictor.blueprint().categories, "model")?
            }
            None => {
                let detections = predictor.predict(&image)?.detections;
                detections.first().context("the model returned no detection; give `--class`")?.class
            }
        };
        Ok(Self { image, class, file: path.display().to_string(), bbox })
    }

    /// Crops the object of the class `class_name` that [`select_object`] selects in `split`.
    pub fn from_split(split: &Split, class_name: &str, predictor: &Predictor) -> Result<Self> {
        let (dataset, categories) = (&*split.dataset, split.dataset.categories());
        let data_class = find_class(&create_category(class_name), categories, "data")?;
        let class =
            find_class(&categories[data_class], &predictor.blueprint().categories, "model")?;
        let (index, bbox) = select_object(dataset, data_class)
            .with_context(|| format!("{} has no object of the class `{class_name}`", split.name))?;
        let (image, bbox) = crop_image(&dataset.load_image(index)?, bbox)?;
        Ok(Self { image, class, file: dataset.record(index).name.clone(), bbox })
    }
}

/// Returns a category that matches others by `name` alone.
fn create_category(name: &str) -> Category {
    Category::thing(Id::Text(String::new()), name)
}

/// Returns the index of `category` in `categories`, the classes of `owner`.
fn find_class(category: &Category, categories: &[Category], owner: &str) -> Result<usize> {
    match_classes(std::slice::from_ref(category), categories)[0].with_context(|| {
        let names = format_truncated_list(categories.iter().map(|class| &class.name), 100);
        format!("the {owner} has no class `{}`; expected one of: {names}", category.name)
    })
}

fn get_bounds(Size { width, height }: Size) -> Corners {
    Corners::from_xywh([0.0, 0.0, width as f32, height as f32])
}

/// Returns the pixels of `image` in `bbox`, and that box, clipped and rounded outwards.
fn crop_image(image: &RgbImage, bbox: Corners) -> Result<(RgbImage, Corners)> {
    let (size, Corners { x0, y0, x1, y1 }) = (get_image_size(image), bbox);
    let rounded = Corners { x0: x0.floor(), y0: y0.floor(), x1: x1.ceil(), y1: y1.ceil() }
        .clip_to_image(size);
    ensure!(
        rounded.has_area(),
        "the box {:?} is outside the image, which is {size}",
        bbox.to_xywh()
    );
    let [x, y, width, height] = rounded.to_xywh().map(|value| value as u32);
    Ok((imageops::crop_imm(image, x, y, width, height).to_image(), rounded))
}

/// Returns the image index and the box of the largest object of `class`. It prefers one that
/// overlaps no other box of its class, then one that is not truncated by the image's border.
fn select_object(dataset: &dyn Dataset, class: usize) -> Option<(usize, Corners)> {
    let mut candidates = Vec::new();
    for index in 0..dataset.len() {
        let record = dataset.record(index);
        let Record { objects, size, .. } = &*record;
        let (bounds, objects) =
            (get_bounds(*size), objects.iter().filter(|object| object.class == class));
        for bbox in objects.clone().filter_map(|object| object.get_training_box(*size)) {
            // The count includes the object itself.
            let is_isolated =
                objects.clone().filter(|other| other.to_corners().iou(&bbox) > 0.0).count() == 1;
            let is_inside =
                bbox.x0.min(bbox.y0).min(bounds.x1 - bbox.x1).min(bounds.y1 - bbox.y1) >= 1.0;
            candidates.push(((is_isolated, is_inside, bbox.area() as u64), index, bbox));
        }
    }
    candidates.into_iter().max_by_key(|&(rank, ..)| rank).map(|(_, index, bbox)| (index, bbox))
}

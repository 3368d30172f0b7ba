//! transformers' `preprocessor_config.json`.

use super::transformers_config::ConfigFile;
use crate::error::Result;
use detr_data::Resize;
use detr_nn::Normalisation;
use serde_json::{Value, json};
use std::path::Path;

pub const FILE_NAME: &str = "preprocessor_config.json";

/// Pillow's constant for the bilinear filter.
const BILINEAR: u8 = 2;

/// Reads the image size from the file at `path`, or returns transformers' default if there is none.
/// The flag says whether images are stretched to a square.
/// A field that asks for other preprocessing than DETR's is an error that names it.
pub fn read_resize(path: &Path) -> Result<(Resize, bool)> {
    if !path.exists() {
        return Ok((Resize::default(), false));
    }
    let file = ConfigFile::read(path)?;
    file.require_values([
        ("do_resize", json!(true)),
        ("resample", json!(BILINEAR)),
        ("do_rescale", json!(true)),
        ("rescale_factor", json!(1.0 / 255.0)),
        ("do_normalize", json!(true)),
        ("image_mean", json!(Normalisation::IMAGENET.mean)),
        ("image_std", json!(Normalisation::IMAGENET.std)),
        ("do_center_crop", json!(false)),
        ("pad_size", Value::Null),
    ])?;
    let default = Resize::default();
    let get_side = |key: &str| file.get(key).as_u64().map(|side| side as usize);
    let sides = match file.get("size") {
        Value::Null => Some((default.short_side, default.long_side)),
        Value::Number(_) if file.root.get("max_size").is_none() => {
            get_side("size").map(|side| (side, default.long_side))
        }
        // An explicit null leaves the long side unlimited.
        Value::Number(_) => get_side("size").zip(get_side("max_size").or(Some(Resize::MAX_SIDE))),
        _ => {
            let long_side = get_side("size.longest_edge").or(get_side("max_size"));
            let square = get_side("size.max_height").zip(get_side("size.max_width"));
            let square = square.or(get_side("size.height").zip(get_side("size.width")));
            get_side("size.shortest_edge").zip(long_side).or(square.filter(|(a, b)| a == b))
        }
    };
    let resize = sides.map(|(short, long)| Resize { short_side: short.min(long), long_side: long });
    let is_square = get_side("size.height").is_some()
        && get_side("size.shortest_edge").or(get_side("size.max_height")).is_none();
    resize.and_then(|resize| Some((resize.check().ok()?, is_square))).ok_or_else(|| {
        let supported = format!(
            "a number, `shortest_edge` with `longest_edge`, equal `max_height` and `max_width`, or equal `height` and `width`, from 1 to {}",
            Resize::MAX_SIDE
        );
        file.create_field_error("size", supported)
    })
}

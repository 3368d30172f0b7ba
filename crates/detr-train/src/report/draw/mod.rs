//! Visualisations as raster images: predictions, annotations and attention maps.

pub mod attention;
pub mod boxes;
pub mod prediction;
mod primitives;

use anyhow::{Context, Result};
use detr_data::RgbImage;
use image::ImageFormat;
use std::fs::File;
use std::io::{Cursor, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// Saves `image` with [`write_unique_file`] as `{stem}.png`, and returns the path.
pub fn save_unique_png(image: &RgbImage, directory: &Path, stem: &str) -> Result<PathBuf> {
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png)?;
    write_unique_file(png.get_ref(), directory, stem, "png")
}

/// Writes `contents` in `directory` as `{stem}.{extension}` or, if that exists, under the first of
/// the stems `{stem}-2`, `{stem}-3` and so on that does not. Returns the path.
pub fn write_unique_file(
    contents: &[u8],
    directory: &Path,
    stem: &str,
    extension: &str,
) -> Result<PathBuf> {
    let mut path = directory.join(format!("{stem}.{extension}"));
    let mut file = File::create_new(&path);
    for suffix in 2.. {
        if !file.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            break;
        }
        path = directory.join(format!("{stem}-{suffix}.{extension}"));
        file = File::create_new(&path);
    }
    file.and_then(|mut file| file.write_all(contents))
        .with_context(|| format!("could not write {}", path.display()))?;
    Ok(path)
}

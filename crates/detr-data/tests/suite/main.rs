//! The tests of `detr-data`, on inputs that they generate.

mod annotations;
mod augmentation;
mod boxes;
mod configs;
mod diagnostics;
mod fixture;
mod formats;
mod image_paths;
mod images;
mod masks;
mod other_formats;
mod results;
mod scoring;
mod transforms;
mod yolo;

//! COCO's panoptic PNGs, which are stored in the directory named after their JSON file.

use crate::dataset::Record;
use crate::error::{Error, Result};
use crate::files;
use crate::image_io::decode_image;
use detr_core::{Category, Id, Segment, SegmentMap, Size};
use image::{ColorType, ImageFormat, RgbImage};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// Checks that the ids of an image's `segments_info` are distinct and not 0.
pub fn check_segment_ids(json_path: &Path, record: &Record, segments: &[Segment]) -> Result<()> {
    let mut seen = HashSet::from([0]);
    let Some(Segment { id, .. }) = segments.iter().find(|segment| !seen.insert(segment.id)) else {
        return Ok(());
    };
    let reason = if *id == 0 { ", which is reserved for void" } else { " more than once" };
    Err(Error::file(json_path, format!("{} lists segment id {id}{reason}", describe_image(record))))
}

fn describe_image(record: &Record) -> String {
    format!("image {} ({})", record.id, record.name)
}

/// Reads the map of `record`, and checks that it has exactly the ids of `segments`, and void.
pub fn read_map(
    json_path: &Path,
    name: &str,
    record: &Record,
    segments: Vec<Segment>,
) -> Result<SegmentMap> {
    check_segment_ids(json_path, record, &segments)?;
    let path = json_path.with_extension("").join(name.replace('\\', "/"));
    let image = decode_image(&path)?;
    let size = Size::new(image.width() as usize, image.height() as usize);
    let ids: Vec<u32> = match image.color() {
        ColorType::L16 | ColorType::La16 => {
            image.into_luma16().iter().map(|&id| id.into()).collect()
        }
        // An id above 255 can only be an RGB value, which a PNG optimiser has stored as grey.
        ColorType::L8 | ColorType::La8 if segments.iter().all(|segment| segment.id <= 255) => {
            image.into_luma8().iter().map(|&id| id.into()).collect()
        }
        _ => {
            let to_id = |&[red, green, blue]: &[u8; 3]| u32::from_le_bytes([red, green, blue, 0]);
            image.into_rgb8().as_chunks().0.iter().map(to_id).collect()
        }
    };
    let mut unlisted_ids = BTreeSet::new();
    unlisted_ids.extend(ids.chunk_by(u32::eq).map(|run| run[0]).filter(|&id| id != 0));
    let create_error = |reason: &str, id: u32, verb: &str| {
        let (json_path, image) = (json_path.display(), describe_image(record));
        Error::file(
            &path,
            format!("{reason} of segment {id}, which {json_path} {verb} for {image}"),
        )
    };
    if let Some(missing) = segments.iter().find(|segment| !unlisted_ids.remove(&segment.id)) {
        return Err(create_error("has no pixel", missing.id, "lists"));
    } else if let Some(&id) = unlisted_ids.first() {
        return Err(create_error("has pixels", id, "does not list"));
    }
    Ok(SegmentMap { size, ids, segments })
}

/// An entry of COCO's `segments_info`.
#[derive(Clone, Debug, Serialize)]
pub struct SegmentJson {
    /// The value of its pixels in the map.
    pub id: u32,
    /// The id of its category.
    pub category_id: Id,
    /// The number of its pixels.
    pub area: usize,
    /// Its box as `[left, top, width, height]`, in pixels.
    pub bbox: [usize; 4],
    /// 1 for a crowd, and 0 otherwise.
    pub iscrowd: u8,
}

impl SegmentJson {
    /// Returns an entry for each of `map.segments`, with its area and box computed from the pixels.
    pub fn from_map(map: &SegmentMap, categories: &[Category]) -> Vec<Self> {
        let mut areas_and_boxes = BTreeMap::<u32, (usize, [usize; 4])>::new();
        for (y, row) in map.ids.chunks(map.size.width).enumerate() {
            let mut x = 0;
            for run in row.chunk_by(u32::eq) {
                let (area, [x0, y0, x1, _]) =
                    *areas_and_boxes.get(&run[0]).unwrap_or(&(0, [x, y, x, y]));
                areas_and_boxes.insert(
                    run[0],
                    (area + run.len(), [x0.min(x), y0, x1.max(x + run.len()), y + 1]),
                );
                x += run.len();
            }
        }
        let to_json = |&Segment { id, class, is_crowd: crowd }: &Segment| {
            let (area, [x0, y0, x1, y1]) = areas_and_boxes.get(&id).copied().unwrap_or_default();
            Self {
                id,
                category_id: categories[class].id.clone(),
                area,
                bbox: [x0, y0, x1 - x0, y1 - y0],
                iscrowd: crowd.into(),
            }
        };
        map.segments.iter().map(to_json).collect()
    }
}

/// Writes predicted maps in panopticapi's format, one at a time and from any thread.
pub struct PanopticWriter {
    json_path: PathBuf,
    annotations: Mutex<BTreeMap<usize, serde_json::Value>>,
}

impl PanopticWriter {
    /// Creates the PNG directory, which is `json_path` without its extension.
    pub fn new(json_path: &Path) -> Result<Self> {
        let directory = json_path.with_extension("");
        std::fs::create_dir_all(&directory).map_err(|error| Error::file(&directory, error))?;
        Ok(Self { json_path: json_path.into(), annotations: Mutex::default() })
    }

    /// Writes `map` as the PNG of image `index`, whose annotations are `record`.
    pub fn write_map(
        &self,
        index: usize,
        record: &Record,
        map: &SegmentMap,
        categories: &[Category],
    ) -> Result<()> {
        // The index is used because `record.name` may not be unique, or may escape the directory.
        let name = format!("{index:012}.png");
        let to_rgb = |id: &u32| [0, 1, 2].map(|byte| id.to_le_bytes()[byte]);
        let image = RgbImage::from_raw(
            map.size.width as u32,
            map.size.height as u32,
            map.ids.iter().flat_map(to_rgb).collect(),
        );
        let image = image.ok_or_else(|| {
            Error::Invalid(format!(
                "a segment map of {} pixels has {} `ids`",
                map.size,
                map.ids.len()
            ))
        })?;
        files::replace_atomically(&self.json_path.with_extension("").join(&name), |path| {
            image.save_with_format(path, ImageFormat::Png)
        })?;
        let annotation = serde_json::json!({ "image_id": record.id, "file_name": name, "segments_info": SegmentJson::from_map(map, categories) });
        self.annotations.lock().map_err(Error::invalid)?.insert(index, annotation);
        Ok(())
    }

    /// Writes the JSON file.
    pub fn finish(self) -> Result<()> {
        let annotations: Vec<_> =
            self.annotations.into_inner().map_err(Error::invalid)?.into_values().collect();
        files::write(&self.json_path, serde_json::json!({ "annotations": annotations }).to_string())
    }
}

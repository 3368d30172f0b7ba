//! Pascal VOC: an XML file for each image, and optional split lists in `ImageSets/Main`.

use super::file_tree::{self, FileTree, SplitIndices};
use super::sidecar::{self, Shape, Sidecar};
use crate::dataset::Segmentation;
use crate::error::{Error, Result};
use crate::files::{read_text, split_lines};
use crate::geometry;
use crate::names::normalize_name;
use crate::number::{Flag, parse_number};
use crate::raw::{AnnotationKind, RawDataset};
use crate::splits::normalize_split_name;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

/// Numbers are read as text, because tools pad them and leave them empty.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation {
    filename: String,
    size: ImageSize,
    object: Vec<Object>,
    /// Only CVAT's native XML has these.
    image: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ImageSize {
    width: String,
    height: String,
}

#[derive(Deserialize)]
struct Object {
    name: String,
    #[serde(default)]
    difficult: String,
    bndbox: Option<BoundingBox>,
    /// roLabelImg writes this instead of `bndbox`.
    robndbox: Option<RotatedBox>,
    #[serde(default)]
    attributes: Attributes,
}

/// CVAT stores a rectangle unrotated, with its `rotation` in degrees among these.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    attribute: Vec<Attribute>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attribute {
    name: String,
    value: String,
}

#[derive(Deserialize)]
struct RotatedBox {
    cx: String,
    cy: String,
    w: String,
    h: String,
    /// In radians.
    angle: String,
}

#[derive(Deserialize)]
struct BoundingBox {
    xmin: String,
    ymin: String,
    xmax: String,
    ymax: String,
}

/// Reads the XML files under `labels`, or returns `None` if none is an annotation.
pub fn read_dataset(labels: &FileTree, images: &FileTree) -> Result<Option<RawDataset>> {
    let (files, sidecars) = sidecar::parse_files(labels, "xml", parse_file)?;
    if files.is_empty() {
        return Ok(None);
    }
    let mut raw_dataset = RawDataset::default();
    let splits = read_split_lists(labels, &files, &mut raw_dataset)?;
    Ok(Some(sidecar::build_splits(labels, images, &files, sidecars, splits, raw_dataset)))
}

/// Parses an XML file, or returns `None` if it is not a Pascal VOC annotation.
fn parse_file(path: &Path) -> Result<Option<Sidecar>> {
    let text = read_text(path)?;
    let annotation: Annotation = quick_xml::de::from_str(&text)
        .map_err(|error| Error::file(path, format!("is not a Pascal VOC file: {error}")))?;
    let Annotation { filename, size, object, image } = &annotation;
    let is_voc = !(filename.is_empty() && size.width.is_empty() && object.is_empty());
    if !is_voc && !image.is_empty() {
        return Err(Error::file(
            path,
            "is in CVAT's native XML format; export as COCO, Pascal VOC or YOLO",
        ));
    } else if ["<Object>", "<OBJECT>", "<Difficult>"].iter().any(|tag| text.contains(tag)) {
        return Err(Error::file(path, "has upper-case tags, but Pascal VOC's tags are lower-case"));
    }
    let shapes = object.iter().map(Object::to_shape).collect::<Result<_, _>>();
    let shapes = shapes.map_err(|reason| Error::file(path, reason))?;
    let [width, height] = [&size.width, &size.height].map(|side| parse_number(side));
    Ok(is_voc.then(|| Sidecar { image_name: filename.trim().into(), width, height, shapes }))
}

impl Object {
    fn to_shape(&self) -> Result<Shape, String> {
        let name = self.name.trim();
        if name.is_empty() {
            return Err("an object has an empty `name`".into());
        }
        let kind = match Flag::parse(&self.difficult) {
            Some(Flag(true)) => AnnotationKind::Difficult,
            _ => AnnotationKind::Object,
        };
        let bbox = self.get_box().map_err(|reason| format!("the box of a `{name}` {reason}"))?;
        Ok(Shape { name: normalize_name(name), bbox, kind, segmentation: Segmentation::None })
    }

    fn get_box(&self) -> Result<[f64; 4], String> {
        let parse = |field: &str, text: &str| {
            parse_number(text).ok_or_else(|| format!("has `{text}` for a coordinate, in `{field}`"))
        };
        match (&self.bndbox, &self.robndbox) {
            (Some(BoundingBox { xmin, ymin, xmax, ymax }), _) => {
                let corners = [
                    parse("xmin", xmin)?,
                    parse("ymin", ymin)?,
                    parse("xmax", xmax)?,
                    parse("ymax", ymax)?,
                ];
                let mut attributes = self.attributes.attribute.iter();
                let rotation = attributes.find(|attribute| attribute.name.trim() == "rotation");
                let degrees = rotation.and_then(|rotation| parse_number(&rotation.value));
                let bbox = geometry::convert_corners(corners);
                Ok(geometry::enclose_rotated_box(bbox, degrees.unwrap_or(0.0)))
            }
            (None, Some(RotatedBox { cx, cy, w, h, angle })) => {
                let centered = [parse("cx", cx)?, parse("cy", cy)?, parse("w", w)?, parse("h", h)?];
                let degrees = parse("angle", angle)?.to_degrees();
                Ok(geometry::enclose_rotated_box(geometry::convert_centered(centered), degrees))
            }
            (None, None) => Err("is missing: the object has no `bndbox`".into()),
        }
    }
}

/// Returns the splits in `ImageSets/Main`, or else those that the directories are named after.
fn read_split_lists(
    labels: &FileTree,
    files: &[&Path],
    raw_dataset: &mut RawDataset,
) -> Result<SplitIndices> {
    let by_key: HashMap<_, _> =
        files.iter().map(|file| file_tree::get_pairing_key(file)).zip(0..).collect();
    let (mut splits, mut missing) = (BTreeMap::<_, BTreeSet<usize>>::new(), BTreeSet::new());
    for list in labels.filter_by_extension(&["txt"]) {
        let (stem, components) = (
            file_tree::get_stem(list).to_lowercase(),
            file_tree::split_lowercase(list).collect::<Vec<_>>(),
        );
        let name = normalize_split_name(&stem).or((stem == "trainval").then_some("trainval"));
        let (Some(name), [prefix @ .., sets, main, _]) = (name, &components[..]) else { continue };
        if [sets, main] != ["imagesets", "main"] {
            continue;
        }
        let text = read_text(&labels.root.join(list))?;
        for (_, line) in split_lines(&text) {
            let listed_path = prefix.iter().collect::<PathBuf>().join(file_tree::parse_path(line));
            // A line may or may not end in the image's extension.
            let keys = [
                file_tree::get_pairing_key(&listed_path.with_added_extension("xml")),
                file_tree::get_pairing_key(&listed_path),
            ];
            match keys.iter().find_map(|key| by_key.get(key)) {
                Some(&index) => drop(splits.entry(name).or_default().insert(index)),
                None => drop(missing.insert(line.to_owned())),
            }
        }
    }
    raw_dataset.add_warning("entries of ImageSets/Main without an XML file are skipped", missing);
    if splits.is_empty() {
        return Ok(file_tree::group_by_split(files));
    }
    let listed: HashSet<_> = splits.values().flatten().copied().collect();
    let unlisted = (0..files.len()).filter(|index| !listed.contains(index));
    raw_dataset.add_warning(
        "XML files that no split lists are skipped",
        unlisted.map(|index| files[index].display()),
    );
    if let Some(trainval) = splits.remove("trainval") {
        splits.entry("train").or_insert(trainval);
    }
    Ok(splits
        .into_iter()
        .map(|(name, indices)| (name.into(), indices.into_iter().collect()))
        .collect())
}

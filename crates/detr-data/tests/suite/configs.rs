//! What a data set's config reports without reading the data.

use detr_core::{Part, Size};
use detr_data::DIRECTORY_KIND;
use std::path::Path;

#[test]
fn config_reports_its_paths_and_image_size() {
    let registry = detr_data::create_dataset_registry();
    let mut part = Part::new(DIRECTORY_KIND).with("path", "data").with("images", "photos");
    registry.fill_defaults(&mut part).unwrap();
    let directory = registry.parse_config(&part).unwrap();
    assert_eq!(directory.get_root_path(), Some(Path::new("data")));
    assert!(part.settings.keys().eq(directory.list_path_keys()));
    assert_eq!(directory.get_typical_image_size(), Size::new(640, 480));

    let scenes = registry.parse_config(&Part::new("scenes").with("size", 96)).unwrap();
    assert!(scenes.get_root_path().is_none() && scenes.list_path_keys().is_empty());
    assert_eq!(scenes.get_typical_image_size(), Size::new(96, 96));
}

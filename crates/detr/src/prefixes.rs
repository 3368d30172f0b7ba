//! The first component of each parameter's name, which says what part it belongs to.

pub const BACKBONE: &str = "backbone";
/// The neck has the name of the paper's neck, which weight files store.
pub const NECK: &str = "projection";
pub const POSITION: &str = "position";
pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const MASK_HEAD: &str = "masks";

/// The prefixes under which a valid model may have no parameters.
pub const OPTIONAL_PREFIXES: [&str; 4] = [BACKBONE, POSITION, ENCODER, MASK_HEAD];

/// Returns the prefix of the part that owns the parameter `name`, such as `encoder`.
pub fn get_part_prefix(name: &str) -> &str {
    split_prefix(name).0
}

/// Whether the parameter `name` belongs to the backbone.
pub fn is_backbone_parameter(name: &str) -> bool {
    get_part_prefix(name) == BACKBONE
}

/// Whether the parameter `name` belongs to the mask head.
pub fn is_mask_head_parameter(name: &str) -> bool {
    get_part_prefix(name) == MASK_HEAD
}

/// Splits a dotted `name` into its first component and the rest.
pub fn split_prefix(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or((name, ""))
}

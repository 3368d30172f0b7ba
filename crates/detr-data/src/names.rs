//! Normalising and matching class names.

use detr_core::Category;
use unicode_normalization::UnicodeNormalization;

/// Returns `text` in Unicode NFC. macOS stores `é` decomposed, as two characters.
pub fn compose_unicode(text: &str) -> String {
    if text.is_ascii() { text.into() } else { text.nfc().collect() }
}

/// Returns a class name in the form in which names are stored and compared.
pub fn normalize_name(name: &str) -> String {
    compose_unicode(name.trim())
}

/// Returns the index in `known` of each of `requested`, matched by name and case-insensitively.
///
/// Ids break ties between equal names, and match the placeholder names `label_ID` in `known`.
pub fn match_classes(requested: &[Category], known: &[Category]) -> Vec<Option<usize>> {
    let get_key = |category: &Category| normalize_name(&category.name).to_lowercase();
    let names: Vec<_> = known.iter().map(get_key).collect();
    let find_index = |category: &Category| {
        let (name, placeholder) = (get_key(category), format!("label_{}", category.id));
        let candidates =
            (0..known.len()).filter(|&index| names[index] == name || names[index] == placeholder);
        candidates.min_by_key(|&index| {
            (
                known[index].name != category.name,
                known[index].id.to_canonical() != category.id.to_canonical(),
            )
        })
    };
    requested.iter().map(find_index).collect()
}

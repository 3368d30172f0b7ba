//! Matching the `image_id` values of a result file to those of a data set.

use crate::image_io::has_image_extension;
use detr_core::Id;
use std::collections::HashMap;

/// Finds an image by its id, with or without leading zeros: tools write `000002.png` as image 2.
pub struct IdIndex {
    /// The index of each id, or `None` if the id is repeated.
    exact: HashMap<Id, Option<usize>>,
    /// The same for the values of ids with leading zeros.
    unpadded: HashMap<Id, Option<usize>>,
}

impl IdIndex {
    pub fn new(ids: impl Iterator<Item = Id>) -> Self {
        let (mut exact, mut unpadded) = (HashMap::new(), HashMap::new());
        for (index, id) in ids.map(|id| id.to_canonical()).enumerate() {
            let insert = |table: &mut HashMap<_, _>, id| {
                table.entry(id).and_modify(|index| *index = None).or_insert(Some(index));
            };
            if let Some(number) = remove_padding(&id) {
                insert(&mut unpadded, number);
            }
            insert(&mut exact, id);
        }
        Self { exact, unpadded }
    }

    /// Returns the index of `id`, unless it is unknown or ambiguous.
    pub fn find_index(&self, id: &Id) -> Option<usize> {
        let id = id.to_canonical();
        let index = self.exact.get(&id).or_else(|| self.unpadded.get(&id));
        *index.or_else(|| self.exact.get(&remove_padding(&id)?))?
    }
}

/// Returns the number in a text id such as `000002`.
fn remove_padding(id: &Id) -> Option<Id> {
    let Id::Text(text) = id else { return None };
    text.parse().ok().map(Id::Number)
}

/// Returns the last component of `name`, without an image extension.
pub fn get_file_stem(name: &str) -> Id {
    let name = name.rsplit(['/', '\\']).next().unwrap_or(name);
    let split = name.rsplit_once('.').filter(|_| has_image_extension(name.as_ref()));
    Id::Text(split.map_or(name, |(stem, _)| stem).into())
}

//! The packed weights of frozen layers, cached between forward passes.

use crate::cpu::gemm::{DataType, Dense, Matrix};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

/// How often the weight at each address has been changed in place. A frozen model may share its
/// memory with one in training, and must not reuse what it packed before an optimiser step.
static VERSIONS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Makes every [`WeightCache`] of `weight` pack it again. Call it for each change in place.
pub fn invalidate_cached_weight(weight: &[f32]) {
    if let Ok(mut versions) = VERSIONS.lock() {
        *versions.entry(weight.as_ptr().addr()).or_default() += 1;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightLayout {
    Panels(DataType),
    Winograd,
}

/// One frozen layer's packed weight, which clones share. It is stored from its second use on, so
/// that a single prediction needs no memory for it.
#[derive(Clone, Default)]
pub struct WeightCache(Arc<Mutex<Entry>>);

#[derive(Default)]
struct Entry {
    /// The weight's version and shape, and the layout.
    key: Option<(usize, [usize; 2], WeightLayout)>,
    packed: Option<Arc<Vec<f32>>>,
}

impl WeightCache {
    /// Returns the cached result of `pack`, or `None` on the first use of `weight` in `layout`.
    pub(super) fn get_or_pack(
        &self,
        weight: Dense,
        layout: WeightLayout,
        pack: impl FnOnce() -> Vec<f32>,
    ) -> Option<Arc<Vec<f32>>> {
        let version = VERSIONS.lock().ok()?.get(&weight.values.as_ptr().addr()).copied();
        let key = Some((version.unwrap_or(0), weight.get_shape(), layout));
        let mut entry = self.0.lock().ok()?;
        if entry.key != key {
            *entry = Entry { key, packed: None };
            return None;
        } else if entry.packed.is_some() {
            return entry.packed.clone();
        }
        // While `pack` waits for the pool, this thread may steal another image's task and re-enter.
        drop(entry);
        let packed = Some(Arc::new(pack()));
        *self.0.lock().ok()? = Entry { key, packed: packed.clone() };
        packed
    }
}

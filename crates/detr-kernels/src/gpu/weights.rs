//! Compute copies of weights: in the op's dtype, with a frozen norm's scale folded in, and with
//! rows padded for the tensor cores.

use super::Gpu;
use super::conversion::Conversion;
use super::launch::BLOCK_SIZE;
use crate::runtime::lock;
use candle_core::{DType, Result, Tensor};
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

/// The vectors of one weight that one block converts.
const CHUNK_LENGTH: usize = 1 << 12;
/// A layer's input shape recurs once it has had it this often in a row. Gradient checkpointing
/// uses each shape twice.
pub const MIN_REPEAT_COUNT: usize = 3;

/// The copies that layers hold, for [`Gpu::refresh_weight_copies`].
pub(super) type Registry = Mutex<Vec<Weak<WeightCopy>>>;

pub(super) struct WeightCopy {
    conversion: Conversion,
    /// Whether [`Gpu::refresh_weight_copies`] has been told of a change to the weight. Until then a
    /// trainable weight is converted on every use, since another optimiser may be changing it.
    is_maintained: AtomicBool,
}

/// What a layer keeps between calls on a GPU.
#[derive(Default)]
pub struct LayerCache {
    pub(super) weight: CopyCache,
    pub(super) bias: CopyCache,
    /// The last input shape, and how often in a row it has come.
    input_shape: Mutex<([usize; 4], usize)>,
}

pub(super) type CopyCache = Mutex<Option<Arc<WeightCopy>>>;

impl LayerCache {
    /// Records an input shape, and returns whether it recurs.
    pub(super) fn record_input_shape(&self, shape: [usize; 4]) -> bool {
        let (last_shape, repeat_count) = &mut *lock(&self.input_shape);
        *repeat_count = if *last_shape == shape { repeat_count.saturating_add(1) } else { 1 };
        *last_shape = shape;
        *repeat_count >= MIN_REPEAT_COUNT
    }
}

impl Gpu {
    /// Returns `weight * row_scales` as `[row_count, row_length]` values of `dtype`, with rows
    /// zero-padded.
    pub(super) fn get_weight_copy(
        &self,
        (weight, row_scales): (&Tensor, Option<&Tensor>),
        ([row_count, row_length], dtype): ([usize; 2], DType),
        cache: Option<&CopyCache>,
    ) -> Result<Tensor> {
        if row_scales.is_none()
            && dtype == DType::F32
            && weight.elem_count() == row_count * row_length
        {
            return Ok(weight.detach());
        }
        let mut cache = cache.map(lock);
        if let Some(copy) = cache.as_deref().and_then(Option::as_ref)
            && copy.conversion.output.dtype() == dtype
            && copy.conversion.output.dims() == [row_count, row_length]
            && (!weight.track_op() || copy.is_maintained.load(Relaxed))
        {
            return Ok(copy.conversion.output.clone());
        }
        let output = self.allocate((row_count, row_length), dtype)?;
        let conversion = Conversion::new(&output, weight, row_count).with_row_scales(row_scales);
        conversion.run(self)?;
        if let Some(cache) = &mut cache {
            let copy =
                cache.insert(Arc::new(WeightCopy { conversion, is_maintained: false.into() }));
            let mut registry = lock(&self.context.weight_copies);
            if registry.len() == registry.capacity() {
                registry.retain(|copy| copy.strong_count() > 0);
            }
            registry.push(Arc::downgrade(copy));
        }
        Ok(output)
    }

    /// Updates all copies of `changed_weights` in one launch. A frozen model that shares its memory
    /// with one in training has copies of its own, which follow too.
    pub fn refresh_weight_copies(&self, changed_weights: &[&Tensor]) -> Result<()> {
        let addresses = changed_weights.iter().map(|weight| self.driver.get_address(weight));
        let addresses = addresses.collect::<Result<HashSet<_>>>()?;
        let copies: Vec<_> =
            lock(&self.context.weight_copies).iter().filter_map(Weak::upgrade).collect();
        let (mut words, mut chunk_count) = (Vec::new(), 0usize);
        for WeightCopy { conversion, is_maintained } in copies.iter().map(Arc::as_ref) {
            if !addresses.contains(&self.driver.get_address(&conversion.input)?) {
                continue;
            }
            is_maintained.store(true, Relaxed);
            let (width, length) = (conversion.width.0, conversion.count_vectors());
            for start in (0..length).step_by(CHUNK_LENGTH) {
                let range = [width, start, length.min(start + CHUNK_LENGTH)];
                self.encode_parameters(&[conversion, &range], &mut words)?;
                chunk_count += 1;
            }
        }
        if chunk_count == 0 {
            return Ok(());
        }
        let table = self.upload_words(&words)?;
        self.launch("convert_table", chunk_count * BLOCK_SIZE, &[&table, &chunk_count])
    }
}

//! A backbone that looks its feature maps up before it computes them.

use super::fingerprint::digest_tensor;
use super::store::Store;
use candle_core::{Context, Device, Result, Tensor};
use detr::detr_backbone::Backbone;
use detr_core::{Seed, Size};
use detr_nn::{FeatureMap, Level, Normalisation, Padding, Pass, runtime};
use std::collections::HashMap;
use std::sync::Arc;

/// The tensors of one image, on the CPU. For each stored level `N`, `values.N` is
/// `[1, height, width, channels]`, and `valid.N` is the width and the height without padding.
type Entry = HashMap<String, Tensor>;

pub struct CachedBackbone {
    pub backbone: Box<dyn Backbone>,
    pub store: Arc<Store>,
    pub fingerprint: Seed,
    /// The number of leading levels that entries omit. On a hit they are NaN.
    pub skipped_level_count: usize,
}

impl Backbone for CachedBackbone {
    fn levels(&self) -> Vec<Level> {
        self.backbone.levels()
    }

    fn get_input_normalisation(&self) -> Normalisation {
        self.backbone.get_input_normalisation()
    }

    fn forward(&self, images: &FeatureMap, pass: &mut Pass) -> Result<Vec<FeatureMap>> {
        let keys = self.compute_keys(images)?;
        let entries: Vec<_> = keys.iter().map(|&key| self.store.read_entry(key)).collect();
        if entries.iter().all(Option::is_some) {
            let entries = entries.iter().flatten().map(|bytes| decode_entry(bytes));
            return self.collate_entries(&entries.collect::<Result<Vec<_>>>()?, images);
        }
        // The whole batch is computed, because a smaller one could round differently.
        let maps = self.backbone.forward(images, pass)?;
        for (image_index, &key) in keys.iter().enumerate() {
            if entries[image_index].is_none() {
                self.store.write_entry(key, self.encode_entry(&maps, image_index)?);
            }
        }
        Ok(maps)
    }
}

impl CachedBackbone {
    /// Returns the key of each image. It covers the padded pixels, since padding changes the features
    /// at the border, and the precision and the batch size, by which kernels choose their rounding.
    fn compute_keys(&self, images: &FeatureMap) -> Result<Vec<u64>> {
        let (values, valid) = (images.values.to_device(&Device::Cpu)?, &images.padding.valid);
        let compute_key = |(image_index, size): (usize, &Size)| {
            let context = format!("{:?} {} {size}", runtime::get_precision(), valid.len());
            Ok(digest_tensor(self.fingerprint.named(&context), &values.get(image_index)?)?.0)
        };
        valid.iter().enumerate().map(compute_key).collect()
    }

    /// Serialises the [`Entry`] of the image at `image_index` of `maps`, as safetensors.
    fn encode_entry(&self, maps: &[FeatureMap], image_index: usize) -> Result<Vec<u8>> {
        let mut entry = Entry::new();
        for (level_index, map) in maps.iter().enumerate().skip(self.skipped_level_count) {
            let Size { width, height } = map.padding.valid[image_index];
            let valid = Tensor::new(&[width as u32, height as u32], &Device::Cpu)?;
            let values = map.values.narrow(0, image_index, 1)?.to_device(&Device::Cpu)?;
            entry.insert(format!("valid.{level_index}"), valid);
            entry.insert(format!("values.{level_index}"), values);
        }
        Ok(safetensors::serialize(entry, None)?)
    }

    /// Returns every level of `images` from their `entries`, on the device of `images`.
    fn collate_entries(&self, entries: &[Entry], images: &FeatureMap) -> Result<Vec<FeatureMap>> {
        let device = images.values.device();
        let collate_level = |(level_index, level): (usize, Level)| {
            if level_index < self.skipped_level_count {
                let shape = (entries.len(), 1, 1, level.channels);
                return images.derive(Tensor::full(f32::NAN, shape, device)?);
            }
            let list_tensors = |prefix: &str| {
                let name = format!("{prefix}.{level_index}");
                let tensors = entries.iter().map(|entry| entry.get(&name));
                tensors.collect::<Option<Vec<_>>>().context(format!("a cache entry lacks `{name}`"))
            };
            let values = Tensor::cat(&list_tensors("values")?, 0)?.to_device(device)?;
            let sides = Tensor::stack(&list_tensors("valid")?, 0)?.to_vec2::<u32>()?;
            let valid = sides.iter().map(|sides| Size::new(sides[0] as usize, sides[1] as usize));
            let full = Size::new(values.dim(2)?, values.dim(1)?);
            Ok(FeatureMap { values, padding: Padding { full, valid: valid.collect() } })
        };
        self.levels().into_iter().enumerate().map(collate_level).collect()
    }
}

fn decode_entry(bytes: &[u8]) -> Result<Entry> {
    candle_core::safetensors::load_buffer(bytes, &Device::Cpu)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::console::Console;
    use std::sync::atomic::{AtomicUsize, Ordering};

    /// Returns the images and twice the images as its levels, and counts its calls.
    struct CountingBackbone(Arc<AtomicUsize>);

    impl Backbone for CountingBackbone {
        fn levels(&self) -> Vec<Level> {
            vec![Level { channels: 3, stride: 1 }; 2]
        }

        fn forward(&self, images: &FeatureMap, _: &mut Pass) -> Result<Vec<FeatureMap>> {
            self.0.fetch_add(1, Ordering::Relaxed);
            Ok(vec![images.clone(), images.derive((&images.values * 2.0)?)?])
        }
    }

    #[test]
    fn backbone_runs_only_for_new_pixels_padding_batch_size_or_precision() -> Result<()> {
        let (call_count, directory) = (Arc::new(AtomicUsize::new(0)), tempfile::tempdir()?);
        let store = Store::new(true, Console::Silent);
        store
            .directory
            .get_or_init(|| super::super::CacheDirectory::new(directory.path(), 1 << 20));
        let cached = CachedBackbone {
            backbone: Box::new(CountingBackbone(call_count.clone())),
            store: store.into(),
            fingerprint: Seed(0),
            skipped_level_count: 1,
        };
        let is_hit = |images: &[(&[u8], Size)]| {
            let images = FeatureMap::from_pictures(images, &Device::Cpu)?;
            let maps = cached.forward(&images, &mut Pass::inference())?;
            let to_values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
            assert_eq!(to_values(&maps[1].values)?, to_values(&(&images.values * 2.0)?)?);
            assert_eq!(maps[1].padding, images.padding);
            Result::Ok(call_count.swap(0, Ordering::Relaxed) == 0)
        };
        let small = (&[1, 2, 3][..], Size::new(1, 1));
        let wide = (&[4, 5, 6, 7, 8, 9][..], Size::new(2, 1));
        assert!(!is_hit(&[small, wide])?);
        assert!(is_hit(&[wide, small])?);
        assert!(is_hit(&[wide, wide])?);
        assert!(!is_hit(&[small, small])?);
        assert!(!is_hit(&[wide])?);
        assert!(!is_hit(&[(&[4, 5, 6, 7, 8, 10], wide.1)])?);
        assert!(!runtime::with_precision(runtime::Precision::Bf16, || is_hit(&[wide]))?);
        assert!(is_hit(&[wide])?);
        Ok(())
    }
}

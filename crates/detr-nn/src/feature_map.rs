use crate::ops;
use crate::runtime::upload;
use candle_core::{Device, Result, Tensor, bail};
use detr_core::Size;
use detr_kernels::descriptors::Padding;

/// The channel count and the stride of one feature map of a backbone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// The number of channels.
    pub channels: usize,
    /// The number of input pixels between neighbouring locations.
    pub stride: usize,
}

/// The input normalisation `(x - mean) / std` of each RGB channel, for `x` in `0..=1`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalisation {
    /// The mean of each channel.
    pub mean: [f32; 3],
    /// The standard deviation of each channel.
    pub std: [f32; 3],
}

impl Normalisation {
    /// ImageNet's statistics, which [`FeatureMap::from_pictures`] applies.
    pub const IMAGENET: Self = Self { mean: ops::IMAGE_MEANS, std: ops::IMAGE_DEVIATIONS };
}

/// A batch of images or feature maps, with its padding mask.
#[derive(Clone, Debug)]
#[doc(alias = "NestedTensor")]
pub struct FeatureMap {
    /// `[batch, height, width, channels]`.
    pub values: Tensor,
    /// The padding mask.
    pub padding: Padding,
}

impl FeatureMap {
    /// Batches row-major RGB images: applies [`Normalisation::IMAGENET`], and pads with zeros to a
    /// common size. The values are `[batch, height, width, 3]`.
    #[doc(alias = "from_images")]
    pub fn from_pictures(images: &[(&[u8], Size)], device: &Device) -> Result<Self> {
        let values = ops::normalise_images(images, device)?;
        let (_, height, width, _) = values.dims4()?;
        let valid = images.iter().map(|&(_, size)| size).collect();
        Ok(Self { values, padding: Padding { full: Size { width, height }, valid } })
    }

    /// Converts the output of [`FeatureMap::from_pictures`] to the normalisation `target`. Padding
    /// stays zero.
    pub fn renormalise(&self, target: Normalisation) -> Result<Self> {
        let source = Normalisation::IMAGENET;
        if target == source {
            return Ok(self.clone());
        }
        if !target.std.iter().all(|std| std.is_finite() && *std > 0.0)
            || !target.mean.iter().all(|mean| mean.is_finite())
        {
            bail!("`mean` must be finite and `std` positive, got {target:?}");
        }
        let (device, Padding { full, valid }) = (self.values.device(), &self.padding);
        let scale = [0, 1, 2].map(|index| source.std[index] / target.std[index]);
        let shift =
            [0, 1, 2].map(|index| (source.mean[index] - target.mean[index]) / target.std[index]);
        // The shift is masked by rows and by columns, so that no full-size mask is uploaded.
        let (mut row_mask, mut column_shifts) = (Vec::new(), Vec::new());
        for size in valid {
            row_mask.extend((0..full.height).map(|y| f32::from(y < size.height)));
            column_shifts.extend(
                (0..full.width).flat_map(|x| if x < size.width { shift } else { [0.0; 3] }),
            );
        }
        let shifts = upload(row_mask, (valid.len(), full.height, 1, 1), device)?
            .broadcast_mul(&upload(column_shifts, (valid.len(), 1, full.width, 3), device)?)?;
        let scale = upload(scale.to_vec(), 3, device)?;
        self.derive((ops::to_full_precision(&self.values)?.broadcast_mul(&scale)? + shifts)?)
    }

    /// Casts bf16 values to f32. See [`ops::to_full_precision`].
    pub fn to_full_precision(&self) -> Result<Self> {
        Ok(Self { values: ops::to_full_precision(&self.values)?, padding: self.padding.clone() })
    }

    /// Pairs `values`, `[batch, height, width, channels]`, with this map's padding mask, resized
    /// to their resolution.
    #[doc(alias = "with_values")]
    pub fn derive(&self, values: Tensor) -> Result<Self> {
        let (_, height, width, _) = values.dims4()?;
        Ok(Self { values, padding: self.padding.resized(Size { width, height }) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renormalise_applies_target_statistics_and_keeps_padding_zero() -> Result<()> {
        let images =
            [(&[255, 0, 51, 0, 255, 102][..], Size::new(2, 1)), (&[51; 6], Size::new(1, 2))];
        let batch = FeatureMap::from_pictures(&images, &Device::Cpu)?;
        let target = Normalisation { mean: [0.5; 3], std: [0.5, 0.25, 0.1] };
        let actual = batch.renormalise(target)?.values.flatten_all()?.to_vec1::<f32>()?;
        let (grey, zero) = ([-0.6, -1.2, -3.0], [0.0; 3]);
        let expected = [[1.0, -2.0, -3.0], [-1.0, 2.0, -1.0], zero, zero, grey, zero, grey, zero];
        assert_eq!(actual.len(), 24);
        for (actual, expected) in actual.iter().zip(expected.as_flattened()) {
            assert!((actual - expected).abs() <= 1e-5 * expected.abs(), "{actual} != {expected}");
        }
        assert!(batch.renormalise(Normalisation { std: [0.0; 3], ..target }).is_err());
        Ok(())
    }
}

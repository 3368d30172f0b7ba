//! The workload of deformable attention alone.

use super::Workload;
use anyhow::Result;
use candle_core::{Device, Var};
use detr::detr_transformer::iter_token_centres;
use detr_core::{Seed, Size};
use detr_nn::check::sample_normal;
use detr_nn::ops::{self, SamplingPoints};
use detr_nn::{Padding, runtime};

const STRIDES: [usize; 4] = [8, 16, 32, 64];
const HEAD_COUNT: usize = 8;
const POINT_COUNT: usize = 4;
const WIDTH: usize = 256;
/// The standard deviation of the sampling offsets, in tokens.
const OFFSET_DEVIATION: f64 = 2.0;

/// Each token of images of the first of `sizes` attends to all levels, as in Deformable DETR's encoder.
pub fn prepare_deformable_attention(sizes: &[Size], device: &Device) -> Result<Workload> {
    let (batch_size, Size { width, height }) = (sizes.len(), sizes[0]);
    let levels = STRIDES.map(|stride| Size::new(width.div_ceil(stride), height.div_ceil(stride)));
    let levels = levels.map(|full| Padding { full, valid: vec![full; batch_size] });
    let centres: Vec<_> = iter_token_centres(&levels, 0).flat_map(|(_, centre)| centre).collect();
    let (token_count, sample_count) = (centres.len() / 2, HEAD_COUNT * STRIDES.len() * POINT_COUNT);
    let references = runtime::upload(centres, (1, token_count, 2), device)?;
    let create_input = |channel_count: usize, deviation: f64| {
        let values = sample_normal(&[batch_size, token_count, channel_count], Seed(0))?;
        Var::from_tensor(&(values * deviation)?.to_device(device)?).map(Var::into_inner)
    };
    let (values, logits) = (create_input(WIDTH, 1.0)?, create_input(sample_count, 1.0)?);
    let offsets = create_input(2 * sample_count, OFFSET_DEVIATION)?;
    Ok(Box::new(move || {
        runtime::run_on_thread_pool(|| {
            let (levels, references, offsets, logits) = (&levels, &references, &offsets, &logits);
            let points =
                SamplingPoints { levels, head_count: HEAD_COUNT, references, offsets, logits };
            // The output's gradient is all ones.
            detr_nn::backward(&ops::deformable_attention(&values, points)?)?;
            Ok(values.device().synchronize()?)
        })
    }))
}

//! Converts mask logits to instance masks and panoptic segments at the original image size.

use candle_core::{DType, Device, Result, Tensor, bail};
use detr_core::{Category, Rle, Segment, SegmentMap, Size};
use detr_nn::ops;
use rayon::prelude::*;

/// The paper's confidence threshold for including a query in the panoptic segmentation. It is the
/// default for weights that store no threshold.
pub const PANOPTIC_THRESHOLD: f32 = 0.85;
/// Segments of at most this many pixels are removed, and their pixels reassigned.
const MAX_REMOVED_AREA: usize = 4;

/// The image sizes that map mask logits back to the original image.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// The size of the model's input, which the logits span.
    pub padded: Size,
    /// The size of the resized image without padding, in the top-left corner of the input.
    pub valid: Size,
    /// The image's size before resizing, which is the size of the output.
    pub original: Size,
}

impl Frame {
    /// Returns the sizes for an image that was resized from `original` to `input`, without padding.
    pub fn unpadded(input: Size, original: Size) -> Self {
        Self { padded: input, valid: input, original }
    }
}

/// Returns one mask per query, at the original image size. `logits` is `[queries, height, width]`, and
/// a pixel is foreground where its upsampled logit is positive.
pub fn compute_instance_masks(
    logits: &Tensor,
    Frame { padded, valid, original }: Frame,
) -> Result<Vec<Rle>> {
    // Run-length encoding is column-major, so the logits are transposed before upsampling.
    let transposed = copy_to_cpu(logits)?.t()?.contiguous()?;
    // Nearest-neighbour resizing: the number of output rows that each input row fills.
    let mut row_repeats = vec![0; valid.height];
    (0..original.height).for_each(|y| row_repeats[y * valid.height / original.height] += 1);
    let encode_mask = |query| {
        let upsampled =
            upsample_logits(&transposed, query, Size::new(padded.height, padded.width))?;
        let threshold_column = |x: usize| {
            let column = &upsampled[x * valid.width / original.width * padded.height..];
            column.iter().zip(&row_repeats).map(|(&logit, &count)| (logit > 0.0, count))
        };
        Ok(Rle::from_spans(original, (0..original.width).flat_map(threshold_column)))
    };
    (0..logits.dim(0)?).into_par_iter().map(encode_mask).collect()
}

/// Merges masks into a panoptic segmentation at the original image size, by a pixel-wise argmax.
///
/// `logits` is `[queries, height, width]`, and `classes` holds each query's index in `categories`.
/// Queries of the same stuff class form one segment. Segments of at most 4 pixels are removed, and
/// their pixels go to the next best query. Segment ids start at 1.
#[doc(alias = "PostProcessPanoptic")]
pub fn merge(
    logits: &Tensor,
    classes: &[usize],
    categories: &[Category],
    frame: Frame,
) -> Result<SegmentMap> {
    if logits.dim(0)? != classes.len() {
        bail!(
            "shape mismatch: `logits` is {:?}, `classes` has length {}",
            logits.shape(),
            classes.len()
        );
    }
    if let Some(class) = classes.iter().find(|&&class| class >= categories.len()) {
        bail!("class index {class} is out of range for {} categories", categories.len());
    }
    let (logits, Frame { padded, valid, original }) = (copy_to_cpu(logits)?, frame);
    // Nearest-neighbour resizing: the input index at the centre of each output pixel.
    let list_source_indices = |input_length: usize, output_length: usize| {
        (0..output_length)
            .map(|index| (2 * index + 1) * input_length / (2 * output_length))
            .collect::<Vec<_>>()
    };
    let (rows, columns) = (
        list_source_indices(valid.height, original.height),
        list_source_indices(valid.width, original.width),
    );

    // A segment is represented by its query, or for stuff by the first query of the class.
    let find_representative = |query: usize| {
        let is_same_stuff = |&other: &usize| {
            classes[other] == classes[query] && !categories[classes[query]].is_thing
        };
        (0..query).find(is_same_stuff).unwrap_or(query)
    };
    let representatives: Vec<_> = (0..classes.len()).map(find_representative).collect();
    let mut candidates: Vec<_> = (0..classes.len()).collect();
    while !candidates.is_empty() {
        let argmax = compute_argmax(&logits, &candidates, &representatives, padded)?;
        let mut ids = vec![0; original.area()];
        let mut areas = vec![0; classes.len()];
        for (ids, y) in ids.chunks_mut(original.width).zip(&rows) {
            for (id, x) in ids.iter_mut().zip(&columns) {
                *id = argmax[y * padded.width + x];
                areas[*id as usize] += 1;
            }
        }
        // Removing an empty segment reassigns no pixels, so it needs no further iteration.
        let has_converged = areas.iter().all(|&area| area == 0 || area > MAX_REMOVED_AREA);
        candidates.retain(|&query| areas[representatives[query]] > MAX_REMOVED_AREA);
        if has_converged {
            let (mut segment_ids, mut segments) = (vec![0; classes.len()], Vec::new());
            for (id, query) in
                (1..).zip(candidates.into_iter().filter(|&query| representatives[query] == query))
            {
                segment_ids[query] = id;
                segments.push(Segment { id, class: classes[query], is_crowd: false });
            }
            ids.iter_mut().for_each(|id| *id = segment_ids[*id as usize]);
            return Ok(SegmentMap { size: original, ids, segments });
        }
    }
    Ok(SegmentMap { size: original, ids: vec![0; original.area()], segments: Vec::new() })
}

/// Returns the representative of the candidate query with the highest logit at each pixel of `size`.
fn compute_argmax(
    logits: &Tensor,
    candidates: &[usize],
    representatives: &[usize],
    size: Size,
) -> Result<Vec<u32>> {
    let mut max_logits = vec![f32::NEG_INFINITY; size.area()];
    let mut argmax = vec![representatives[candidates[0]] as u32; size.area()];
    for &query in candidates {
        let representative = representatives[query] as u32;
        for ((max_logit, best_query), logit) in
            max_logits.iter_mut().zip(&mut argmax).zip(upsample_logits(logits, query, size)?)
        {
            (*max_logit, *best_query) = if logit > *max_logit {
                (logit, representative)
            } else {
                (*max_logit, *best_query)
            };
        }
    }
    Ok(argmax)
}

fn copy_to_cpu(logits: &Tensor) -> Result<Tensor> {
    logits.detach().to_dtype(DType::F32)?.to_device(&Device::Cpu)
}

/// Returns one query's logits, bilinearly resized to `size`, row-major. Resizing one query at a time
/// keeps the memory use independent of the query count.
fn upsample_logits(logits: &Tensor, query: usize, size: Size) -> Result<Vec<f32>> {
    ops::resize_bilinear(&logits.narrow(0, query, 1)?, size)?.flatten_all()?.to_vec1()
}

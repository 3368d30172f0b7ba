//! Masks and segments from small, explicit logits.

use candle_core::{DType, Device, Result, Tensor};
use detr_core::{Category, Size};
use detr_panoptic::{Frame, compute_instance_masks, merge};

/// Returns `[queries, 1, width]` logits from one string per query. Each logit is the digit minus 4.5.
fn parse_logits(rows: &[&str]) -> Tensor {
    let values = rows.iter().flat_map(|row| row.bytes().map(|digit| f32::from(digit - b'0') - 4.5));
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((rows.len(), 1, ())).unwrap()
}

fn create_categories() -> [Category; 2] {
    [Category::thing(1, "cat"), Category { is_thing: false, ..Category::thing(2, "sky") }]
}

fn create_row_frame(width: usize) -> Frame {
    Frame::unpadded(Size::new(width, 1), Size::new(width, 1))
}

#[test]
fn stuff_of_one_class_is_merged_and_things_are_not() -> Result<()> {
    let logits = parse_logits(&[
        "9990000000000000",
        "1119999911111111",
        "0000000099999000",
        "0000000000000999",
    ]);
    let map = merge(&logits, &[1, 0, 0, 1], &create_categories(), create_row_frame(16))?;
    assert_eq!(map.ids, [1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 1, 1, 1]);
    assert_eq!(map.segments.iter().map(|segment| segment.class).collect::<Vec<_>>(), [1, 0, 0]);
    Ok(())
}

#[test]
fn small_segment_is_reassigned_to_next_query() -> Result<()> {
    let map = merge(
        &parse_logits(&["000009900000", "888885000000", "000000588888"]),
        &[0, 0, 0],
        &create_categories(),
        create_row_frame(12),
    )?;
    assert_eq!(map.ids, [1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2]);
    Ok(())
}

#[test]
fn padding_is_cropped_before_resizing() -> Result<()> {
    let frame =
        Frame { padded: Size::new(8, 1), valid: Size::new(4, 1), original: Size::new(8, 2) };
    let logits = parse_logits(&["99000099", "00999900"]);
    assert_eq!(
        merge(&logits, &[0, 0], &create_categories(), frame)?.ids,
        [1, 1, 1, 1, 2, 2, 2, 2].repeat(2)
    );
    assert_eq!(
        compute_instance_masks(&logits, frame)?[0].to_mask().pixels,
        [1, 1, 1, 1, 0, 0, 0, 0].repeat(2)
    );
    Ok(())
}

#[test]
fn every_pixel_is_void_without_queries() -> Result<()> {
    let map = merge(
        &Tensor::zeros((0, 1, 3), DType::F32, &Device::Cpu)?,
        &[],
        &create_categories(),
        create_row_frame(3),
    )?;
    assert_eq!((map.ids, map.segments), (vec![0; 3], vec![]));
    Ok(())
}

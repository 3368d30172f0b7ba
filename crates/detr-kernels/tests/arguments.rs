//! Every kernel rejects arguments whose sizes disagree, and names them. `detr-nn`'s tests compare
//! the results with the reference implementations.

use detr_core::{Seed, Size};
use detr_kernels::Result;
use detr_kernels::cpu::attention::Attention;
use detr_kernels::cpu::bf16::{Slice, convert_to_bf16};
use detr_kernels::cpu::linear::{Epilogue, ForwardOptions, Layer, ReluMask, WeightCache};
use detr_kernels::cpu::resize::{BilinearResize, UpsampleAdd};
use detr_kernels::cpu::{add, conditional, layout, norm, optimizer, pool};
use detr_kernels::descriptors::MaskLoss;
use detr_kernels::descriptors::{AdamWStep, AttentionSizes, DropoutMask, Window};
use detr_kernels::half::bf16;
use detr_kernels::runtime::Precision;

#[track_caller]
fn assert_rejected<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("the arguments should be rejected").to_string();
    assert!(message.contains(expected), "{message}");
}

fn create_ones(length: usize) -> Vec<f32> {
    vec![1.0; length]
}

#[test]
fn layer_rejects_empty_and_overflowing_shapes() {
    let describe_conv = |shape, window| Layer::conv2d(shape, 4, window, Precision::Exact);
    assert_rejected(Layer::linear(0, [3, 2], Precision::Exact), "`x` must not be empty");
    assert_rejected(
        Layer::linear(2, [3, usize::MAX / 2 + 2], Precision::Exact),
        "`y` is too large",
    );
    assert_rejected(describe_conv([1, 0, 5, 3], Window::new(3, 1)), "`x` must not be empty");
    for window in [Window::new(2, 1), Window::new(3, 0), Window::new(3, usize::MAX)] {
        assert_rejected(describe_conv([1, 5, 5, 3], window), &format!("{window:?}"));
    }
}

#[test]
fn layer_rejects_buffers_of_the_wrong_length() -> Result<()> {
    let layer = Layer::conv2d([1, 4, 4, 3], 2, Window::new(3, 2), Precision::Exact)?;
    let [x, weight, dy, short] = [48, 54, 8, 1].map(create_ones);
    let (x, short_slice) = (Slice::F32(&x), Slice::F32(&short));
    let (epilogue, options) = (Epilogue::default(), ForwardOptions::default());
    assert_eq!(layer.forward(x, &weight, epilogue, options)?.into_f32().len(), dy.len());

    assert_rejected(layer.forward(short_slice, &weight, epilogue, options), "`x` has 1 elements");
    assert_rejected(layer.forward(x, &short, epilogue, options), "`weight`");
    for (name, epilogue) in [
        ("`scale`", Epilogue { scale: Some(&short), ..epilogue }),
        ("`bias`", Epilogue { bias: Some(&short), ..epilogue }),
        ("`skip`", Epilogue { skip: Some(short_slice), ..epilogue }),
    ] {
        assert_rejected(layer.forward(x, &weight, epilogue, options), name);
    }
    let relu_mask = Some(&ReluMask::new([2, 4])?);
    let options = ForwardOptions { relu_mask, ..options };
    assert_rejected(layer.forward(x, &weight, epilogue, options), "`relu_mask`");

    let dropout = Some(DropoutMask::new(0.5, Seed(0)));
    assert_rejected(layer.backward_epilogue(&mut short.clone(), None, dropout, true), "`dy`");
    assert_rejected(layer.backward_epilogue(&mut dy.clone(), relu_mask, None, true), "`relu_mask`");
    assert_rejected(layer.compute_weight_gradient(&dy, short_slice, None), "`x`");
    assert_rejected(layer.compute_weight_gradient(&dy, x, Some(&short)), "`scale`");
    assert_rejected(layer.compute_input_gradient(&dy, &short, None, None), "`weight`");
    assert_rejected(layer.compute_input_gradient(&dy, &weight, None, Some(short)), "`partial_sum`");
    Ok(())
}

#[test]
fn weight_cache_is_not_reused_for_another_shape() -> Result<()> {
    let cache = WeightCache::default();
    let options = ForwardOptions { weight_cache: Some(&cache), ..ForwardOptions::default() };
    for in_channels in [2, 2, 2, 40] {
        let layer = Layer::linear(1, [in_channels, 1], Precision::Exact)?;
        let ones = create_ones(in_channels);
        let y = layer.forward(Slice::F32(&ones), &ones, Epilogue::default(), options)?;
        assert_eq!(y.into_f32(), [in_channels as f32]);
    }
    Ok(())
}

#[test]
fn f32_layer_accepts_bf16_input_and_skip_of_odd_length() -> Result<()> {
    let (layer, values) = (Layer::linear(1, [3, 1], Precision::Exact)?, [bf16::ONE; 3]);
    let epilogue = Epilogue { skip: Some(Slice::Bf16(&values[..1])), ..Epilogue::default() };
    let y = layer.forward(Slice::Bf16(&values), &[1.0, 2.0, 3.0], epilogue, Default::default())?;
    assert_eq!(y.into_f32(), [7.0]);
    Ok(())
}

#[test]
fn attention_rejects_buffers_and_masks_of_the_wrong_length() -> Result<()> {
    let sizes = AttentionSizes {
        batch_size: 1,
        head_count: 2,
        query_count: 3,
        key_count: 2,
        key_width: 4,
        value_width: 5,
    };
    assert_rejected(Attention::new(sizes, Some(&[false]), None, None), "`key_padding_mask` has 1");
    assert_rejected(Attention::new(sizes, Some(&[true; 2]), None, None), "masks every key");
    assert_rejected(Attention::new(sizes, None, Some(&[false]), None), "`attention_mask`");

    let attention = Attention::new(sizes, None, None, None)?;
    let [q, k, v] = [24, 16, 20].map(create_ones);
    let (y, log_sum_exp) = attention.forward([&q, &k, &v])?;
    assert_eq!(y, create_ones(30));
    assert_rejected(attention.forward([&k, &k, &v]), "`q`");
    assert_rejected(attention.forward([&q, &k, &k]), "`v`");
    assert_rejected(attention.compute_weights(&q, &q), "`k`");
    assert_rejected(attention.backward([&q, &k, &v], &q, &log_sum_exp, &y), "`y`");
    assert_rejected(attention.backward([&q, &k, &v], &y, &y, &y), "`log_sum_exp`");
    assert_rejected(attention.backward([&q, &k, &v], &y, &log_sum_exp, &q), "`dy`");
    Ok(())
}

#[test]
fn norms_reject_partial_rows_and_groups() -> Result<()> {
    let [x, weight, mut short] = [12, 4, 3].map(create_ones);
    assert_rejected(norm::layer_norm(&x[1..], &weight, &weight, 1e-5), "`x`");
    assert_rejected(norm::layer_norm(&x, &weight, &short, 1e-5), "`bias`");
    assert_rejected(norm::layer_norm_backward(&mut short, &x, &weight, 1e-5), "`gradient`");
    assert_rejected(norm::group_norm(&x, 2, [&weight; 2], 2, true), "`x`");
    for group_count in [0, 3] {
        assert_rejected(norm::group_norm(&x, 1, [&weight; 2], group_count, true), "`group_count`");
    }
    let (_, statistics) = norm::group_norm(&x, 1, [&weight; 2], 2, true)?;
    assert_rejected(norm::group_norm_backward(&mut short, &x, &statistics), "`gradient`");
    Ok(())
}

#[test]
fn resizes_and_pooling_reject_inconsistent_shapes() -> Result<()> {
    let (x, size) = (create_ones(12), Size::new(2, 2));
    assert_rejected(UpsampleAdd::new(size, [1, 2, 2, 3], &[1]), "image index 1");
    let upsample = UpsampleAdd::new(size, [1, 2, 2, 3], &[0])?;
    assert_rejected(upsample.forward(&x[1..], &x), "`x`");
    assert_rejected(upsample.forward(&x, &x[1..]), "`features`");
    assert_rejected(upsample.backward(&x[1..]), "`dy`");

    assert_rejected(BilinearResize::new(size, Size::new(0, 2)), "`output_size`");
    let resize = BilinearResize::new(size, Size::new(5, 1))?;
    assert_rejected(resize.forward(&x[1..]), "`x`");
    assert_rejected(resize.backward(&x), "`dy`");

    let window = Window::new(3, 2);
    assert_rejected(pool::max_pool(&x, [1, 2, 2, 4], window), "`x`");
    assert_rejected(pool::max_pool(&x, [1, 2, 2, 3], Window { dilation: 2, ..window }), "dilation");
    assert_rejected(layout::permute_to_channels_last(&x, [1, 2, 2, 2]), "`x`");
    Ok(())
}

#[test]
fn elementwise_kernels_reject_unequal_lengths() {
    let [x, mut weight, mut first_moment, mut second_moment] = [6, 4, 4, 4].map(create_ones);
    assert_rejected(add::add_broadcast(&x, &weight), "`x`");
    assert_rejected(add::add_broadcast(&x, &[]), "`x`");
    assert_rejected(add::sum_rows(&x, 4), "`dy`");
    assert_rejected(conditional::concat_rows(&x, &weight, 2), "`a`");
    assert_rejected(conditional::concat_rows_backward(&x, 2, 2), "`dy`");
    assert_rejected(conditional::compute_sinusoids_backward(&weight, &x, &[1.0]), "`dy`");
    assert_rejected(convert_to_bf16(&x[1..]), "must be even");
    assert_rejected(MaskLoss::Dice.forward(&x, &weight, 2), "`targets`");
    assert_rejected(MaskLoss::Focal.backward(&x, &x, &[[0.0; 2]; 2], &[1.0]), "`dy`");
    assert_rejected(optimizer::update_average(&mut weight, &x, 0.5), "[4, 6]");

    let step = AdamWStep {
        step_number: 1,
        betas: [0.9, 0.999],
        epsilon: 1e-8,
        weight_decay: 0.0,
        gradient_scale: 1.0,
        max_gradient_norm: 0.0,
    };
    let moments = [&mut first_moment[..], &mut second_moment[..]];
    assert_rejected(optimizer::apply_adamw(&mut weight, moments, &x, 0.1, step), "[4, 4, 4, 6]");
}

//! The differentiable ops at the shapes that are checked.

use super::Case;
use crate::gpu::GpuOp::{self, *};
use crate::ops::{
    self, AttentionOptions, Dropout, Epilogue, LayerCache, LinearOp, SamplingPoints, Window,
};
use candle_core::{Result, Tensor};
use detr_core::{Seed, Size};
use detr_kernels::descriptors::Padding;

const DROPOUT: Option<Dropout> = Some(Dropout { rate: 0.25, seed: Seed(0x1234_5678_9abc_def0) });

/// Returns a case for every differentiable op, at shapes that leave partial vectors, tiles and
/// blocks.
pub fn build_cases() -> Vec<Case> {
    let mut cases = vec![
        build_case(Cast, "cast 24", &[&[5, 24]], |x| Ok(x[0].clone())),
        build_case(Cast, "cast 7", &[&[3, 7]], |x| Ok(x[0].clone())),
        build_linear(203, 256, 520),
        build_fused_linear(77, 64, 72),
        build_fused_linear(9, 21, 4),
        // cuBLASLt runs these two row counts with one algorithm.
        build_linear_with(None, false, [970, 64, 24]),
        build_linear_with(None, false, [1017, 64, 24]),
        build_recurring_conv([2, 15, 14, 16], 32, Window::new(3, 1)),
        build_recurring_conv([2, 9, 7, 64], 64, Window::new(3, 1)),
        build_recurring_conv([2, 9, 8, 32], 48, Window::new(3, 2)),
        build_recurring_conv([1, 8, 5, 24], 24, Window { kernel_size: 3, stride: 1, dilation: 2 }),
        build_attention(3, 37, Size::new(9, 7), [64, 32], true),
        build_attention(1, 20, Size::new(6, 3), [64, 64], false),
        build_attention(1, 5, Size::new(3, 3), [136, 8], true),
        build_linear(1, 1, 1),
        build_linear(7, 19, 92),
        build_linear(130, 530, 600),
        build_linear(2600, 24, 40),
        build_conv([1, 1, 1, 5], 3, Window::new(3, 2)),
        build_conv([2, 9, 12, 3], 64, Window::new(7, 2)),
        build_conv([2, 7, 10, 70], 33, Window::new(3, 1)),
        build_conv([2, 19, 22, 64], 80, Window::new(3, 1)),
        build_conv([1, 37, 50, 136], 72, Window { kernel_size: 3, stride: 1, dilation: 2 }),
        build_conv([2, 27, 25, 19], 70, Window::new(3, 2)),
        build_linear(301, 1100, 290),
        build_conv([3, 9, 8, 20], 48, Window::new(3, 2)),
        build_conv([2, 6, 7, 32], 17, Window::new(1, 2)),
        build_conv([2, 5, 4, 16], 16, Window::new(1, 1)),
        build_conv([2, 30, 41, 16], 1, Window::new(3, 1)),
        build_conv([1, 8, 5, 24], 24, Window { kernel_size: 3, stride: 1, dilation: 2 }),
        build_attention(4, 10, Size::new(4, 3), [16, 16], false),
        build_attention(2, 100, Size::new(13, 12), [32, 32], true),
        build_attention(1, 67, Size::new(5, 17), [72, 9], true),
        build_layer_norm(&[2, 5, 37]),
        build_layer_norm(&[150, 256]),
        build_layer_norm(&[33, 520]),
        build_group_norm([2, 19, 17, 16], 8),
        build_group_norm([3, 3, 4, 264], 8),
        build_group_norm([2, 5, 3, 6], 2),
        build_case(Attention, "concat heads", &[&[3, 5, 60], &[1, 5, 60]], |x| {
            ops::concat_heads(&x[0], &x[1], 3)
        }),
        build_case(Attention, "sinusoids", &[&[2, 5, 4]], |x| {
            ops::encode_sinusoids(&x[0], &[6.0, 1.5, 0.25])
        }),
        build_case(Attention, "attention weights", &[&[2, 70, 24], &[2, 35, 24]], |x| {
            let (full, mask) =
                (Size::new(7, 5), Vec::from_iter((0..70 * 35).map(|index| index % 4 == 1)));
            let padding = Padding { full, valid: vec![full, Size::new(5, 4)] };
            let options = AttentionOptions {
                padding: Some(&padding),
                attention_mask: Some(&mask),
                dropout: DROPOUT,
            };
            ops::attention_weights(&x[0], &x[1], 2, options)
        }),
        build_case(LayerNorm, "layer norm with epsilon", &[&[5, 24], &[24], &[24]], |x| {
            ops::layer_norm_with_epsilon(&x[0], &x[1], &x[2], 0.5)
        }),
        build_case(GroupNorm, "group norm without ReLU", &[&[2, 5, 3, 24], &[24], &[24]], |x| {
            ops::group_norm(&x[0], &x[1], &x[2], 4)
        }),
        build_case(Add, "add scaled", &[&[3, 610, 19], &[3, 610, 19], &[19]], |x| {
            ops::add_scaled(&x[0], &x[1], &x[2])
        }),
        build_deformable_attention([2, 32, 4], 9, [2, 2]),
        build_deformable_attention([3, 5, 3], 7, [1, 2]),
        build_deformable_attention([1, 40, 2], 150, [2, 4]),
        build_case(Sigmoid, "sigmoid", &[&[3, 7, 4]], |x| ops::sigmoid(&x[0])),
        build_case(MaskLoss, "focal loss", &[&[3, 70, 61]], |x| {
            ops::focal_loss(&(&x[0] * 4.0)?, &generate_stripes(&x[0])?)
        }),
        build_case(MaskLoss, "dice loss", &[&[3, 70, 61]], |x| {
            ops::dice_loss(&(&x[0] * 4.0)?, &generate_stripes(&x[0])?)
        }),
    ];
    for channels in [19, 24] {
        let format_name = |op: &str| format!("{op} {channels}");
        cases.extend([
            build_case(Activation, format_name("GELU"), &[&[37, channels]], |x| {
                ops::gelu(&(&x[0] * 2.0)?)
            }),
            build_case(Activation, format_name("SiLU"), &[&[37, channels]], |x| {
                ops::silu(&(&x[0] * 4.0)?)
            }),
            build_case(MaxPool, format_name("max pool"), &[&[2, 7, 10, channels]], |x| {
                ops::max_pool(&x[0])
            }),
            build_case(
                Add,
                format_name("add"),
                &[&[3, 4, 5, channels], &[1, 4, 5, channels]],
                |x| ops::add(&x[0], &x[1]),
            ),
            build_case(
                AddUpsampled,
                format_name("add upsampled"),
                &[&[3, 4, 5, channels], &[3, 7, 9, channels]],
                |x| ops::add_upsampled(&x[0], &x[1], &[2, 0, 2]),
            ),
        ]);
    }
    for size in [Size::new(35, 23), Size::new(4, 5)] {
        let name = format!("bilinear resize to {size}");
        cases.push(build_case(ResizeBilinear, name, &[&[2, 6, 9]], move |x| {
            ops::resize_bilinear(&x[0], size)
        }));
    }
    // Optimised ops that feed each other, share a weight, and are also read by candle's own ops.
    cases.push(build_case(Add, "mixed graph", &[&[5, 20], &[20, 20], &[20]], |x| {
        let first = ops::linear(&x[0], &x[1], Some(&x[2]), Epilogue::RELU)?;
        let second = ops::linear(
            &first,
            &x[1].t()?,
            None,
            Epilogue { skip: Some(&first), ..Epilogue::default() },
        )?;
        ops::add(
            &ops::layer_norm(&second, &x[2], &x[2])?,
            &(ops::to_full_precision(&first)?.sin()? + x[1].mean_all()?.broadcast_as((5, 20))?)?,
        )
    }));
    // Every gradient is added to a partial sum.
    cases.push(build_case(
        Add,
        "shared operands",
        &[&[2, 5, 6, 16], &[16, 3, 3, 16], &[16, 16], &[16]],
        |x| {
            (0..2).try_fold(x[0].clone(), |sum, _| {
                let with_skip = |sum| Epilogue { skip: Some(sum), ..Epilogue::default() };
                let convolved = ops::conv2d(
                    &x[0],
                    &x[1],
                    Window::new(3, 1),
                    None,
                    Some(&x[3]),
                    with_skip(&sum),
                )?;
                ops::add(&ops::linear(&x[0], &x[2], Some(&x[3]), with_skip(&convolved))?, &x[3])
            })
        },
    ));
    cases
}

/// The first input is cast to the compute dtype, as a model's activations are.
fn build_case(
    gpu_op: GpuOp,
    name: impl Into<String>,
    shapes: &[&[usize]],
    op: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Case {
    let op = move |x: &[Tensor]| {
        ops::to_full_precision(&op(&[&[ops::to_compute_dtype(&x[0])?], &x[1..]].concat())?)
    };
    let shapes = shapes.iter().map(|shape| shape.to_vec()).collect();
    Case { name: name.into(), gpu_op, shapes, op: Box::new(op) }
}

fn build_layer_norm(shape: &[usize]) -> Case {
    let channels = &shape[shape.len() - 1..];
    build_case(
        LayerNorm,
        format!("layer norm {}", channels[0]),
        &[shape, channels, channels],
        |x| ops::layer_norm(&x[0], &x[1], &x[2]),
    )
}

fn build_group_norm(shape: [usize; 4], group_count: usize) -> Case {
    build_case(
        GroupNorm,
        format!("group norm {}", shape[3]),
        &[&shape, &shape[3..], &shape[3..]],
        move |x| ops::group_norm_relu(&x[0], &x[1], &x[2], group_count),
    )
}

/// Returns a fixed pattern of zeros and ones, with the shape, dtype and device of `like`.
fn generate_stripes(like: &Tensor) -> Result<Tensor> {
    let values = (0..like.elem_count()).map(|index| f32::from(index % 7 < 2)).collect();
    Tensor::from_vec(values, like.shape(), like.device())?.to_dtype(like.dtype())
}

fn build_linear(row_count: usize, in_channels: usize, out_channels: usize) -> Case {
    build_linear_with(DROPOUT, out_channels == 92, [row_count, in_channels, out_channels])
}

/// Without dropout, the whole epilogue can be part of the library call.
fn build_fused_linear(row_count: usize, in_channels: usize, out_channels: usize) -> Case {
    build_linear_with(None, true, [row_count, in_channels, out_channels])
}

fn build_linear_with(
    dropout: Option<Dropout>,
    relu: bool,
    [row_count, in_channels, out_channels]: [usize; 3],
) -> Case {
    let shapes: [&[usize]; 4] = [
        &[row_count, in_channels],
        &[out_channels, in_channels],
        &[out_channels],
        &[row_count, out_channels],
    ];
    build_case(
        Linear,
        format!("linear {row_count}x{in_channels} to {out_channels}"),
        &shapes,
        move |x| {
            ops::linear(&x[0], &x[1], Some(&x[2]), Epilogue { dropout, skip: Some(&x[3]), relu })
        },
    )
}

fn build_conv(input_shape: [usize; 4], out_channels: usize, window: Window) -> Case {
    build_repeated_conv(1, input_shape, out_channels, window)
}

/// A GPU passes a layer to cuDNN once its input shape recurs.
fn build_recurring_conv(input_shape: [usize; 4], out_channels: usize, window: Window) -> Case {
    let case =
        build_repeated_conv(detr_kernels::gpu::MIN_REPEAT_COUNT, input_shape, out_channels, window);
    Case { name: format!("recurring {}", case.name), ..case }
}

fn build_repeated_conv(
    call_count: usize,
    input_shape: [usize; 4],
    out_channels: usize,
    window: Window,
) -> Case {
    let ([batch_size, height, width, in_channels], Window { stride, dilation, .. }) =
        (input_shape, window);
    let kernel_size = window.kernel_size;
    let output_size = window.get_output_size(Size { width, height });
    let name = format!(
        "conv {kernel_size}x{kernel_size} stride {stride} dilation {dilation}, {in_channels} to {out_channels}"
    );
    let shapes: [&[usize]; 4] = [
        &input_shape,
        &[out_channels, kernel_size, kernel_size, in_channels],
        &[out_channels],
        &[batch_size, output_size.height, output_size.width, out_channels],
    ];
    let gpu_op = if kernel_size > 1 || stride > 1 { Convolution } else { Linear };
    build_case(gpu_op, name, &shapes, move |x| {
        let scale = (generate_stripes(&x[2])? + 0.5)?;
        // Rounding may flip a ReLU among many outputs, so the large cases have none.
        let (relu, has_fused_skip) = (x[3].elem_count() < 10_000, call_count == 1 || stride == 1);
        let epilogue = Epilogue { dropout: None, skip: has_fused_skip.then_some(&x[3]), relu };
        let cache = LayerCache::default();
        let convolve = || {
            let op = LinearOp::conv2d(&x[0], &x[1], window, Some(&scale), Some(&x[2]), epilogue)?;
            LinearOp { cache: Some(&cache), ..op }.run()
        };
        let y = (1..call_count).try_for_each(|_| convolve().map(drop)).and_then(|()| convolve())?;
        if has_fused_skip { Ok(y) } else { ops::to_full_precision(&y)? + &x[3] }
    })
}

fn build_attention(
    head_count: usize,
    query_count: usize,
    memory_size: Size,
    [key_width, value_width]: [usize; 2],
    has_masks: bool,
) -> Case {
    let key_count = memory_size.area();
    let padding = Padding {
        full: memory_size,
        valid: vec![memory_size, Size::new(memory_size.width - 1, memory_size.height - 2)],
    };
    let mask: Vec<_> = (0..query_count * key_count).map(|index| index % 5 == 1).collect();
    let shapes: [&[usize]; 3] = [
        &[2, query_count, head_count * key_width],
        &[2, key_count, head_count * key_width],
        &[2, key_count, head_count * value_width],
    ];
    build_case(
        Attention,
        format!("attention {query_count}x{key_count}, widths {key_width} and {value_width}"),
        &shapes,
        move |x| {
            let options = AttentionOptions {
                padding: Some(&padding),
                attention_mask: Some(&mask),
                dropout: DROPOUT,
            };
            ops::attention(
                &x[0],
                &x[1],
                &x[2],
                head_count,
                if has_masks { options } else { AttentionOptions::default() },
            )
        },
    )
}

/// The values have two levels, and one of the two images is padded. Some samples lie beyond the border.
fn build_deformable_attention(
    [head_count, head_width, point_count]: [usize; 3],
    query_count: usize,
    [reference_batch_size, reference_width]: [usize; 2],
) -> Case {
    let levels = [[Size::new(7, 5), Size::new(5, 4)], [Size::new(4, 3), Size::new(3, 1)]]
        .map(|sizes| Padding { full: sizes[0], valid: sizes.into() });
    let sample_count = head_count * levels.len() * point_count;
    let shapes: [&[usize]; 4] = [
        &[2, levels.iter().map(|level| level.full.area()).sum(), head_count * head_width],
        &[2, query_count, 2 * sample_count],
        &[2, query_count, sample_count],
        &[reference_batch_size, query_count, reference_width],
    ];
    let name = format!("deformable attention, width {head_width}, {reference_width} coordinates");
    build_case(DeformableAttention, name, &shapes, move |x| {
        let (levels, references) = (&levels, &x[3].affine(0.2, 0.5)?);
        let points =
            SamplingPoints { levels, head_count, references, offsets: &x[1], logits: &x[2] };
        ops::deformable_attention(&x[0], points)
    })
}

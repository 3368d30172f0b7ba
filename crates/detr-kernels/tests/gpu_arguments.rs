//! The GPU ops reject operands that would make a kernel read or write out of bounds.

use detr_kernels::candle_core::{DType, Device, Result, Tensor};
use detr_kernels::descriptors::{AttentionSizes, MaskLoss, Window};
use detr_kernels::gpu::ops::{
    attention, cast, elementwise, linear, mask_loss, norm, resize, window,
};
use detr_kernels::gpu::{Emulation, Epilogue, Gpu, GradientBuffer};

fn run_emulated(body: impl FnOnce(&Gpu) -> Result<()>) -> Result<()> {
    Emulation::default().run(|| body(&Gpu::for_device(&Device::Cpu)?.unwrap()))
}

fn create_ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32, &Device::Cpu).unwrap()
}

#[track_caller]
fn assert_error_names<T>(result: Result<T>, name: &str) {
    let message = result.err().expect("the arguments were accepted").to_string();
    assert!(message.contains(name), "{message}");
}

#[test]
fn mismatched_operands_are_errors() -> Result<()> {
    run_emulated(|gpu| {
        let (x, short) = (&create_ones(&[2, 4, 4, 16]), &create_ones(&[3]));
        let channels = &create_ones(&[16]);
        let operands = linear::Operands {
            x,
            weight: &create_ones(&[8, 16]),
            window: None,
            scale: None,
            bias: None,
            epilogue: Epilogue::default(),
            cache: None,
        };
        let with_window = linear::Operands { window: Some(Window::new(3, 1)), ..operands };
        assert_error_names(linear::linear(gpu, with_window), "`weight`");
        let with_bias = linear::Operands { bias: Some(short), ..operands };
        assert_error_names(linear::linear(gpu, with_bias), "`bias`");
        let sizes = AttentionSizes {
            batch_size: 2,
            head_count: 1,
            query_count: 16,
            key_count: 17,
            key_width: 16,
            value_width: 16,
        };
        assert_error_names(attention::attention(gpu, [x; 3], sizes, Default::default()), "`k`");
        assert_error_names(cast::resize_rows(gpu, x, 3, (&[6], DType::F32)), "`row_count`");
        assert_error_names(elementwise::add(gpu, x, short), "`y`");
        assert_error_names(elementwise::sigmoid(gpu, &x.t()?), "contiguous");
        assert_error_names(mask_loss::mask_loss(gpu, MaskLoss::Dice, x, short), "`targets`");
        assert_error_names(norm::layer_norm(gpu, [x, channels, short], 1e-5), "`bias`");
        assert_error_names(norm::group_norm(gpu, [x, channels, channels], 3, true), "3 groups");
        assert_error_names(resize::add_upsampled(gpu, x, x, &[0, 2]), "`image_indices`");
        assert_error_names(window::max_pool(gpu, x, Window::new(5, 2)), "kernel size");
        Ok(())
    })
}

#[test]
fn output_and_gradients_must_match_the_op() -> Result<()> {
    run_emulated(|gpu| {
        let (x, short) = (Tensor::zeros(8, DType::F32, &Device::Cpu)?, create_ones(&[3]));
        let run_forward = |y: &Tensor| elementwise::sigmoid(gpu, &x)?.run_forward(y.clone());
        let (y, dy, buffer) = (create_ones(&[8]), create_ones(&[8]), GradientBuffer::default());
        assert_error_names(run_forward(&short), "`y`");
        assert_error_names(run_forward(&y)?.run(&short, [None]), "`gradient`");
        buffer.set_sum(short);
        assert_error_names(run_forward(&y)?.run(&dy, [Some(buffer.clone())]), "`gradient`");

        buffer.set_sum(create_ones(&[8]));
        run_forward(&y)?.run(&dy, [Some(buffer.clone())])?;
        assert_eq!(y.to_vec1::<f32>()?, [0.5; 8]);
        assert_eq!(buffer.take_sum().unwrap().to_vec1::<f32>()?, [1.25; 8]);
        Ok(())
    })
}

//! The optimised kernels against the reference implementations, and those against finite
//! differences and candle's own ops.

use candle_core::{DType, Device, Result, Tensor, Var};
use detr_core::{Seed, Size};
use detr_nn::check::{self, Case, Tolerance, compute_relative_error, sample_normal};
use detr_nn::ops::{self, AdamWStep, AttentionOptions, Dropout, Epilogue, ParameterUpdate, Window};
use detr_nn::runtime::{self, Precision, has_bf16, with_precision};
use detr_nn::{Conv2d, Linear, Padding, Params, frozen, init};

/// The first step of AdamW, without clipping.
const FIRST_STEP: AdamWStep = AdamWStep {
    step_number: 1,
    betas: [0.9, 0.999],
    epsilon: 1e-8,
    weight_decay: 0.1,
    gradient_scale: 1.0,
    max_gradient_norm: 0.0,
};

#[test]
fn kernels_match_reference_implementations() {
    for comparison in check::compare_ops(&Device::Cpu, Precision::Exact, |_| true) {
        assert!(comparison.is_ok, "{comparison:?}");
    }
}

#[test]
fn results_do_not_depend_on_thread_count() -> Result<()> {
    let pools =
        [1, 5].map(|count| rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap());
    for case in check::build_cases() {
        let [serial, parallel] =
            pools.each_ref().map(|pool| pool.install(|| case.run(&Device::Cpu, DType::F32)));
        for (serial, parallel) in serial?.iter().zip(&parallel?) {
            assert_eq!(compute_relative_error(serial, parallel)?, 0.0, "{}", case.name);
        }
    }
    Ok(())
}

#[test]
fn reference_gradients_match_finite_differences() -> Result<()> {
    const STEP: f64 = 1e-7;
    for case in check::build_cases() {
        let results = case.run(&Device::Cpu, DType::F64)?;
        let output_gradient = Case::generate_output_gradient(&results[0])?.to_dtype(DType::F64)?;
        let inputs = case.generate_inputs()?.into_iter().map(|x| x.to_dtype(DType::F64));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        for (index, gradient) in results[1..].iter().enumerate() {
            let direction = sample_normal(gradient.dims(), Seed(99))?.to_dtype(DType::F64)?;
            let run_perturbed = |step: f64| {
                let mut perturbed = inputs.clone();
                perturbed[index] = (&inputs[index] + (&direction * step)?)?;
                (case.op)(&perturbed)
            };
            let difference = (run_perturbed(STEP)? - run_perturbed(-STEP)?)?;
            let expected = ((difference * &output_gradient)?.sum_all()? / (2.0 * STEP))?;
            let error = compute_relative_error(&(gradient * &direction)?.sum_all()?, &expected)?;
            assert!(error < 1e-5, "{}, input {index}: {error}", case.name);
        }
    }
    Ok(())
}

#[test]
fn convolution_matches_candle_conv2d() -> Result<()> {
    let to_channels_first = |x: &Tensor| x.permute((0, 3, 1, 2))?.contiguous();
    for (kernel_size, stride, dilation) in [(3, 1, 1), (3, 2, 1), (7, 2, 1), (1, 2, 1), (3, 1, 2)] {
        let x = sample_normal(&[2, 9, 12, 5], Seed(0))?;
        let weight = sample_normal(&[6, kernel_size, kernel_size, 5], Seed(1))?;
        let window = Window { dilation, ..Window::new(kernel_size, stride) };
        let actual = ops::conv2d(&x, &weight, window, None, None, Epilogue::default())?;
        let (x, weight) = (to_channels_first(&x)?, to_channels_first(&weight)?);
        let expected = x.conv2d(&weight, kernel_size / 2 * dilation, stride, dilation, 1)?;
        assert!(compute_relative_error(&actual, &ops::to_channels_last(&expected)?)? < 1e-5);
    }
    Ok(())
}

#[test]
fn adamw_matches_candle_adamw() -> Result<()> {
    use candle_nn::{AdamW, Optimizer, ParamsAdamW};
    let [actual, expected] =
        [(); 2].map(|()| Var::from_tensor(&sample_normal(&[50], Seed(0)).unwrap()).unwrap());
    let settings = ParamsAdamW { lr: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.1 };
    let mut optimiser = AdamW::new(vec![expected.clone()], settings)?;
    let moments = &[actual.zeros_like()?, actual.zeros_like()?];
    for step_number in 1..=4 {
        optimiser.backward_step(&expected.sin()?.sum_all()?)?;
        let update = ParameterUpdate {
            weight: &actual,
            moments,
            gradient: &actual.cos()?,
            learning_rate: 0.1,
        };
        ops::adamw_step(&[update], AdamWStep { step_number, ..FIRST_STEP })?;
    }
    assert!(compute_relative_error(&actual, &expected)? < 1e-5);
    Ok(())
}

#[test]
fn gradients_are_scaled_and_clipped_by_their_global_norm() -> Result<()> {
    let gradients = [Tensor::new(&[6f32, 0.0], &Device::Cpu)?, Tensor::new(&[8f32], &Device::Cpu)?];
    for (max_norm, factor) in [(0.0, 0.5), (7.0, 0.5), (1.0, 0.1)] {
        let (clipped, norm) = ops::clip_gradient_norm(&gradients, 0.5, max_norm)?;
        assert_eq!(norm.to_scalar::<f32>()?, 5.0);
        let expected = (Tensor::cat(&gradients, 0)? * factor)?;
        assert!(
            compute_relative_error(&Tensor::cat(&clipped, 0)?, &expected)? < 1e-6,
            "{max_norm}"
        );
    }
    Ok(())
}

#[test]
fn assignment_is_skipped_unless_the_norm_is_finite() -> Result<()> {
    let weight = Var::zeros((2, 3), DType::F32, &Device::Cpu)?;
    for (norm, expected_sum) in [(f32::NAN, 0.0), (f32::INFINITY, 0.0), (2.0, 6.0)] {
        ops::assign_if_finite(
            &[[&weight, &weight.ones_like()?]],
            &Tensor::new(norm, &Device::Cpu)?,
        )?;
        assert_eq!(weight.sum_all()?.to_scalar::<f32>()?, expected_sum, "{norm}");
    }
    Ok(())
}

#[test]
fn out_of_memory_errors_of_cuda_and_its_libraries_are_recognised() {
    assert!(runtime::is_out_of_memory(&"DriverError(CUDA_ERROR_OUT_OF_MEMORY)"));
    assert!(runtime::is_out_of_memory(&"CublasError(CUBLAS_STATUS_ALLOC_FAILED)"));
    assert!(!runtime::is_out_of_memory(&"DriverError(CUDA_ERROR_ILLEGAL_ADDRESS)"));
}

#[test]
fn invalid_arguments_are_named_in_the_error() -> Result<()> {
    let [x, weight, vector] =
        [&[1, 4, 6, 8][..], &[5, 8], &[3]].map(|shape| sample_normal(shape, Seed(0)));
    let (x, weight, vector) = (x?, weight?, vector?);
    let kernel = weight.reshape((5, 1, 1, 8))?;
    let padding = Padding { full: Size::new(6, 4), valid: vec![Size::new(0, 0)] };
    let attend = |head_count, options| ops::attention(&x, &x, &x, head_count, options);
    let convolve = |window| ops::conv2d(&x, &kernel, window, None, None, Epilogue::RELU);
    let results = [
        (ops::linear(&vector, &weight, None, Epilogue::RELU), "`x` is [3]"),
        (ops::linear(&x, &weight, Some(&vector), Epilogue::RELU), "`bias` is [3], expected [5]"),
        (convolve(Window::new(1, 0)), "stride: 0"),
        (convolve(Window::new(3, 1)), "`weight` is [5, 1, 1, 8]"),
        (attend(3, AttentionOptions::default()), "`q` must be [batch, ..., 3 heads * width]"),
        (
            attend(
                2,
                AttentionOptions { attention_mask: Some(&[true]), ..AttentionOptions::default() },
            ),
            "`attention_mask` has 1",
        ),
        (
            attend(2, AttentionOptions { padding: Some(&padding), ..AttentionOptions::default() }),
            "every key of sequence 0",
        ),
        (ops::layer_norm(&x, &vector, &vector), "`weight` is [3]"),
        (ops::add_upsampled(&x, &x, &[1]), "image index 1 is out of range for 1 images"),
    ];
    for (result, expected) in results {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}

#[test]
fn dropout_preserves_the_mean_and_masks_are_independent() -> Result<()> {
    let ones = Tensor::ones(200_000, DType::F32, &Device::Cpu)?;
    let [a, b] = [0, 1]
        .map(|index| Dropout { rate: 0.1, seed: Seed(7).fold_in(index) }.apply(&ones).unwrap());
    let neighbours = (a.narrow(0, 0, 199_999)? * a.narrow(0, 1, 199_999)?)?;
    for values in [&a, &(&a * &b)?, &neighbours] {
        assert!((values.mean_all()?.to_scalar::<f32>()? - 1.0).abs() < 0.005);
    }
    Ok(())
}

#[test]
fn candle_backward_computes_the_same_gradients_and_runs_only_once() -> Result<()> {
    let params = Params::new(Seed(0), &Device::Cpu);
    let (layer, x) = (Linear::new(4, 4, params.builder())?, sample_normal(&[3, 4], Seed(1))?);
    let compute_loss = || layer.forward(&layer.forward(&x)?)?.sqr()?.sum_all();
    let (loss, expected) = (compute_loss()?, detr_nn::backward(&compute_loss()?)?);
    let actual = loss.backward()?;
    for (_, weight) in params.trainable() {
        let [actual, expected] = [&actual, &expected].map(|store| store.get(&weight).unwrap());
        assert!(compute_relative_error(actual, expected)? < 1e-6);
    }
    assert!(loss.backward().unwrap_err().to_string().contains("one backward pass"));
    Ok(())
}

#[test]
fn frozen_parameters_are_stored_but_not_trained() -> Result<()> {
    let params = Params::new(Seed(0), &Device::Cpu);
    let frozen_layer = Linear::new(2, 2, frozen(params.builder().pp("model")).pp("frozen"))?;
    Linear::new(2, 2, params.builder().pp("trainable"))?;
    assert!(!frozen_layer.forward(&sample_normal(&[1, 2], Seed(0))?)?.track_op());
    assert!(params.values().contains_key("model.frozen.weight"));
    assert_eq!(
        params.trainable().iter().map(|(name, _)| name).collect::<Vec<_>>(),
        ["trainable.bias", "trainable.weight"]
    );
    Ok(())
}

#[test]
fn resized_padding_matches_nearest_interpolation_of_the_mask() {
    for (full_width, output_width) in [(457, 15), (411, 13), (33, 2)] {
        for valid_width in 1..=full_width {
            let padding =
                Padding { full: Size::new(full_width, 1), valid: vec![Size::new(valid_width, 1)] };
            let is_valid = |column: &usize| column * full_width / output_width < valid_width;
            let expected = (0..output_width).filter(is_valid).count();
            assert_eq!(padding.resized(Size::new(output_width, 1)).valid[0].width, expected);
        }
    }
}

#[test]
fn bf16_kernels_round_within_tolerance() -> Result<()> {
    let mut max_error = 0f64;
    for case in check::build_cases() {
        let errors = with_precision(Precision::Bf16, || case.compare(&Device::Cpu))?;
        let tolerance = Tolerance { forward: 5e-3, backward: 5e-3 };
        assert!(errors.is_within(tolerance), "{}: {errors:?}", case.name);
        max_error = max_error.max(errors.forward);
    }
    assert_eq!(max_error > 1e-4, has_bf16());
    Ok(())
}

#[test]
fn cached_weights_match_uncached_ones_after_each_kind_of_update() -> Result<()> {
    let x = sample_normal(&[2, 20, 17, 72], Seed(1))?;
    for (kernel_size, precision) in
        [(3, Precision::Exact), (5, Precision::Exact), (5, Precision::Bf16)]
    {
        let (params, window) = (Params::new(Seed(0), &Device::Cpu), Window::new(kernel_size, 1));
        let build_conv = || Conv2d::new(72, 150, window, init::NORMAL, frozen(params.builder()));
        let (conv, weight) = (build_conv()?, params.values()["weight"].clone());
        let assert_cache_is_current = || -> Result<()> {
            let expected = with_precision(precision, || build_conv()?.forward(&x))?;
            for _ in 0..3 {
                let actual = with_precision(precision, || conv.forward(&x))?;
                assert_eq!(compute_relative_error(&actual, &expected)?, 0.0);
            }
            Ok(())
        };
        assert_cache_is_current()?;

        let moments = &[weight.zeros_like()?, weight.zeros_like()?];
        let update = ParameterUpdate {
            weight: &weight,
            moments,
            gradient: &weight.ones_like()?,
            learning_rate: 1.0,
        };
        let norm = ops::adamw_step(&[update], FIRST_STEP)?;
        assert_cache_is_current()?;

        ops::assign_if_finite(&[[&weight, &weight.neg()?]], &norm)?;
        assert_cache_is_current()?;
    }
    Ok(())
}

#[test]
fn bf16_output_as_input_and_skip_matches_f32() -> Result<()> {
    let run_model = |uses_bf16: bool, precision| -> Result<Vec<Tensor>> {
        let params = Params::new(Seed(0), &Device::Cpu);
        let build_conv = |name, [in_channels, out_channels, kernel_size, stride]: [usize; 4]| {
            let (window, init) = (Window::new(kernel_size, stride), init::by_fan_in(in_channels));
            Conv2d::new(in_channels, out_channels, window, init, params.builder().pp(name))
        };
        let x = sample_normal(&[2, 29, 23, 10], Seed(1))?;
        with_precision(precision, || {
            let first = ops::share_bf16_copy(&build_conv("first", [10, 592, 1, 1])?.forward(&x)?)?;
            assert_eq!(first.dtype() == DType::BF16, uses_bf16 && has_bf16());
            let epilogue = Epilogue { skip: Some(&first), ..Epilogue::default() };
            let pointwise = build_conv("point", [592, 592, 1, 1])?.feeding_layers(uses_bf16);
            let sum = pointwise.forward_fused(&first, epilogue)?;
            let mut results = Vec::new();
            for (name, kernel_size, stride) in [("direct", 3, 2), ("tiled", 3, 1), ("sparse", 1, 2)]
            {
                results.push(build_conv(name, [592, 21, kernel_size, stride])?.forward(&sum)?);
            }
            let losses = results.iter().map(|y| y.sqr()?.mean_all()).collect::<Result<Vec<_>>>()?;
            let gradients = detr_nn::backward(&Tensor::stack(&losses, 0)?.sum_all()?)?;
            let weights = params.trainable().into_iter();
            results.extend(weights.map(|(_, weight)| gradients.get(&weight).unwrap().clone()));
            Ok(results)
        })
    };
    let (actual, expected) =
        (run_model(true, Precision::Bf16)?, run_model(false, Precision::Exact)?);
    for (actual, expected) in actual.iter().zip(&expected) {
        assert!(compute_relative_error(actual, expected)? < 1e-2, "{:?}", actual.shape());
    }
    Ok(())
}

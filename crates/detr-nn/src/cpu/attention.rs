use crate::descriptors::{AttentionOptions, Dropout};
use crate::graph::{accumulate_gradient, record};
use crate::profile::Timer;
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::attention::Attention;
use detr_kernels::descriptors::AttentionSizes;

pub fn attention(
    [q, k, v]: [&Tensor; 3],
    sizes: AttentionSizes,
    options: AttentionOptions,
    output_shape: &[usize],
) -> Result<Tensor> {
    let (q, k, v) = (q.contiguous()?, k.contiguous()?, v.contiguous()?);
    let kernel = create_kernel(sizes, options)?;
    let _timer = start_timer(sizes, "forward", 1);
    let (y, log_sum_exp) = kernel
        .forward([&read_values(&q)?, &read_values(&k)?, &read_values(&v)?])
        .map_err(Error::wrap)?;

    record([Some(&q), Some(&k), Some(&v)], y, output_shape, |y| {
        let [q, k, v] = [&q, &k, &v].map(Tensor::detach);
        move |dy: Vec<f32>, slots| {
            let _timer = start_timer(sizes, "backward", 2);
            let (q, k, v, y) =
                (read_values(&q)?, read_values(&k)?, read_values(&v)?, read_values(&y)?);
            let gradients =
                kernel.backward([&q, &k, &v], &y, &log_sum_exp, &dy).map_err(Error::wrap)?;
            slots
                .iter()
                .zip(gradients)
                .for_each(|(slot, gradient)| accumulate_gradient(slot, gradient));
            Ok(())
        }
    })
}

/// Returns the weights before dropout, `[batch, heads, queries, keys]`, without a gradient.
pub fn attention_weights(
    [q, k]: [&Tensor; 2],
    sizes: AttentionSizes,
    options: AttentionOptions,
) -> Result<Tensor> {
    let (q, k) = (q.contiguous()?, k.contiguous()?);
    let kernel = create_kernel(sizes, AttentionOptions { dropout: None, ..options })?;
    let weights =
        kernel.compute_weights(&read_values(&q)?, &read_values(&k)?).map_err(Error::wrap)?;
    Tensor::from_vec(weights, &sizes.get_weights_shape(), q.device())
}

fn create_kernel(sizes: AttentionSizes, options: AttentionOptions) -> Result<Attention> {
    let key_padding_mask = options.build_key_padding_mask(sizes);
    let dropout = options.dropout.map(Dropout::to_mask);
    Attention::new(sizes, key_padding_mask.as_deref(), options.attention_mask, dropout)
        .map_err(Error::wrap)
}

/// `relative_cost` is the pass's multiply-adds over those of the forward pass.
fn start_timer(sizes: AttentionSizes, direction: &str, relative_cost: usize) -> Option<Timer> {
    let format_name =
        || format!("attention, {} on {}, {direction}", sizes.query_count, sizes.key_count);
    Timer::start(format_name, relative_cost * sizes.count_multiply_adds())
}

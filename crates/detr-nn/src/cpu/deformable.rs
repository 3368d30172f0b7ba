use crate::graph::{accumulate_gradient, record};
use crate::profile::Timer;
use crate::storage::read_values;
use candle_core::{Error, Result, Tensor};
use detr_kernels::cpu::deformable::{attend, attend_backward};
use detr_kernels::descriptors::DeformableSizes;

/// `inputs` are the values, offsets, logits and references.
pub fn deformable_attention(
    inputs: [&Tensor; 4],
    sizes: DeformableSizes,
    output_shape: &[usize],
) -> Result<Tensor> {
    let [values, offsets, logits, references] = inputs.map(Tensor::contiguous);
    let inputs @ [values, offsets, logits, references] =
        [&values?, &offsets?, &logits?, &references?];
    let _timer = start_timer(&sizes, "forward", 1);
    let guards = [
        read_values(values)?,
        read_values(offsets)?,
        read_values(logits)?,
        read_values(references)?,
    ];
    let (y, weights) =
        attend(&sizes, guards.each_ref().map(|guard| &**guard)).map_err(Error::wrap)?;
    drop(guards);
    record(inputs.map(Some), y, output_shape, |_| {
        let [values, offsets, references] = [values, offsets, references].map(Tensor::detach);
        move |dy: Vec<f32>, slots| {
            let _timer = start_timer(&sizes, "backward", 2);
            let (values, offsets, references) =
                (read_values(&values)?, read_values(&offsets)?, read_values(&references)?);
            let gradients =
                attend_backward(&sizes, [&values, &offsets, &weights, &references], &dy);
            for (slot, gradient) in slots.iter().zip(gradients.map_err(Error::wrap)?) {
                accumulate_gradient(slot, gradient);
            }
            Ok(())
        }
    })
}

/// `relative_cost` is the pass's multiply-adds over those of the forward pass.
fn start_timer(sizes: &DeformableSizes, direction: &str, relative_cost: usize) -> Option<Timer> {
    let format_name = || format!("deformable attention of {}, {direction}", sizes.query_count);
    Timer::start(format_name, relative_cost * sizes.count_multiply_adds())
}

use crate::graph::{Slot, accumulate_gradient, record_node};
use candle_core::{CpuStorage, Result, Storage, Tensor};

/// Returns the scalar `value`, whose derivatives by each input are paired with it in `inputs`.
pub fn attach_gradients(value: f32, inputs: Vec<(&Tensor, Vec<f32>)>) -> Result<Tensor> {
    let (inputs, gradients): (Vec<_>, Vec<_>) =
        inputs.into_iter().map(|(input, gradient)| (Some(input), gradient)).unzip();
    record_node(&inputs, Storage::Cpu(CpuStorage::F32(vec![value])), &[], |_| {
        Ok(move |output_slot: Slot, slots: Vec<_>| {
            let dy = output_slot.take_or_zeros(1)[0];
            for (slot, mut gradient) in slots.iter().zip(gradients) {
                gradient.iter_mut().for_each(|value| *value *= dy);
                accumulate_gradient(slot, gradient);
            }
            Ok(())
        })
    })
}

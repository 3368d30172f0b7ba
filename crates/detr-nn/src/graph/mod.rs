//! How optimised ops join candle's graph.
//!
//! candle spends a zero fill and an addition on every edge, keeps every activation until the graph
//! is dropped, and allows a custom op three inputs. So an optimised op is represented there by a
//! *token*, an empty tensor that depends on the tokens of the optimised ops before it. candle then
//! only decides the order, while the gradients themselves pass from op to op through [`Slot`]s. Where
//! an optimised op meets one of candle's, or a variable, candle passes the gradient itself.

mod backward;
mod checkpoint;
mod node;
mod slot;
mod tokens;
mod variables;

pub use backward::backward;
pub use checkpoint::run_checkpointed;
pub use slot::{Slot, accumulate_gradient};

use candle_core::{CpuStorage, Result, Storage, Tensor};
use node::Node;

/// Creates the output of an optimised op on the CPU.
///
/// If any input is tracked, `prepare` receives the output, detached, and returns the backward pass.
/// That receives the output's gradient and a slot for each tracked input. It must hold only
/// detached tensors, and is dropped with them as soon as it has run.
pub fn record<const N: usize, B>(
    inputs: [Option<&Tensor>; N],
    output: Vec<f32>,
    shape: &[usize],
    prepare: impl FnOnce(Tensor) -> B,
) -> Result<Tensor>
where
    B: FnOnce(Vec<f32>, [Option<Slot>; N]) -> Result<()> + Send + 'static,
{
    record_storage(inputs, CpuStorage::F32(output), shape, prepare)
}

/// Like [`record`], for an output that may be in bf16. Its gradient is f32 either way.
pub fn record_storage<const N: usize, B>(
    inputs: [Option<&Tensor>; N],
    output: CpuStorage,
    shape: &[usize],
    prepare: impl FnOnce(Tensor) -> B,
) -> Result<Tensor>
where
    B: FnOnce(Vec<f32>, [Option<Slot>; N]) -> Result<()> + Send + 'static,
{
    record_node(&inputs, Storage::Cpu(output), shape, |output| {
        let (length, backward) = (output.elem_count(), prepare(output));
        Ok(move |gradient: Slot, slots| backward(gradient.take_or_zeros(length), to_array(slots)))
    })
}

/// The general form of [`record`]: any number of inputs, and the output's gradient as its slot.
pub fn record_node<B>(
    inputs: &[Option<&Tensor>],
    output: Storage,
    shape: &[usize],
    prepare: impl FnOnce(Tensor) -> Result<B>,
) -> Result<Tensor>
where
    B: FnOnce(Slot, Vec<Option<Slot>>) -> Result<()> + Send + 'static,
{
    if !is_tracked(inputs) {
        return Ok(Tensor::from((output, shape)));
    }
    let to_edge =
        |input: &Option<&Tensor>| input.filter(|input| input.track_op()).map(tokens::find_edge);
    let node = Node::new(inputs.iter().map(to_edge).collect());
    let output = tokens::create_output(&node, output, shape)?;
    node.save_backward(Box::new(prepare(output.detach())?));
    Ok(output)
}

/// Returns whether any of `inputs` needs a gradient.
pub fn is_tracked(inputs: &[Option<&Tensor>]) -> bool {
    inputs.iter().flatten().any(|input| input.track_op())
}

fn to_array<const N: usize>(mut slots: Vec<Option<Slot>>) -> [Option<Slot>; N] {
    std::array::from_fn(|index| slots[index].take())
}

//! Gradient checkpointing (Chen et al. 2016).
//!
//! A segment's nodes stay in the graph, but drop their backward closures, which hold the
//! activations. The first of them to run recomputes the segment, and all take their closures from
//! the new nodes. The graph, and so the order of every sum, is the same as without checkpointing.

use super::node::{Node, Restore};
use super::tokens::find_producer;
use candle_core::{Result, Tensor, bail};
use std::collections::HashSet;
use std::sync::{Arc, Weak};

/// Returns the output of `forward`, without the activations that its optimised ops saved. The
/// backward pass calls `recompute`, which must run the same ops on the same values.
pub fn run_checkpointed(
    forward: impl FnOnce() -> Result<Tensor>,
    recompute: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (output, nodes) = trace_nodes(forward)?;
    let segment: Vec<_> = nodes.iter().map(Arc::downgrade).collect();
    let restore: Restore = Arc::new(move || restore_nodes(&segment, &recompute));
    nodes.iter().for_each(|node| node.discard_backward(restore.clone()));
    Ok(output)
}

/// Moves the backward passes of the nodes that `recompute` creates to those of `segment`.
fn restore_nodes(segment: &[Weak<Node>], recompute: impl Fn() -> Result<Tensor>) -> Result<()> {
    let (_output, recomputed) = trace_nodes(recompute)?;
    let (expected_count, actual_count) = (segment.len(), recomputed.len());
    if actual_count != expected_count {
        bail!("a checkpointed block ran {expected_count} ops, but {actual_count} when recomputed");
    }
    for (node, source) in segment.iter().zip(recomputed) {
        if let Some(node) = node.upgrade() {
            node.save_backward(source.take_backward()?);
        }
    }
    Ok(())
}

/// Runs `forward`, and returns its output with the new nodes that it depends on, in a fixed order.
fn trace_nodes(forward: impl FnOnce() -> Result<Tensor>) -> Result<(Tensor, Vec<Arc<Node>>)> {
    let first_id = Node::get_next_id();
    let output = forward()?;
    let (mut stack, mut visited) = (Vec::from_iter(find_producer(&output)), HashSet::new());
    let mut nodes = Vec::new();
    while let Some(node) = stack.pop() {
        if node.id >= first_id && visited.insert(node.id) {
            stack.extend(node.edges.iter().flatten().filter_map(|edge| edge.producer.upgrade()));
            nodes.push(node);
        }
    }
    Ok((output, nodes))
}

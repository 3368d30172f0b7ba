//! The two custom ops that stand for a [`Node`] in candle's graph.

use super::node::{Edge, Node};
use super::slot::Slot;
use crate::storage::{read_values, uses_cpu_kernels};
use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
    TensorId, bail,
};
use detr_kernels::cpu::buffer::copy_buffer;
use detr_kernels::runtime::lock;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// The edge to each living output of an optimised op.
static PRODUCERS: LazyLock<Mutex<HashMap<TensorId, Edge>>> = LazyLock::new(Mutex::default);

/// Returns the edge to the producer of `input`, or to `input` itself if that is not an optimised op.
pub fn find_edge(input: &Tensor) -> Edge {
    let edge = lock(&PRODUCERS).get(&input.id()).cloned();
    edge.unwrap_or_else(|| Edge::new(input.clone(), false))
}

/// Returns the node whose output is `tensor`.
pub fn find_producer(tensor: &Tensor) -> Option<Arc<Node>> {
    lock(&PRODUCERS).get(&tensor.id())?.producer.upgrade()
}

/// Counts the ops in the graph of `root` that are candle's own.
pub fn count_candle_ops(root: &Tensor) -> usize {
    let is_candle_op = |tensor: &&Tensor| {
        tensor.elem_count() > 0 && !tensor.is_variable() && find_producer(tensor).is_none()
    };
    root.sorted_nodes().into_iter().filter(is_candle_op).count()
}

/// Adds `node` to candle's graph, and returns its output.
pub fn create_output(node: &Arc<Node>, storage: Storage, shape: &[usize]) -> Result<Tensor> {
    let token = create_token(node.edges.iter().flatten().cloned().collect(), Some(node.clone()))?;
    let (id, slot) = (Arc::<OnceLock<_>>::default(), node.slot.clone());
    let output = token.apply_op1(Output {
        storage: Some(storage).into(),
        shape: shape.into(),
        slot: slot.clone(),
        id: id.clone(),
    })?;
    let edge = Edge { tensor: token, slot, producer: Arc::downgrade(node), is_token: true };
    lock(&PRODUCERS).insert(*id.get_or_init(|| output.id()), edge);
    Ok(output)
}

/// A token that depends on one or more `edges`, through further tokens if they are more than three.
fn create_token(mut edges: Vec<Edge>, node: Option<Arc<Node>>) -> Result<Tensor> {
    if edges.len() > 3 {
        let rest = create_token(edges.split_off(2), None)?;
        edges.push(Edge::new(rest, true));
    }
    let [a, b, c] = [0, 1, 2].map(|index| edges.get(index).unwrap_or(&edges[0]).tensor.clone());
    a.apply_op3(&b, &c, Link { edges, node })
}

struct Link {
    edges: Vec<Edge>,
    node: Option<Arc<Node>>,
}

impl CustomOp3 for Link {
    fn name(&self) -> &'static str {
        "optimised op"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(Vec::new()), 0.into()))
    }

    fn cuda_fwd(
        &self,
        first: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Ok((first.device().zeros_impl(&0.into(), DType::F32)?, 0.into()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.node.as_deref().map(Node::run_backward).transpose()?;
        let take_gradient = |index| self.edges.get(index).map_or(Ok(None), Edge::take_gradient);
        Ok((take_gradient(0usize)?, take_gradient(1)?, take_gradient(2)?))
    }
}

/// Turns a token into the op's real output, for candle's own ops to read.
struct Output {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    slot: Slot,
    id: Arc<OnceLock<TensorId>>,
}

impl CustomOp1 for Output {
    fn name(&self) -> &'static str {
        "optimised output"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let Some(Storage::Cpu(storage)) = lock(&self.storage).take() else {
            bail!("device mismatch: an op's inputs are on the CPU, but its output is not")
        };
        Ok((storage, self.shape.clone()))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some(Storage::Cuda(storage)) = lock(&self.storage).take() else {
            bail!("device mismatch: an op's inputs are on a GPU, but its output is not")
        };
        Ok((storage, self.shape.clone()))
    }

    fn bwd(&self, token: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let gradient = gradient.contiguous()?;
        match uses_cpu_kernels(gradient.device()) {
            true => self.slot.add_values(copy_buffer(&read_values(&gradient)?)),
            false => self.slot.add_tensor(gradient)?,
        }
        Ok(Some(token.detach()))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // Dropping the edge may drop further outputs, so that happens after the lock is released.
        let _edge = self.id.get().and_then(|id| lock(&PRODUCERS).remove(id));
    }
}
